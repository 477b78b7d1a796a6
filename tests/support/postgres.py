"""Real Postgres servers for tests and benchmarks."""

import functools
import secrets
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import asyncpg

from spikeline.store.private.account import change_owner, server_account
from spikeline.store.private.programs import obtain_programs
from spikeline.store.private.throwaway import ThrowawayPostgres

DEFAULT_SETTINGS = {
    "wal_level": "logical",
    "max_connections": 300,
    "max_prepared_transactions": 20,
    "max_replication_slots": 40,
    "max_wal_senders": 40,
    "max_slot_wal_keep_size": "2GB",
}


@functools.cache
def default_programs():
    # A download runs its own event loop, and the caller may be inside another.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(obtain_programs, functools.partial(print, file=sys.stderr)).result()


class Postgres(ThrowawayPostgres):
    """A fresh cluster, as a context manager.

    With `tls`, a `Certificates`, it offers TLS and trusts that authority's client certificates.
    `hba` replaces pg_hba.conf, for example to demand one of them.
    """

    def __init__(self, settings=None, programs=None, *, tls=None, hba=None):
        secure = {"ssl": True, "ssl_ca_file": "root.crt"} if tls else {}
        super().__init__(programs or default_programs(), {**DEFAULT_SETTINGS, **secure, **(settings or {})})
        self.tls = tls
        self.hba = hba

    def create(self):
        super().create()
        if self.tls:
            self.cluster.write("root.crt", self.tls.authority.certificate)
            self.cluster.write("server.crt", self.tls.server.certificate)
            self.cluster.write("server.key", self.tls.server.key)
        if self.hba:
            self.cluster.write("pg_hba.conf", self.hba)

    def start(self):
        self.cluster.start()

    def stop(self):
        self.cluster.stop()

    def crash(self):
        self.cluster.stop("immediate")

    def log(self):
        """What the server has logged lately."""
        return self.cluster.log.read_text()

    def create_database(self, template="template0"):
        """Make an empty database, and return its URL."""
        name = f"test_{secrets.token_hex(6)}"
        self._administer(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    @contextmanager
    def database(self, template="template0"):
        """An empty database that goes again, since a server with thousands takes long to remove."""
        url = self.create_database(template)
        try:
            yield url
        finally:
            self._administer(f"DROP DATABASE {url.rpartition('/')[2]} (FORCE)")

    def _administer(self, statement):
        self.psql(self.url(), statement)

    def psql(self, url, file_or_sql):
        return psql(url, file_or_sql)

    def standby(self, settings=None):
        """A hot standby that streams from this server, as a context manager."""
        return Standby(self, settings)


class Standby(Postgres):
    def __init__(self, primary, settings):
        super().__init__({**primary.settings, **(settings or {})}, primary.programs)
        self.primary = primary
        self.password = primary.password

    def create(self):
        flags = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        _run_client("pg_basebackup", self.primary.url(), f"--pgdata={self.cluster.directory}", *flags)
        change_owner(self.cluster.directory, server_account())


@asynccontextmanager
async def connected(url=None, **options):
    """A plain connection. It is dropped without a goodbye, since the test may have stopped the server."""
    connection = await asyncpg.connect(url, **options)
    try:
        yield connection
    finally:
        connection.terminate()


def psql(url, file_or_sql):
    """Run a script, given as a Path or as text, and return its rows unaligned. An error raises."""
    if isinstance(file_or_sql, Path):
        flags = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--set=ON_ERROR_STOP=1"]
        return _run_client("psql", url, *flags, f"--file={file_or_sql.resolve()}")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.sql")
        script.write_text(file_or_sql, encoding="utf-8")
        return psql(url, script)


def _run_client(program, url, *arguments):
    parts = urlsplit(url)
    result = default_programs().run(
        program,
        f"--dbname={url.replace(f':{parts.password}@', '@', 1)}",
        *arguments,
        variables={"PGPASSWORD": unquote(parts.password or ""), "PGCLIENTENCODING": "UTF8"},
    )
    if result.returncode:
        raise RuntimeError(f"{program} failed: {result.stdout}")
    return result.stdout.strip()
