-- Each source is a log. Its events are numbered 1, 2, 3... in commit order, under the lock on this row.
CREATE TABLE spikeline.logs (
    source_id   int PRIMARY KEY REFERENCES spikeline.jobs ON DELETE CASCADE,
    last_seq    bigint NOT NULL DEFAULT 0,
    -- Bytes ever appended.
    bytes       bigint NOT NULL DEFAULT 0,
    -- Events that retention has removed. It leaves gaps only up to expired_seq.
    removed     bigint NOT NULL DEFAULT 0,
    expired_seq bigint NOT NULL DEFAULT 0,
    -- How far the connector has read, in its own terms.
    position    jsonb
);

-- One row a commit. A batch begins after the last_seq of the one before it.
CREATE TABLE spikeline.batches (
    source_id int NOT NULL,
    last_seq  bigint NOT NULL,
    rows      int NOT NULL,
    -- The log's bytes up to the end of this batch, so that a backlog's size is one subtraction.
    end_bytes bigint NOT NULL,
    stored_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (source_id, last_seq)
);

-- A run of one source's events, in a partition of its own. Partitions follow arrival, so event times are free.
CREATE TABLE spikeline.segments (
    id         int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Null once the segment is emptied and only waits to be dropped.
    source_id  int,
    first_seq  bigint NOT NULL,
    indexed    boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON spikeline.segments (source_id, first_seq);

-- Labels are not stored: queries read them from the payload, so a new label reaches old events.
CREATE TABLE spikeline.events (
    time      timestamptz NOT NULL,
    seq       bigint NOT NULL,
    segment   int NOT NULL,
    source_id int NOT NULL,
    severity  smallint NOT NULL,
    key       text COLLATE "C" NOT NULL,
    type      text NOT NULL,
    op        text,
    -- Null where the payload itself is the text.
    text      text,
    -- Always an object.
    payload   json NOT NULL,
    -- A changed row's old values, where the source gave them.
    previous  json,
    -- Set where one event stands for many.
    total     bigint,
    errors    bigint,
    -- What had to be altered to store the event.
    mark      text
) PARTITION BY LIST (segment);

CREATE FUNCTION spikeline.describe(payload json) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (SELECT coalesce(string_agg(key || '=' || value, ' '), '') FROM json_each_text(payload));

CREATE FUNCTION spikeline.clip(whole text, longest int) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN length(whole) > longest THEN left(whole, longest) || '…' ELSE whole END;

-- The identities already stored, for connectors that drop repeats.
CREATE TABLE spikeline.seen (
    source_id int NOT NULL,
    identity  bytea NOT NULL,
    version   bigint NOT NULL,
    seen_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (source_id, identity)
);
CREATE INDEX ON spikeline.seen (source_id, seen_at) WHERE version = 0;

-- Parts of a connector's position that are too large to write again with each batch.
CREATE TABLE spikeline.memos (
    source_id int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE,
    name      text NOT NULL,
    data      bytea NOT NULL,
    PRIMARY KEY (source_id, name)
);

-- How far each sink and trigger has read each of its inputs. Retention stays behind the sinks.
CREATE TABLE spikeline.follows (
    job_id     int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE,
    source_id  int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE,
    seq        bigint NOT NULL,
    -- The log's end when the job began to follow it. What lies before is history.
    joined_seq bigint NOT NULL,
    PRIMARY KEY (job_id, source_id)
);
CREATE INDEX ON spikeline.follows (source_id);

-- The counts cover a source's events up to seq. Queries read the rest from the events.
CREATE TABLE spikeline.tallies (
    source_id  int PRIMARY KEY REFERENCES spikeline.jobs ON DELETE CASCADE,
    seq        bigint NOT NULL,
    -- The SQL expressions that were tried, and those among them with few enough values to keep.
    candidates text[] NOT NULL,
    dimensions text[] NOT NULL
);

-- Rows add up: a minute has one for each pass that met its events, however late they came.
CREATE TABLE spikeline.counts (
    time       timestamptz NOT NULL,
    events     bigint NOT NULL,
    total      bigint NOT NULL,
    errors     bigint NOT NULL,
    source_id  int NOT NULL,
    segment    int NOT NULL,
    severity   smallint NOT NULL,
    dimensions text[] COLLATE "C" NOT NULL
);
CREATE INDEX ON spikeline.counts (source_id, time);
