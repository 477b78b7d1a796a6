-- A hash of each line that was read from a file, which shows what is new when the file is written again.
CREATE TABLE spikeline.line_digests (
    source_id  int NOT NULL REFERENCES spikeline.jobs ON DELETE CASCADE,
    position   text NOT NULL,
    first_line bigint NOT NULL,
    digests    bytea NOT NULL,
    PRIMARY KEY (source_id, position, first_line)
);
-- Hashes do not compress.
ALTER TABLE spikeline.line_digests ALTER digests SET STORAGE EXTERNAL;
