-- The rows that each replicated table holds. A delete finds its entity's key here, and a new copy what vanished.
-- A foreign key would cost a check for each row, so a purge deletes them itself.
CREATE TABLE spikeline.roster (
    source_id int NOT NULL,
    -- The number of the copy that last met the row.
    copy      int NOT NULL,
    identity  bytea NOT NULL,
    key       bytea NOT NULL
);

-- An index takes no long values.
CREATE FUNCTION spikeline.shortened(identity bytea) RETURNS bytea
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN length(identity) < 500 THEN identity ELSE sha256(identity) END;

CREATE UNIQUE INDEX ON spikeline.roster (source_id, spikeline.shortened(identity));

-- Changes to the roster that are not filed yet, a row for each batch.
CREATE TABLE spikeline.roster_notes (
    source_id  int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE,
    id         bigint GENERATED ALWAYS AS IDENTITY,
    copy       int NOT NULL,
    -- Lists, with tabs between their items.
    identities text NOT NULL,
    keys       text NOT NULL,
    gone       text NOT NULL,
    PRIMARY KEY (source_id, id)
);
-- They live too briefly to be worth compressing.
ALTER TABLE spikeline.roster_notes
    ALTER identities SET STORAGE EXTERNAL, ALTER keys SET STORAGE EXTERNAL, ALTER gone SET STORAGE EXTERNAL;
