"""The server that most tests share. They make thousands of databases on it, so that is made cheap."""

import secrets
from contextlib import ExitStack
from functools import cached_property

import asyncpg
from anyio.from_thread import start_blocking_portal

from spikeline.store.schema import migrate
from tests.support.postgres import Postgres, connected


class SharedPostgres(Postgres):
    def __enter__(self):
        with ExitStack() as stack:
            # A loop of its own, since the caller may be inside another.
            self._portal, self._connection = stack.enter_context(start_blocking_portal()), None
            super().__enter__()
            self._cleanup.push(stack.pop_all())
        return self

    def _administer(self, statement):
        self._portal.call(self._execute, statement)

    async def _execute(self, statement):
        """One connection serves them all, unless a test ends it."""
        if not self._connection or self._connection.is_closed():
            self._connection = await asyncpg.connect(self.url())
        await self._connection.execute(statement)

    @cached_property
    def migrated(self):
        """The name of a template that has the store's tables."""

        async def fill():
            async with connected(self.url(name)) as connection:
                await migrate(connection)

        name = f"store_{secrets.token_hex(6)}"
        self._administer(f"CREATE DATABASE {name}")
        self._portal.call(fill)
        self._administer(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        return name
