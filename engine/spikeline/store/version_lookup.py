"""Looks up and sends many names at once, for a table that keeps a version under each name's hash."""

from collections.abc import Iterable, Mapping

import msgspec
from xxhash import xxh3_128_digest

from spikeline.postgres import Connection

ROWS_SQL = "SELECT $1, * FROM spikeline.unpacked_identities($2, $3::text::bigint[])"
"""A source, a hash and a version for each name, where $2 and $3 come from `packed`."""


async def versions_of(
    connection: Connection, source_id: int, names: Iterable[str], query: str
) -> dict[str, int]:
    """Those of the names that have a version. `query` selects the `version` for source $1 and `given.hash`."""
    by_hash = {xxh3_128_digest(name.encode()): name for name in names}
    # One probe of the index for each, which the LIMIT keeps from becoming a join. A plan that was cached while the
    # table was small would scan all of it.
    await connection.execute("SET LOCAL enable_seqscan = off")
    rows = await connection.fetch(
        f"SELECT hash, version FROM unnest($2::bytea[]) AS given(hash), LATERAL ({query} LIMIT 1) AS stored",
        *(source_id, sorted(by_hash)),
    )
    return {by_hash[hashed]: version for hashed, version in rows}


def packed(versions: Mapping[str, int]) -> tuple[bytes, str]:
    """The arguments of `spikeline.unpacked_identities`. They are not arrays, over whose elements the driver is slow."""
    hashes = b"".join(map(xxh3_128_digest, map(str.encode, versions)))
    return hashes, "{" + msgspec.json.encode(list(versions.values())).decode()[1:-1] + "}"
