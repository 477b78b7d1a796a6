-- Whether the follower began at the end of the source. A mirror has no log to do that by.
ALTER TABLE spikeline.follows ADD skips_history boolean NOT NULL DEFAULT false;

-- What each sink last saw of an input that it reads straight from its table.
CREATE TABLE spikeline.mirrors (
    job_id       int NOT NULL,
    source_id    int NOT NULL,
    -- The sink's revision when it said this.
    revision     int,
    state        text,
    last_error   text,
    retry_at     timestamptz,
    caught_up_at timestamptz,
    guarantee    text,
    warning      text,
    -- How many rows the sink will have taken from the table once it has caught up.
    expected     bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (job_id, source_id),
    FOREIGN KEY (job_id, source_id) REFERENCES spikeline.follows ON DELETE CASCADE
);

-- What a mirror's reader remembers. A version is written before its batch, and counts once the ledger has that.
CREATE TABLE spikeline.mirror_memos (
    job_id    int NOT NULL,
    source_id int NOT NULL,
    name      text NOT NULL,
    batch     bigint NOT NULL,
    -- Null deletes the memo.
    data      bytea,
    PRIMARY KEY (job_id, source_id, name, batch),
    FOREIGN KEY (job_id, source_id) REFERENCES spikeline.follows ON DELETE CASCADE
);
-- Hashes do not compress.
ALTER TABLE spikeline.mirror_memos ALTER data SET STORAGE EXTERNAL;
