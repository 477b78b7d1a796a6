"""`spikeline status` and `spikeline doctor`. Both exit with 1 when something is failing."""

from typing import Annotated, Any

import typer

from spikeline_server.cli.flags import AsJson

_BAR_WIDTH = 20
_COLUMNS = {
    "sources": ("name", "connector", "state", "events", "lag_seconds", "backfill", "last_error"),
    "sinks": ("name", "state", "sent", "backlog", "dead_letters", "discarded", "last_error", "warning"),
    "triggers": ("name", "state", "firings", "last_error", "warning"),
}


def status(
    name: Annotated[str | None, typer.Argument(help="Show this source, sink or trigger in full.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how the sources, sinks and triggers are doing."""
    from spikeline.overview import FAILING_STATES, overview
    from spikeline_server.cli.opening import with_engine
    from spikeline_server.cli.running import reporting_failure, show_json

    sections = with_engine(overview, as_json=as_json).as_json()
    if name is not None:
        with reporting_failure(as_json=as_json):
            sections = _only(name, sections)
    states = {job["state"] for jobs in sections.values() for job in jobs}
    if as_json:
        show_json(sections)
    else:
        _show_status(sections, states, in_full=name is not None)
    raise typer.Exit(0 if states.isdisjoint(FAILING_STATES) else 1)


def doctor(as_json: AsJson = False) -> None:
    """Find what is wrong, and say how to mend it. Checks the keyring, the store, the port and all that is declared."""
    from spikeline.doctor import diagnose
    from spikeline_server.cli.opening import with_engine
    from spikeline_server.cli.running import show_json
    from spikeline_server.cli.terminal import show_table

    diagnosis = with_engine(diagnose, as_json=as_json)
    if as_json:
        show_json(diagnosis.as_json())
    else:
        show_table("", ("check", "outcome", "detail"), map(dict, diagnosis.checks))
    raise typer.Exit(0 if diagnosis.healthy else 1)


def _only(name: str, sections: dict[str, Any]) -> dict[str, Any]:
    from spikeline.core.errors import NotFound, suggest

    names = [job["name"] for jobs in sections.values() for job in jobs]
    if name not in names:
        raise NotFound(f"No source, sink or trigger has that name. {suggest(name, names)}")
    return {section: [job for job in jobs if job["name"] == name] for section, jobs in sections.items()}


def _backfill(progress: dict[str, int]) -> str | None:
    if "estimated_rows" not in progress:
        return None
    fraction = progress["rows"] / progress["estimated_rows"]
    return f"[{'#' * round(fraction * _BAR_WIDTH):-<{_BAR_WIDTH}}] {fraction:.0%}"


def _show_status(sections: dict[str, Any], states: set[str], *, in_full: bool) -> None:
    from spikeline_server.cli.terminal import say, show_table

    for section, jobs in sections.items():
        if in_full:
            rows = [{"field": field, "value": value} for job in jobs for field, value in job.items()]
            show_table(section.capitalize(), ("field", "value"), rows)
        else:
            rows = [job | {"backfill": _backfill(job.get("progress") or {})} for job in jobs]
            show_table(section.capitalize(), _COLUMNS[section], rows)
    if not states:
        say(
            "Nothing is declared yet. Add a source with `spikeline console`, `spikeline apply FILE` or an agent."
        )
    elif "stopped" in states:
        say(
            "No server is running, or none can reach the store. "
            "Open an MCP client that has Spikeline, or run `spikeline serve --http`."
        )
