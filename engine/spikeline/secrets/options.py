"""How a config model declares that an option is secret."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Protocol, get_args, runtime_checkable

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from spikeline.secrets.scope import Trust

PREFIX = "secret:"


class Use(Enum):
    LOCAL = "local"
    ADDRESS = "address"


@dataclass(frozen=True)
class SentTo:
    """Marks a credential that goes to the address in the named option, of this model or one around it."""

    option: str


SecretAddress = Annotated[str, Use.ADDRESS]
"""A DSN or URL that is wholly secret."""

LocalSecret = Annotated[str, Use.LOCAL]
"""A secret that is used on this machine and never sent, such as a signing key."""

Marker = Use | SentTo


@runtime_checkable
class Trusting(Protocol):
    """A config whose options say how the server at its `SecretAddress` is verified."""

    def trust(self) -> Trust: ...


def is_reference(text: str) -> bool:
    return text.startswith(PREFIX)


def marker_of(field: FieldInfo) -> Marker | None:
    """The field's secret marker, however deep in unions and containers it sits."""
    pending = [*field.metadata, field.annotation]
    while pending:
        part = pending.pop()
        if isinstance(part, Marker):
            return part
        pending.extend(get_args(part))
    return None


def references(config: BaseModel) -> set[str]:
    """The names of the secrets that a config's secret options refer to."""
    return set(_names(config, secret=False))


def _names(value: object, secret: bool) -> Iterator[str]:
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            yield from _names(getattr(value, name), marker_of(field) is not None)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names(item, secret)
    elif secret and isinstance(value, str) and is_reference(value):
        yield value.removeprefix(PREFIX)
