-- Ingest tokens, by their SHA-256. A source has one for each data folder in which its token was asked for.
CREATE TABLE spikeline.tokens (
    hash      bytea PRIMARY KEY,
    -- With that folder's key, it gives the token again.
    salt      bytea NOT NULL,
    source_id int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE
);

-- The last push that each source refused.
CREATE TABLE spikeline.refusals (
    source_id  int PRIMARY KEY REFERENCES spikeline.jobs ON DELETE CASCADE,
    -- The refusal is history once either of these has moved on.
    revision   int NOT NULL,
    last_seq   bigint NOT NULL,
    state      text,
    error      text NOT NULL,
    total      bigint NOT NULL,
    -- How many there have been since an event was last stored.
    streak     bigint NOT NULL,
    refused_at timestamptz NOT NULL
);
