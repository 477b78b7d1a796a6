"""The bases of every config, request and reply."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import to_jsonable_python

from spikeline.core.masking.values import ReplyEntries, mask


class Options(BaseModel):
    """Input from a user or an agent. A field's docstring is its reference text."""

    # Schemas are built on first use, so that start-up pays only for the ones it lists.
    model_config = ConfigDict(
        extra="forbid", hide_input_in_errors=True, use_attribute_docstrings=True, defer_build=True
    )


class Reply(BaseModel):
    """Output to a user or an agent. It holds references to secrets, never their values."""

    model_config = ConfigDict(defer_build=True, use_attribute_docstrings=True)

    def as_json(self) -> dict[str, Any]:
        """What every interface sends, with the secrets inside its data masked."""
        return dict(mask(_as_json(self)))


def skip_field_descriptions() -> None:
    """For a process that shows no schema, before it imports its models. To read their docstrings is slow."""
    Options.model_config["use_attribute_docstrings"] = Reply.model_config["use_attribute_docstrings"] = False


def _as_json(value: object) -> object:
    if isinstance(value, Reply):
        # An optional entry is left out while it has no value.
        fields = type(value).model_fields
        return ReplyEntries(
            (name, _as_json(entry))
            for name, entry in value
            if entry is not None or (name in fields and fields[name].is_required())
        )
    if isinstance(value, list) and value and isinstance(value[0], Reply):
        return [_as_json(item) for item in value]
    return to_jsonable_python(value)


def stored_form(config: Options) -> dict[str, Any]:
    """A config as it is stored, shown and exported: only what differs from the defaults."""
    return config.model_dump(mode="json", exclude_defaults=True)


def _split_commas(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def as_text(value: object) -> str:
    """A string, number or boolean, spelt as Postgres reads it from JSON."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _scalar_as_text(value: object) -> object:
    return as_text(value) if isinstance(value, int | float) else value


Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
"""The name of a source, sink or trigger."""

Names = Annotated[list[str], BeforeValidator(_split_commas)]
"""A list, or the same written with commas."""

Text = Annotated[str, BeforeValidator(_scalar_as_text)]
"""Text that YAML or an agent may have typed as a number or a boolean."""
