"""Where a Postgres database is, and who logs in to it."""

from dataclasses import dataclass, field
from ipaddress import ip_address

from spikeline.secrets import remember
from spikeline.secrets.dsn import split_dsn


@dataclass(frozen=True)
class Address:
    host: str
    """A host name, an IP address, or the folder of a Unix socket."""
    port: int = 5432
    user: str = "postgres"
    database: str = "postgres"
    password: str | None = field(default=None, repr=False)
    sslmode: str = "prefer"
    channel_binding: bool = False
    """Whether the address demands that the server prove who it is."""
    direct_tls: bool = False
    target_session_attrs: str = "any"
    application_name: str | None = None
    connect_timeout: int | None = None

    @classmethod
    def parse(cls, text: str, *, allow_socket: bool = False) -> "Address":
        """Reads a URL or the `host=... password=...` form. `allow_socket` is never for a config's address."""
        settings = split_dsn(text, allow_socket=allow_socket)
        remember(text)
        user = settings.get("user", "postgres")
        return cls(
            host=settings["host"],
            port=int(settings["port"]),
            user=user,
            database=settings.get("dbname", user),
            password=settings.get("password"),
            sslmode=settings["sslmode"],
            channel_binding=settings.get("channel_binding") == "require",
            direct_tls=settings.get("sslnegotiation") == "direct",
            target_session_attrs=settings.get("target_session_attrs", "any"),
            application_name=settings.get("application_name"),
            connect_timeout=int(settings.get("connect_timeout", 0)) or None,
        )

    @property
    def verifies_instead_of_binding(self) -> bool:
        """asyncpg has no channel binding, so the certificate must prove the server, unless that is on this machine."""
        return self.channel_binding and self.sslmode == "require" and not _is_loopback(self.host)

    @property
    def server(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.server}/{self.database}"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
