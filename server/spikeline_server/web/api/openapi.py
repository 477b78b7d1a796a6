"""The OpenAPI 3.1 document of the REST API."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from spikeline_server.web.api.operation import YAML, Operation
from spikeline_tools.schemas import flat_schema

_TEXT = {"type": "string"}
_FAILURE = {"type": "object", "properties": {"error": _TEXT}, "required": ["error"]}


def document(operations: Sequence[Operation]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation)
    replies = {each.reply for each in operations if each.reply}
    schemas = {reply.__name__: flat_schema(reply, "serialization") for reply in replies}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Spikeline", "version": version("spikeline")},
        "security": [{"admin": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"admin": {"type": "http", "scheme": "bearer"}},
            "schemas": dict(sorted(schemas.items())) | {"Failure": _FAILURE},
        },
    }


def _describe(operation: Operation) -> dict[str, Any]:
    schema = flat_schema(operation.request, "validation")
    in_query = [] if operation.takes_json else operation.arguments
    reply = _json(operation.reply.__name__) if operation.reply else {YAML: {"schema": _TEXT}}
    described = {
        "operationId": operation.id,
        "summary": operation.summary,
        "tags": [operation.path.split("/")[2]],
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": schema["properties"][name]}
            for place, names in (("path", operation.in_path), ("query", in_query))
            for name in names
        ],
        "responses": {
            str(operation.status): {"description": "Done.", "content": reply},
            "default": {"description": "The cause and the next step.", "content": _json("Failure")},
        },
    }
    if operation.file:
        described["requestBody"] = {"required": True, "content": {YAML: {"schema": _TEXT}}}
    elif operation.takes_json:
        body = schema | {
            "properties": {name: schema["properties"][name] for name in operation.arguments},
            "required": [name for name in schema.get("required", ()) if name in operation.arguments],
        }
        described["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return described


def _json(name: str) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}
