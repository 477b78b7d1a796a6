-- Ends an append, whose transaction holds the log's lock. It raises no_data_found if the source has another revision
-- or its lease another epoch, so that COMMIT can follow in the same message. A push needs no lease, and gives no epoch.
CREATE FUNCTION spikeline.close_batch(
    source int, source_revision bigint, lease_epoch bigint,
    added_rows int, added_bytes bigint, new_position jsonb, arrival timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    head record;
BEGIN
    UPDATE spikeline.logs
    SET last_seq = last_seq + added_rows, bytes = bytes + added_bytes, position = coalesce(new_position, position)
    WHERE source_id = source
        AND EXISTS (SELECT FROM spikeline.jobs WHERE id = source AND revision = source_revision)
        AND EXISTS (SELECT FROM spikeline.leases WHERE job_id = source AND epoch = coalesce(lease_epoch, epoch))
    RETURNING last_seq, bytes INTO STRICT head;
    IF added_rows > 0 THEN
        INSERT INTO spikeline.batches (source_id, last_seq, rows, end_bytes, stored_at)
        VALUES (source, head.last_seq, added_rows, head.bytes, arrival);
    END IF;
END
$$;

-- To check it cost more than the row itself. These rows are deleted with their source's events.
ALTER TABLE spikeline.item_versions DROP CONSTRAINT item_versions_source_id_fkey;
