"""Checks input against a model, and words the faults without quoting what was sent: it may hold a secret."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import AliasChoices, BaseModel, ValidationError
from pydantic_core import ErrorDetails

from spikeline.errors import InvalidInput, TooLarge, suggest

MAX_NESTING = 64
MAX_FAULTS_SHOWN = 8

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_PLAIN_WORDS = re.compile(r"[a-z]{1,16}([_.-][a-z]{1,16}){0,4}")

Model = TypeVar("Model", bound=BaseModel)
Place = tuple[str | int, ...]


class InvalidOptions(InvalidInput):
    """Keeps the place of each fault, so that a catalog can name its line."""

    def __init__(self, faults: list[tuple[Place, str]]) -> None:
        super().__init__(" ".join(message for _, message in faults[:MAX_FAULTS_SHOWN]))
        self.faults = faults


def validate(model: type[Model], values: Any, *, under: Place = ()) -> Model:
    """`under` is where the values lie in the request, such as `("config",)`."""
    _check_storable(values, depth=0)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # Unknown names come first: a typo is the usual reason that another option is missing.
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        faults = {_describe(model, detail, under): (*under, *detail["loc"]) for detail in details[:100]}
    # Raised out here, so that the rejected values are not kept as its context.
    raise InvalidOptions([(place, message) for message, place in faults.items()])


def _check_storable(value: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise TooLarge(f"The request is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, str) and _UNSTORABLE.search(value):
        raise InvalidInput("The request holds a NUL character or a lone surrogate. Remove it.")
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            _check_storable(item, depth + 1)


def _describe(model: type[BaseModel], detail: ErrorDetails, under: Place) -> str:
    # Only list indexes and the models' own names are shown: a dictionary's key is the user's text.
    shown = list(under)
    options = _options(model)
    for part in detail["loc"]:
        if isinstance(part, int):
            shown.append(part)
        elif part in options:
            shown.append(part)
            options = _options(options[part])
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in shown).lstrip(".")
    if detail["type"] == "extra_forbidden":
        name = str(detail["loc"][-1])
        harmless = _PLAIN_WORDS.fullmatch(name) or difflib.get_close_matches(name[:200], options, cutoff=0.7)
        what = f"option{f' {name!r}' if harmless else ''}{f' in {place}' if place else ''}"
        return f"Unknown {what}. {suggest(name, options)}"
    if detail["type"] == "missing":
        return f"{place} is required."
    message = detail["msg"].removeprefix("Value error, ").rstrip(".")
    if detail["type"] == "literal_error" and isinstance(detail["input"], str):
        message += ". " + suggest(detail["input"], re.findall("'(.*?)'", detail["ctx"]["expected"]))
    sentence = f"{place}: {message}" if place else message[:1].upper() + message[1:]
    return sentence if sentence.endswith("?") else f"{sentence}."


def _options(annotation: Any) -> dict[str, Any]:
    """Every accepted option name of the models within an annotation, with its own annotation."""
    return {
        name: field.annotation
        for model in _models_in(annotation)
        for own_name, field in model.model_fields.items()
        for name in _spellings(own_name, field.validation_alias)
    }


def _spellings(name: str, alias: object) -> list[str]:
    aliases = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [spelling for spelling in aliases if isinstance(spelling, str)] or [name]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
