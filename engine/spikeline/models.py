"""The bases of every config, request and reply."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """Input from a user or an agent. A field's docstring is its reference text."""

    # Schemas are built on first use, so that start-up pays only for the ones it lists.
    model_config = ConfigDict(
        extra="forbid", hide_input_in_errors=True, use_attribute_docstrings=True, defer_build=True
    )


class Reply(BaseModel):
    """Output to a user or an agent. It holds references to secrets, never their values."""

    model_config = ConfigDict(defer_build=True)
