"""Where a Postgres database is, and who logs in to it."""

from dataclasses import dataclass, field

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
            direct_tls=settings.get("sslnegotiation") == "direct",
            target_session_attrs=settings.get("target_session_attrs", "any"),
            application_name=settings.get("application_name"),
            connect_timeout=int(settings.get("connect_timeout", 0)) or None,
        )

    @property
    def server(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.server}/{self.database}"
