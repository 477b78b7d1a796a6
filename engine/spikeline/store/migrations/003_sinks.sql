-- A copy of each sink's ledger row, which trails it by at most one commit.
CREATE TABLE spikeline.sinks (
    job_id     int PRIMARY KEY REFERENCES spikeline.jobs ON DELETE CASCADE,
    -- Only the run with this epoch may write here or to the sink's dead letters.
    epoch      bigint NOT NULL DEFAULT 0,
    commits    bigint NOT NULL DEFAULT 0,
    progress   jsonb NOT NULL DEFAULT '{}',
    -- Failed attempts.
    errors     bigint NOT NULL DEFAULT 0,
    -- The table that was last found or made. If that one goes, the sink stops rather than make an empty one.
    set_up_for text
);

-- Written before the target commits. Each of the three commit numbers counts once the sink has reached it.
CREATE TABLE spikeline.dead_letters (
    job_id        int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE,
    -- The row's place among all that the sink has received.
    rank          bigint NOT NULL,
    failed_in     bigint NOT NULL,
    superseded_in bigint,
    closed_in     bigint,
    replay_wanted boolean NOT NULL DEFAULT false,
    key_hash      bigint,
    failed_at     timestamptz NOT NULL DEFAULT now(),
    source        text NOT NULL,
    reason        text NOT NULL,
    op            text,
    payload       text NOT NULL,
    own           text,
    PRIMARY KEY (job_id, rank)
);
CREATE INDEX ON spikeline.dead_letters (job_id, key_hash) WHERE key_hash IS NOT NULL;

-- A row for each sink with a bounded buffer. Appends to its inputs take turns on it.
CREATE TABLE spikeline.buffers (
    job_id  int PRIMARY KEY REFERENCES spikeline.jobs ON DELETE CASCADE,
    dropped bigint NOT NULL DEFAULT 0
);

-- The events that came while a sink's buffer was full, and that it will pass by.
CREATE TABLE spikeline.skips (
    job_id    int NOT NULL,
    source_id int NOT NULL,
    after_seq bigint NOT NULL,
    last_seq  bigint NOT NULL,
    PRIMARY KEY (job_id, source_id, after_seq),
    FOREIGN KEY (job_id, source_id) REFERENCES spikeline.follows ON DELETE CASCADE
);

-- A log's bytes up to an event. Within a batch, only the mean size of an event is known.
CREATE FUNCTION spikeline.bytes_until(source int, seq bigint) RETURNS bigint
LANGUAGE sql STABLE
RETURN (
    SELECT end_bytes - (end_bytes - coalesce(
        (SELECT end_bytes FROM spikeline.batches WHERE source_id = source AND last_seq < holder.last_seq
         ORDER BY last_seq DESC LIMIT 1),
        0
    )) * least(last_seq - seq, rows) / rows
    FROM spikeline.batches AS holder WHERE source_id = source AND last_seq >= seq ORDER BY last_seq LIMIT 1
);

-- What each follower has yet to read of each input. The buffer is the part of that which is not history.
CREATE VIEW spikeline.backlogs AS
SELECT job_id, source_id,
    greatest(0, least(logs.last_seq - seq, logs.last_seq - removed) - skipped.events) AS events,
    logs.last_seq - buffer.after_seq - skipped.events AS buffer_events,
    coalesce(logs.bytes - spikeline.bytes_until(source_id, buffer.after_seq), 0) - skipped.bytes AS buffer_bytes
FROM spikeline.follows JOIN spikeline.logs USING (source_id),
LATERAL (SELECT greatest(seq, joined_seq) AS after_seq) AS buffer,
LATERAL (
    SELECT coalesce(sum(skips.last_seq - greatest(skips.after_seq, seq)), 0) AS events,
           coalesce(sum(
               spikeline.bytes_until(source_id, skips.last_seq)
               - spikeline.bytes_until(source_id, greatest(skips.after_seq, seq))
           ), 0) AS bytes
    FROM spikeline.skips
    WHERE skips.job_id = follows.job_id AND skips.source_id = follows.source_id AND skips.last_seq > seq
) AS skipped;
