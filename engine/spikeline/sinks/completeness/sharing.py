"""Keeps a table's inputs, through one sink or several, from doubling, removing or replacing each other's rows."""

from collections import defaultdict

from msgspec.structs import replace

from spikeline.core.errors import InvalidInput
from spikeline.sinks.completeness import key_owners
from spikeline.sinks.completeness.other_sinks import OtherSinks
from spikeline.sinks.completeness.plan import Plan
from spikeline.sinks.inputs import Input
from spikeline.sinks.progress import InputRecord, PositionKeys, TableRecord


def refuse_second_delivery(plan: Plan, others: OtherSinks, *, is_accepted: bool) -> None:
    """For a table with no key. A source that is purged and declared again reads its table's rows again."""
    records = _records(plan, others)
    for uid, record in plan.inputs.items():
        keys = PositionKeys(record.id)
        if keys.seq in plan.position:
            continue
        if any(uid in other.inputs and other.inputs[uid].where == record.where for other in others.live):
            raise InvalidInput(
                f"Another sink delivers '{record.name}' to {plan.destination.table.place}, which has no key, so "
                "each row would be doubled. Delete that sink, and this one goes on where it stopped."
            )
        is_twin = any(
            other != uid and (each.owner == record.owner or each.name == record.name)
            for other, each in records.items()
        )
        if not (record.owner and is_twin) or plan.position.get(keys.origin):
            continue
        if not is_accepted:
            raise InvalidInput(
                f"{plan.destination.table.place} has no key, and holds the rows of the table that "
                f"'{record.name}' reads, from an earlier source. They would be doubled. Empty the table, and it "
                "is refilled. To deliver them anyway, use the accept action of manage_sink."
            )
        plan.position[keys.seq] = 0


def refuse_table_of_another(plan: Plan) -> None:
    """For a new member of a sink with `schema`, whose table's name may have been another input's before."""
    earlier = [record for progress in plan.predecessors for record in progress.inputs.values()]
    for record in plan.inputs.values():
        if earlier and not any(
            each.name == record.name or (each.owner and each.owner == record.owner) for each in earlier
        ):
            raise InvalidInput(
                f"{plan.destination.table.place} holds the rows of '{earlier[0].name}', and is now the table of "
                f"'{record.name}'. Empty it, and it is refilled. To mix them, use the accept action of manage_sink."
            )


def refuse_other_filter(plan: Plan, others: OtherSinks) -> None:
    """For a table with a key. Each sink would remove the rows that only the other's `where` matches."""
    for other in others.live:
        for uid, record in other.inputs.items():
            if uid in plan.inputs and record.where != plan.inputs[uid].where:
                raise InvalidInput(
                    f"Another sink delivers '{record.name}' to {plan.destination.table.place} with another "
                    "`where`, so each would remove the other's rows. Use one sink, or two tables."
                )


async def share_if_needed(plan: Plan, others: OtherSinks, inputs: list[Input]) -> TableRecord:
    """Starts to track who owns each key, once two source tables can give the same one."""
    destination, table, records = plan.destination, plan.table, _records(plan, others)
    # With the source's name in the key, only sources of one name can meet.
    is_apart = "source" in destination.keys and all(destination.names_source(each.shape) for each in inputs)
    rivals: dict[str, set[str]] = defaultdict(set)
    for record in records.values():
        if record.owner:
            rivals[record.name if is_apart else ""].add(record.owner)
    contested = {owner for owners in rivals.values() if len(owners) > 1 for owner in owners}
    if not (destination.is_keyed and (contested or table.has_user_rows)):
        return replace(table, is_shared=False)
    has_found_it_empty = plan.loss == "all" and "emptied" not in plan.before.notices
    if not table.is_shared or has_found_it_empty:
        await others.notify("shared")  # So that none of their rows is missed below.
        holders = {
            record.owner
            for each in (plan.before, *plan.predecessors, *others.progress.values())
            if each.is_of(table.name)
            for uid, record in each.inputs.items()
            if uid in records and record.owner in contested
        }
        owner = holders.pop() if len(holders) == 1 and not table.has_user_rows else None
        name = next((each.name for each in records.values() if each.owner == owner), None)
        await key_owners.start_sharing(others.connection, destination, owner, name if is_apart else None)
    return replace(table, is_shared=True)


async def note_mixed_rows(plan: Plan, others: OtherSinks) -> bool:
    """Returns `Progress.has_mixed_rows`. Sinks that do not know it yet start again, before they delete more."""
    records = _records(plan, others)
    is_single = len({record.owner or uid for uid, record in records.items()}) <= 1
    if not plan.destination.is_keyed or is_single or all(record.owner for record in records.values()):
        return False
    live = (uid for uid in others.progress if uid in others.live_uids)
    await others.notify("shared", [uid for uid in live if not others.progress[uid].has_mixed_rows])
    return True


def _records(plan: Plan, others: OtherSinks) -> dict[str, InputRecord]:
    """Every input that has rows in the table or is about to, through any sink."""
    with_rows = [other for other in others.progress.values() if "emptied" not in other.notices]
    everyone = [*plan.predecessors, *others.live, *(with_rows if plan.loss != "all" else ())]
    return {uid: record for each in everyone for uid, record in each.inputs.items()} | plan.inputs
