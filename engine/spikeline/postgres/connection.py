"""Opens a connection from an address alone, and says plainly why one cannot be opened."""

import asyncio
import os
import socket
import ssl
from typing import TYPE_CHECKING, Any, TypeAlias

import asyncpg

from spikeline.core.errors import InvalidInput, SpikelineError, Unavailable
from spikeline.postgres.address import Address
from spikeline.postgres.tls import TlsMaterial, TlsOptions, tls_context
from spikeline.secrets import Vault, explain

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection  # Generic in the stubs only.

CONNECT_SECONDS = 20  # A paused Aurora takes about 15 s to resume.
MAX_CONNECT_SECONDS = 30  # Whatever an address asks for, a tool call has to end.
PLAN_SECONDS = 5
"""How long a statement is cached. Its plan may scan a table that was small when it was made."""

# A peer that vanished is noticed within a minute. TCP_KEEPALIVE is macOS's name for TCP_KEEPIDLE.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_HOST_MISMATCH_CODES = (62, 64)  # OpenSSL's, for a name and for an IP address.
# Claude Desktop fills in a bundle's settings with JavaScript's `String.replace`, so `pa$$word` and `pa$word`
# arrive as the same text.
_BUNDLE_HINT = " In the extension's settings, write each $ of a password as %24: Claude Desktop alters it."


async def open_database(
    vault: Vault, reference: str, tls_options: TlsOptions | None = None, *, application_name: str
) -> Connection:
    """Connects to the database that a config names. An application name in the address wins."""
    options = tls_options or TlsOptions()
    address = Address.parse(await vault.reveal_address(reference, options.trust()))
    return await connect(
        address,
        await options.tls_material(vault),
        application_name=address.application_name or application_name,
    )


async def connect(
    address: Address,
    tls: TlsMaterial | None = None,
    *,
    application_name: str,
    timeout: float | None = None,
    cache_statements: bool = False,
) -> Connection:
    """Connects without reading PG* variables or the user's files.

    With no cache, statements are unnamed, so none is left on a server connection that PgBouncer shares.
    """
    timeout = timeout or min(address.connect_timeout or CONNECT_SECONDS, MAX_CONNECT_SECONDS)
    session = {
        "server_settings": {"application_name": application_name},
        "statement_cache_size": 100 if cache_statements else 0,
        "max_cached_statement_lifetime": PLAN_SECONDS,
    }
    try:
        async with asyncio.timeout(timeout):
            return await _negotiate(address, tls or TlsMaterial(), session)
    except TimeoutError:
        raise Unavailable(
            f"The connection to Postgres at {address.server} timed out after {timeout:g} s. "
            "A paused serverless database may still be resuming, so try again. "
            "If it keeps timing out, check the host, the port and any firewall between."
        ) from None
    except SpikelineError:
        raise
    except Exception as error:  # What is not Postgres can make the driver raise nearly anything.
        raise _failure(address, error) from None


async def _negotiate(address: Address, tls: TlsMaterial, session: dict[str, Any]) -> Connection:
    # Given a mode by name, asyncpg would read ~/.postgresql. So it gets a context, and the fall-back is here.
    sslmode = tls.sslmode("verify-full" if address.verifies_instead_of_binding else address.sslmode)
    if sslmode == "disable" or address.host.startswith("/"):
        return await _open(address, False, session)
    context = tls_context(sslmode, tls)
    if sslmode not in ("allow", "prefer"):
        return await _open(address, context, session)
    first, second = (context, False) if sslmode == "prefer" else (False, context)
    try:
        return await _open(address, first, session)
    except (ConnectionRefusedError, asyncpg.InvalidPasswordError):
        raise
    except (ConnectionError, ssl.SSLError):
        return await _open(address, second, session)
    except asyncpg.InvalidAuthorizationSpecificationError as refusal:
        try:  # pg_hba.conf may admit the other kind of connection.
            return await _open(address, second, session)
        except (OSError, asyncpg.InvalidAuthorizationSpecificationError) as error:
            raise error if isinstance(error, asyncpg.InvalidPasswordError) else refusal from None


async def _open(address: Address, context: ssl.SSLContext | bool, session: dict[str, Any]) -> Connection:
    # Each of these would come from the environment or a file if it were left out.
    explicit: dict[str, Any] = {
        "host": address.host,
        "port": address.port,
        "user": address.user,
        "database": address.database,
        "password": address.password or "",
        "ssl": context,
        "direct_tls": address.direct_tls and bool(context),
        "target_session_attrs": address.target_session_attrs,
        "krbsrvname": "postgres",
        "gsslib": "gssapi",
    }
    connection: Connection = await asyncpg.connect(**explicit, **session)
    _keep_alive(connection)
    return connection


def _keep_alive(connection: Connection) -> None:
    tcp = connection._transport.get_extra_info("socket")  # type: ignore[attr-defined]
    if tcp.family in (socket.AF_INET, socket.AF_INET6):
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _failure(address: Address, error: Exception) -> SpikelineError:
    server = f"Postgres at {address.server}"
    # PgBouncer reports every refusal as a protocol violation, so only its words tell them apart.
    pooler_says = str(error) if isinstance(error, asyncpg.ProtocolViolationError) else ""
    bad_password = isinstance(error, asyncpg.InvalidPasswordError) or "authentication failed" in pooler_says
    no_database = isinstance(error, asyncpg.InvalidCatalogNameError) or pooler_says.startswith(
        ("no such database", f'database "{address.database}" does not exist')
    )
    match error:
        case _ if bad_password and not address.password:
            return InvalidInput(
                f"{server} wants a password for the user '{address.user}', and the address has none. "
                "Add it there: PGPASSWORD and ~/.pgpass are never read."
            )
        case _ if bad_password:
            return InvalidInput(
                f"{server}: password authentication failed for the user '{address.user}'. "
                f"Check the user and the password.{_BUNDLE_HINT if 'SPIKELINE_BUNDLE' in os.environ else ''}"
            )
        case _ if no_database:
            return InvalidInput(
                f"{server}: the database '{address.database}' does not exist. Check its name in the address."
            )
        case asyncpg.InvalidAuthorizationSpecificationError() | asyncpg.InsufficientPrivilegeError():
            return InvalidInput(
                f"{server} refused the login ({explain(error)}). Check the role, sslmode and pg_hba.conf."
            )
        case ssl.SSLCertVerificationError() if error.verify_code in _HOST_MISMATCH_CODES:
            return InvalidInput(
                f"The TLS certificate of {server} is for another host name. "
                "Connect by the name in the certificate, or set verify_hostname to false."
            )
        case ssl.SSLCertVerificationError() if address.verifies_instead_of_binding:
            return InvalidInput(
                f"channel_binding=require demands that {server} prove who it is, but its TLS certificate is not "
                f"trusted ({error.verify_message}). Give the CA that signed it as ssl_ca_pem, or remove that parameter."
            )
        case ssl.SSLCertVerificationError():
            return InvalidInput(
                f"The TLS certificate of {server} is not trusted ({error.verify_message}). "
                "Give the CA that signed it as ssl_ca_pem."
            )
        case ssl.SSLError():
            return Unavailable(f"TLS with {server} failed ({explain(error)}). Check the client certificate.")
        case ConnectionError() if "rejected SSL upgrade" in str(error):
            return InvalidInput(f"{server} does not offer TLS, which is demanded. Turn on ssl in the server.")
        case ConnectionRefusedError():
            return Unavailable(f"{server} refused the connection. Check that it is running, and the port.")
        case socket.gaierror():
            return Unavailable(f"The host name '{address.host}' cannot be resolved. Check its spelling.")
        case asyncpg.PostgresError():
            return Unavailable(f"{server} did not accept the connection ({explain(error)}). Try again.")
        case _:
            return Unavailable(f"Cannot connect to {server} ({explain(error)}). Check the host and the port.")
