-- One-time links at which a person enters a secret. They are kept here because the copy that holds the
-- port may not be the one that made the link.
CREATE TABLE spikeline.secret_links (
    -- SHA-256 of the link's token, so that reading the store gives no working link.
    digest     bytea PRIMARY KEY,
    name       text NOT NULL,
    -- The scheme, host and port that the secret will be tied to.
    url        text,
    expires_at timestamptz NOT NULL
);
