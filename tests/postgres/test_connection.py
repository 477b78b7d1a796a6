import asyncio
import socket
from dataclasses import replace

import pytest

from spikeline.core.errors import InvalidInput, Unavailable
from spikeline.postgres import Address, TlsOptions, connect, open_database
from spikeline.secrets import SecretAddress, Vault
from tests.support.certificates import Certificates
from tests.support.keyring import isolated_environment
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres

HBA = """
hostssl all certified 127.0.0.1/32 cert
hostssl all plain 127.0.0.1/32 reject
host all all 127.0.0.1/32 scram-sha-256
local all all scram-sha-256
"""
USES_TLS = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


class Config(TlsOptions):
    dsn: SecretAddress


@pytest.fixture(scope="module")
def secure():
    """A server whose certificate names another host than the one it is reached by."""
    with Postgres(tls=Certificates(hosts=("localhost",)), hba=HBA) as server:
        server.psql(server.url(), "CREATE ROLE certified LOGIN; CREATE ROLE plain LOGIN PASSWORD 'Zq/#@['")
        yield server


@pytest.fixture
def vault(tmp_path, monkeypatch):
    for name, value in isolated_environment(tmp_path / "home").items():
        monkeypatch.setenv(name, value)
    return Vault(tmp_path / "home")


def dsn(server, query="", host="localhost"):
    return f"postgresql://postgres:{server.password}@{host}:{server.port}/postgres?{query}"


async def ask(vault, query=USES_TLS, **options):
    config = await vault.protect(Config(**options))
    connection = await open_database(vault, config.dsn, config, application_name="spikeline test")
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


async def test_a_connection_is_named_and_kept_alive(postgres):
    connection = await connect(Address.parse(postgres.url()), application_name="spikeline test")
    assert await connection.fetchval("SHOW application_name") == "spikeline test"
    assert connection._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    await connection.close()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"password": "Zq-wrong"}, "password authentication failed"),
        ({"database": "gone"}, "'gone' does not exist"),
    ],
)
async def test_a_refused_login_names_its_cause(postgres, change, message):
    with pytest.raises(InvalidInput, match=message) as refusal:
        await connect(replace(Address.parse(postgres.url()), **change), application_name="test")
    assert "Zq" not in str(refusal.value)


async def test_a_closed_port_and_a_silent_one_may_be_retried():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = Address(*listener.getsockname())
        with pytest.raises(Unavailable, match="refused"):
            await connect(address, application_name="test")
        listener.listen()
        with pytest.raises(Unavailable, match="timed out"):
            await connect(address, application_name="test", timeout=0.1)


async def test_the_users_own_passwords_and_settings_are_not_read(secure, vault, tmp_path, monkeypatch):
    (tmp_path / ".pgpass").write_text(f"*:*:*:*:{secure.password}\n")
    (tmp_path / ".pgpass").chmod(0o600)
    (tmp_path / ".postgresql").mkdir()
    for name in ("root.crt", "postgresql.crt", "postgresql.key"):
        (tmp_path / ".postgresql" / name).write_text("would fail if it were read")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PGPASSWORD", secure.password)
    for name in (
        "PGSSLMODE",
        "PGSSLNEGOTIATION",
        "PGTARGETSESSIONATTRS",
        "PGGSSLIB",
        "PGSSLCERT",
        "PGDATABASE",
    ):
        monkeypatch.setenv(name, "would fail if it were read")
    assert await ask(vault, dsn=dsn(secure))
    with pytest.raises(InvalidInput, match="the address has none"):
        await ask(vault, dsn=f"postgresql://127.0.0.1:{secure.port}")


async def test_clients_share_a_pooler_in_transaction_mode(postgres):
    async def work(address, number):
        connection = await connect(address, application_name="test")
        for _ in range(10):
            assert await connection.fetchval(f"SELECT $1::int + {number}", 1) == number + 1
            async with connection.transaction():
                assert await (await connection.prepare("SELECT $1::int[]")).fetchval([number]) == [number]
        named = await connection.fetchval("SELECT count(*) FROM pg_prepared_statements")
        await connection.close()
        return named

    with PgBouncer(postgres, {"default_pool_size": 2}) as pooler:
        address = Address.parse(pooler.url())
        assert await asyncio.gather(*(work(address, number) for number in range(4))) == [0] * 4
        with pytest.raises(InvalidInput, match="password authentication failed"):
            await connect(replace(address, password="Zq-wrong"), application_name="test")
        with pytest.raises(InvalidInput, match="'gone' does not exist"):
            await connect(replace(address, database="gone"), application_name="test")


@pytest.mark.parametrize(
    ("mode", "tls"), [("disable", False), ("allow", False), ("prefer", True), ("require", True)]
)
async def test_sslmode_works_as_in_libpq(secure, vault, mode, tls):
    assert await ask(vault, dsn=dsn(secure, f"sslmode={mode}")) is tls


async def test_prefer_falls_back_for_a_role_that_may_not_use_tls(secure, vault):
    assert await ask(vault, dsn=f"postgres://plain:Zq/#@[@127.0.0.1:{secure.port}/postgres") is False


async def test_demanded_tls_never_falls_back(postgres, vault):
    with pytest.raises(InvalidInput, match="does not offer TLS"):
        await ask(vault, dsn=dsn(postgres, "sslmode=require"))


async def test_a_ca_turns_on_verified_tls(secure, vault):
    ca, by_number = secure.tls.authority.certificate, dsn(secure, host="127.0.0.1")
    assert await ask(vault, dsn=dsn(secure, "sslmode=disable"), ssl_ca_pem=ca)
    assert await ask(vault, dsn=by_number, ssl_ca_pem=ca, verify_hostname=False)
    assert await ask(vault, dsn=by_number + "sslmode=verify-ca", ssl_ca_pem=ca)
    with pytest.raises(InvalidInput, match="another host name"):
        await ask(vault, dsn=by_number, ssl_ca_pem=ca)
    with pytest.raises(InvalidInput, match="not trusted"):
        await ask(vault, dsn=dsn(secure), ssl_ca_pem=Certificates().authority.certificate)
    with pytest.raises(InvalidInput, match="not trusted"):
        await ask(vault, dsn=dsn(secure, "sslmode=verify-full"))
    with pytest.raises(InvalidInput, match="not a path"):
        await ask(vault, dsn=dsn(secure), ssl_ca_pem="ca.pem")


async def test_channel_binding_demands_a_trusted_certificate_from_another_machine(secure, vault, monkeypatch):
    bound = dsn(secure, "sslmode=require&channel_binding=require")
    assert await ask(vault, dsn=bound)
    monkeypatch.setattr("spikeline.postgres.address._is_loopback", lambda host: False)
    with pytest.raises(InvalidInput, match=r"channel_binding=require demands .* not trusted"):
        await ask(vault, dsn=bound)
    assert await ask(vault, dsn=bound, ssl_ca_pem=secure.tls.authority.certificate)


async def test_a_client_certificate_logs_in(secure, vault):
    client, url = secure.tls.client("certified"), f"postgres://certified@127.0.0.1:{secure.port}/postgres"
    pair = {"ssl_client_pem": client.certificate, "ssl_client_key": client.key}
    assert await ask(vault, "SELECT current_user", dsn=url, **pair) == "certified"
    with pytest.raises(InvalidInput, match="matching pair"):
        await ask(vault, dsn=url, **pair | {"ssl_client_key": secure.tls.server.key})


async def test_a_config_cannot_weaken_a_stored_verified_address(secure, vault):
    ca = secure.tls.authority.certificate
    await vault.set("appdb", dsn(secure, "sslmode=verify-full"))
    await vault.set("ca", ca)
    assert await ask(vault, dsn="secret:appdb", ssl_ca_pem="secret:ca")
    for options in ({"ssl_ca_pem": ca}, {"ssl_ca_pem": "secret:ca", "verify_hostname": False}):
        with pytest.raises(InvalidInput, match="demands"):
            await vault.protect(Config(dsn="secret:appdb", **options))
        with pytest.raises(InvalidInput, match="demands"):
            await open_database(vault, "secret:appdb", TlsOptions(**options), application_name="test")


async def test_an_address_stays_bound_to_the_ca_that_it_came_with(secure, vault):
    config = await vault.protect(Config(dsn=dsn(secure), ssl_ca_pem=secure.tls.authority.certificate))
    assert await ask(vault, **config.model_dump())
    for other in (None, Certificates().authority.certificate):
        with pytest.raises(InvalidInput, match="demands TLS verified by"):
            await ask(vault, dsn=config.dsn, ssl_ca_pem=other)
