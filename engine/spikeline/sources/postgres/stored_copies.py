"""The stored rows of a table with no key. They are known only by their content, so equal ones are counted.

Each row that is read from the table takes one stored copy. The copies that are left are gone from the table, and the
rows that got none are new. A copy is known by the hash of its payload or, if the columns have changed since it was
stored, by a hash of the values that can still be compared.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress

import msgspec
import numpy as np
from numpy.typing import NDArray

from spikeline.sources.postgres.plan import Plan
from spikeline.sources.postgres.stored_rows import (
    IS_DIGEST,
    SEPARATOR,
    Row,
    StoredEvents,
    canonical,
    decode_row,
    digest_as_stored,
    in_present_columns,
)
from spikeline.timeline.row_digests import COLUMNS, DIGEST_TYPE, PREVIOUS_DIGEST, digest_of, digest_sql

PAGE_ROWS = 20_000
MAX_EVENTS = 20_000_000
"""To hold all of a source's copies takes under 100 bytes an event."""

Integers = NDArray[np.int64]
Digester = Callable[[Row], int | None]

_NO_DIGEST = -1


class StoredCopies:
    """Call `load`, then `take` with the table's rows."""

    def __init__(self, plan: Plan, expired: list[Digester]) -> None:
        """`expired` comes from `expired_digesters`."""
        self._plan = plan
        self._expired = expired
        self._column_lists: set[tuple[str, ...]] = set()
        """Those by which the copies from before a change of columns were hashed."""
        self._respelt_up_to = 0.0
        self._hold(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.bool_))

    async def load(self, events: StoredEvents, condition: str = "true", *lists: Sequence[object]) -> None:
        """The copies that no later event has deleted or replaced. `lists` are the condition's parameters."""
        relation = events.relation
        self._respelt_up_to = math.inf if self._plan.clock_columns else events.history.changed_at

        def digest(field: str, payload: str) -> str:
            is_exact = f"seq > {min(self._respelt_up_to, relation.last_seq)}"
            return (
                f"coalesce(CASE WHEN {IS_DIGEST} THEN {relation.text(field)}::BIGINT "
                f"WHEN {is_exact} THEN {digest_sql(payload)} END, {_NO_DIGEST})"
            )

        found = await events.snapshot.fetch_arrays(
            f"""
            SELECT seq, {IS_DIGEST} AS is_expired, op = 'delete' AS is_delete,
                op = 'update' AND coalesce(previous, {relation.text(PREVIOUS_DIGEST)}) IS NOT NULL AS is_update,
                {digest(DIGEST_TYPE, relation.payload)} AS digest, {digest(PREVIOUS_DIGEST, "previous")} AS replaced
            {events.rows} AND ({condition}) ORDER BY seq
            """,
            [msgspec.json.encode(values).decode() for values in lists],
        )
        seqs, digests, is_expired, is_row = (
            found["seq"],
            found["digest"],
            found["is_expired"],
            ~found["is_delete"],
        )
        for page in pages(np.flatnonzero(is_row & (digests == _NO_DIGEST))):
            payloads = await present_payloads(events, seqs[page].tolist())
            digests[page] = [self._digest_of_stored(decode_row(each)) for each in payloads]
        self._hold(digests[is_row], seqs[is_row], is_expired[is_row])
        for is_removal, removed, payload in (
            (found["is_delete"], digests, relation.payload),
            (found["is_update"], found["replaced"], "previous"),
        ):
            places = np.flatnonzero(is_removal)
            for page in pages(places[~self._take(removed[places]) & ~is_expired[places]]):
                self.take(await present_payloads(events, seqs[page].tolist(), payload))
        self._keep(~self._is_taken)

    def take(self, payloads: Sequence[bytes]) -> NDArray[np.bool_]:
        """Says which of these rows got a copy."""
        is_stored = self._take(np.fromiter(map(digest_of, payloads), np.int64, len(payloads)))
        widest_first = sorted(self._column_lists, key=len, reverse=True)
        digesters: list[Digester] = [
            *(partial(_digest_of_values, columns) for columns in widest_first),
            *self._expired,
        ]
        if not digesters:
            return is_stored
        places = np.flatnonzero(~is_stored)
        rows = [decode_row(payloads[place]) for place in places.tolist()]
        for digester in digesters:
            is_found = self._take(np.array([digester(row) or _NO_DIGEST for row in rows], np.int64))
            is_stored[places[is_found]] = True
            places, rows = places[~is_found], list(compress(rows, ~is_found))
        return is_stored

    def discard(self, seqs: Integers) -> None:
        """Leaves out the copies that earlier rows took. Call it before `take`."""
        self._keep(~np.isin(self._seqs, seqs))

    @property
    def taken(self) -> Integers:
        return self._seqs[self._is_taken]

    @property
    def left(self) -> Integers:
        """The numbers of the events that no row took, without those that have expired."""
        return np.sort(self._seqs[~self._is_taken & ~self._is_expired])

    @property
    def left_beside_equal(self) -> Integers:
        """Those of `left` that equal a row which the table still has."""
        return self._seqs[~self._is_taken & (self._used[np.searchsorted(self._digests, self._digests)] > 0)]

    @property
    def has_expired_left(self) -> bool:
        return bool((~self._is_taken & self._is_expired).any())

    @property
    def may_have_missed(self) -> bool:
        """Whether a row that got no copy may be an expired one, whose hash the present columns cannot give."""
        return bool((~self._is_taken & self._is_expired & (self._seqs <= self._respelt_up_to)).any())

    def _digest_of_stored(self, row: Row) -> int:
        columns = tuple(column.name for column in self._plan.compared_columns if column.name in row)
        self._column_lists.add(columns)
        return _digest_of_values(columns, row) or _NO_DIGEST

    def _hold(self, digests: Integers, seqs: Integers, is_expired: NDArray[np.bool_]) -> None:
        order = np.lexsort((-seqs, digests))  # Of equal copies the newest is taken first.
        self._digests, self._seqs, self._is_expired = digests[order], seqs[order], is_expired[order]
        self._is_taken = np.zeros(len(order), np.bool_)
        self._used = np.zeros(len(order), np.int32)
        """At the first of some equal copies: how many of them are taken."""

    def _keep(self, is_kept: NDArray[np.bool_]) -> None:
        if not is_kept.all():
            self._hold(self._digests[is_kept], self._seqs[is_kept], self._is_expired[is_kept])

    def _take(self, digests: Integers) -> NDArray[np.bool_]:
        is_found = np.zeros(len(digests), np.bool_)
        if not len(self._digests):
            return is_found
        order = np.argsort(digests, kind="stable")
        wanted = digests[order]
        firsts = np.searchsorted(self._digests, wanted)
        copy_numbers = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        places = firsts + self._used.take(firsts, mode="clip") + copy_numbers
        is_free = (places < len(self._digests)) & (self._digests.take(places, mode="clip") == wanted)
        self._is_taken[places[is_free]] = is_found[order[is_free]] = True
        np.add.at(self._used, firsts[is_free], 1)
        return is_found


async def expired_digesters(events: StoredEvents) -> list[Digester]:
    """For each other list of columns that expired rows had: what digest a row would have had under it."""
    found = await events.fetch(
        f"SELECT {events.relation.text(COLUMNS)}, min(seq) {events.rows} AND {IS_DIGEST} AND op <> 'delete' "
        f"AND seq <= {events.history.changed_at} GROUP BY 1"
    )
    return [
        partial(digest_as_stored, columns=msgspec.json.decode(listed), earlier=events.history.at(seq))
        for listed, seq in found
    ]


async def present_payloads(events: StoredEvents, seqs: list[int], payload: str | None = None) -> list[bytes]:
    """Those of these events, in order, under the table's present columns.

    Where the columns are the same, so is each byte: encoding would drop the white space around a json value.
    """
    found = dict(
        await events.fetch(f"SELECT seq, {payload or events.relation.payload} {events.among(seqs)}", seqs)
    )
    return [
        msgspec.json.encode(in_present_columns(decode_row(found[seq]), earlier))
        if (earlier := events.history.at(seq))
        else found[seq].encode()
        for seq in seqs
    ]


def pages(items: Integers) -> Iterator[Integers]:
    return (items[start : start + PAGE_ROWS] for start in range(0, len(items), PAGE_ROWS))


def _digest_of_values(columns: tuple[str, ...], row: Row) -> int | None:
    if not all(name in row for name in columns):
        return None
    return digest_of(SEPARATOR.join([*columns, *(canonical(row[name]) for name in columns)]).encode())
