-- Everything that runs in the background: sources, sinks, triggers, and the store's own upkeep.
CREATE TABLE spikeline.jobs (
    id         int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Names the job in other databases, where several stores may meet.
    uid        uuid NOT NULL DEFAULT gen_random_uuid(),
    kind       text NOT NULL,
    name       text NOT NULL,
    -- What the user declared. It holds references to secrets, never their values.
    spec       jsonb NOT NULL,
    -- What Spikeline derived from it.
    facts      jsonb NOT NULL DEFAULT '{}',
    -- Patterns of the source names whose events the job reads.
    inputs     text[] NOT NULL DEFAULT '{}',
    paused     boolean NOT NULL DEFAULT false,
    -- A deleted source stays, because its events do.
    deleted    boolean NOT NULL DEFAULT false,
    -- Rises with each change, which restarts the job and fences out its earlier run.
    revision   int NOT NULL DEFAULT 1,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (kind, name)
);

-- The running processes. Unlogged, so that a heartbeat waits for no disk.
CREATE UNLOGGED TABLE spikeline.workers (
    id      text PRIMARY KEY,
    seen_at timestamptz NOT NULL,
    -- The jobs whose secrets this process lacks.
    unable  int[] NOT NULL
);

-- A lease lasts as long as its worker's heartbeat.
CREATE TABLE spikeline.leases (
    job_id int PRIMARY KEY REFERENCES spikeline.jobs ON DELETE CASCADE,
    worker text,
    epoch  bigint NOT NULL DEFAULT 0
);

-- What each job last said of itself.
CREATE TABLE spikeline.health (
    job_id       int PRIMARY KEY REFERENCES spikeline.jobs ON DELETE CASCADE,
    revision     int NOT NULL,
    state        text NOT NULL,
    last_error   text,
    retry_at     timestamptz,
    caught_up_at timestamptz,
    detail       jsonb NOT NULL,
    -- When a source's backfill ended.
    first_caught_up_at timestamptz
);

INSERT INTO spikeline.jobs (kind, name, spec) VALUES ('upkeep', 'upkeep', '{}');
INSERT INTO spikeline.leases (job_id) SELECT id FROM spikeline.jobs;
