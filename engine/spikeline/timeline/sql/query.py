"""Runs a user's SQL in the worker process, or describes the views."""

import re
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

import anyio.to_thread

from spikeline.core.errors import InvalidInput, NotFound, suggest
from spikeline.core.masking import known
from spikeline.core.replies import decode_cursor, encode_cursor, page_of
from spikeline.core.times import now
from spikeline.store.columnar.sql import quote_name
from spikeline.store.database import Store
from spikeline.timeline.profile import Stream, load_streams
from spikeline.timeline.relation import snapshot
from spikeline.timeline.scope import Selection, time_range
from spikeline.timeline.sql import views, worker
from spikeline.timeline.sql.models import SqlAnswer, SqlQuery
from spikeline.timeline.sql.process import ASK_FOR_LESS, Worker, Workers
from spikeline.timeline.sql.read_views import ReadViews
from spikeline.timeline.sql.results import Header, ResultCursor, Results
from spikeline.timeline.sql.statement import Statement

_MAX_ERROR_CHARACTERS = 600
_MISSING_COLUMN = re.compile(
    r'(?:Referenced column|does not have a column named|Column|Referenced table) "(.+?)"'
)
_VIEWS_NOTE = (
    "Each source's view also has its rarer fields, and the columns of `events` as `_time` and so on."
)


class Sql:
    def __init__(self, store: Store, home: Path) -> None:
        self._store = store
        self._results = Results(home)
        self._workers = Workers()

    async def answer(self, query: SqlQuery) -> SqlAnswer:
        since, until = time_range(query.since, query.until, now())
        if not (query.sql or "").strip():
            return await self._describe(query.cursor)
        if query.cursor:
            return await self._page(decode_cursor(query.cursor, ResultCursor))
        async with self._workers.one() as process:
            result = await anyio.to_thread.run_sync(self._results.create)
            answer = None
            try:
                header = await self._run(process, query.sql or "", since, until, result)
                self._results.finish(result, header)
                answer = await self._page(ResultCursor(result))
            finally:
                if not (answer and answer.next_cursor):
                    self._results.remove(result)
        return answer

    async def _page(self, position: ResultCursor) -> SqlAnswer:
        header, rows, following = await anyio.to_thread.run_sync(self._results.page, position)
        notes = [*header.notes, *(["There is more. Pass next_cursor as cursor."] if following else [])]
        if not header.is_complete:
            notes.append(
                f"The result is cut at {worker.MAX_ROWS:,} rows, or fewer if they are long. {ASK_FOR_LESS}"
            )
        cursor = following and encode_cursor(following)
        return SqlAnswer(columns=header.columns, rows=rows, next_cursor=cursor, note=" ".join(notes) or None)

    async def _streams(self) -> list[Stream]:
        async with self._store.control() as connection:
            return await load_streams(connection)

    async def _describe(self, cursor: str | None) -> SqlAnswer:
        streams = await self._streams()
        if not streams:
            return SqlAnswer(
                views=[], note="There are no sources yet. Add one with discover_source and create_source."
            )
        # Whoever asks for the views is about to query them.
        self._workers.prepare()
        names = views.view_names(streams)
        async with snapshot(self._store, streams) as events:
            described = [
                _description(
                    names[each.stream.id],
                    "current rows" if views.is_table(each.stream) else "events",
                    views.SourceView(each).columns,
                )
                for each in events.relations
            ]
            own = views.SourceView(events.relations[0]).own_columns
        described.insert(0, _description(_events_names(names)[0], "every version from all sources", own))
        page, next_cursor = page_of(described, cursor)
        return SqlAnswer(views=page, next_cursor=next_cursor, note=_VIEWS_NOTE)

    async def _run(
        self, process: Worker, sql: str, since: datetime | None, until: datetime | None, result: uuid.UUID
    ) -> Header:
        statement = await process.check(sql)
        streams = await self._streams()
        names = views.view_names(streams)
        events_names = [name for name in _events_names(names) if name in statement.tables]
        by_name = {names[each.id].lower(): each for each in streams}
        by_name |= {short: by_name[name] for short, name in views.short_names(list(by_name)).items()}
        _require_views(statement, [*names.values(), *_events_names(names)], by_name)
        viewed = {name: stream for name, stream in by_name.items() if name in statement.tables}
        opened = streams if events_names else list({each.id: each for each in viewed.values()}.values())
        # Whole logs are opened, so that a view has its columns even where the range holds no event.
        async with snapshot(self._store, opened) as events:
            relations = {name: events.of(stream) for name, stream in viewed.items()}
            read = ReadViews(Selection(events, since=since, until=until), statement, relations, events_names)

            async def run() -> Header:
                notes = await read.fit_types()
                request = worker.SqlRequest(
                    _with_dotted_names_quoted(sql, statement, read.column_names),
                    read.definitions(),
                    list(map(str, events.paths)),
                    known.distinctive(),
                    str(self._results.folder(result) / "spill"),
                    str(self._results.rows_path(result)),
                    statement.catches_errors,
                )
                try:
                    done = await process.run(request)
                except InvalidInput as error:
                    if _MISSING_COLUMN.search(str(error)) and await read.add_rare_fields():
                        return await run()
                    raise InvalidInput(_explained(str(error), statement, read.column_names)) from None
                return Header(done.columns, done.is_complete, notes)

            return await run()


def _events_names(names: dict[int, str]) -> list[str]:
    taken = {name.lower() for name in names.values()}
    return [name for name in views.EVENTS_VIEWS if name not in taken] or ["all events"]


def _description(name: str, holds: str, columns: list[views.Column]) -> dict[str, Any]:
    listed = [f"{_as_written(each.name)} {each.type}" for each in columns if each.is_default]
    return {"name": name, "holds": holds, "columns": listed}


def _as_written(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d][\w.]*", name) else quote_name(name)


def _require_views(statement: Statement, names: list[str], streams: dict[str, Stream]) -> None:
    known_names = {*map(str.lower, names), *streams, *statement.with_names}
    for name in statement.tables:
        if not streams and name not in statement.with_names:
            raise NotFound("There are no sources yet. Add one with discover_source and create_source.")
        if name not in known_names:
            raise InvalidInput(f"There is no view named '{name[:100]}'. {suggest(name, names)}")


def _with_dotted_names_quoted(sql: str, statement: Statement, columns: list[str]) -> str:
    """`http.route` would mean the column `route` of a table `http`, so it becomes `"http.route"`."""
    text, known_names = sql.encode(), {name.lower() for name in columns}
    places = {reference.start: reference for reference in statement.references if reference.length}
    for start, reference in sorted(places.items(), reverse=True):
        parts = reference.parts
        is_qualified = parts[0].lower() in statement.aliases
        table, name = parts[:is_qualified], ".".join(parts[is_qualified:])
        if len(parts) - is_qualified > 1 and name.lower() in known_names:
            quoted = ".".join(map(quote_name, [*table, name]))
            text = text[:start] + quoted.encode() + text[start + reference.length :]
    return text.decode()


def _explained(error: str, statement: Statement, columns: list[str]) -> str:
    """DuckDB knows only the columns that the SQL named, so its own suggestions are of no use."""
    if missing := _MISSING_COLUMN.search(error):
        written = (".".join(each.parts) for each in statement.references if each.parts[0] == missing[1])
        name = next(written, missing[1])
        if name.lower() not in map(str.lower, columns):
            return f"There is no column named '{name[:100]}'. {suggest(name, columns)}"
    # What follows is a line of SQL, which may be that of a view.
    return error.partition("\n\nLINE ")[0][:_MAX_ERROR_CHARACTERS]
