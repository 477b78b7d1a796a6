-- The console's sign-in links and sessions. They are kept here because the command that makes a link is not
-- the process that holds the port, and so that a session outlives a restart.
CREATE TABLE spikeline.console_passes (
    -- A digest, so that reading the store gives no working pass.
    digest     bytea PRIMARY KEY,
    expires_at timestamptz NOT NULL
);
