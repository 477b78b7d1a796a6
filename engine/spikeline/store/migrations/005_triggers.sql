CREATE TABLE spikeline.firings (
    id            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_id        int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE,
    fired_at      timestamptz NOT NULL,
    -- What receivers are told, and the payload of its event.
    notice        jsonb NOT NULL,
    -- The arguments of its investigation, and the answer. Deliveries wait until there is one, or an error.
    question      jsonb NOT NULL,
    investigation jsonb
);
CREATE INDEX ON spikeline.firings (job_id, id);
CREATE INDEX ON spikeline.firings (job_id, fired_at);
CREATE INDEX ON spikeline.firings (job_id) WHERE investigation IS NULL;

-- The outbox: a row for each firing and each receiver that the trigger had at the time.
CREATE TABLE spikeline.firing_deliveries (
    firing_id  bigint NOT NULL REFERENCES spikeline.firings ON DELETE CASCADE,
    job_id     int NOT NULL,
    receiver   text NOT NULL,
    -- pending, delivered or failed.
    state      text NOT NULL DEFAULT 'pending',
    attempts   int NOT NULL DEFAULT 0,
    due_at     timestamptz NOT NULL DEFAULT now(),
    last_error text,
    PRIMARY KEY (firing_id, receiver)
);
CREATE INDEX ON spikeline.firing_deliveries (job_id, state, due_at);

-- When each key, or other group, last fired.
CREATE TABLE spikeline.cooldowns (
    job_id   int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE,
    subject  bytea NOT NULL,
    fired_at timestamptz NOT NULL,
    PRIMARY KEY (job_id, subject)
);

-- Counts the firings that are no longer kept, too.
CREATE TABLE spikeline.firing_totals (
    job_id  int PRIMARY KEY REFERENCES spikeline.jobs ON DELETE CASCADE,
    firings bigint NOT NULL
);
