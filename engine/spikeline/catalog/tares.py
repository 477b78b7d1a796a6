"""What differs in a catalog that was written for Tares (1.51)."""

import re
from collections.abc import Iterator
from typing import Any

from spikeline.catalog.models import Kind
from spikeline.validation import Place

SECTIONS = ("agents", "mcp_servers", "projects", "skills", "usecases", "views", "wiring")

_CONNECTORS = (
    *("claude_code", "docker_logs", "finding", "github", "github_app", "github_issues", "linear", "loki"),
    *("memory", "prometheus_alerts", "reference", "vercel"),
)
# Tares ignores `type` too, and Spikeline has no projects.
_IGNORED = ("type", "project", "projects")
_QUERY_OPTIONS = ("field", "text", "by_name", "exclude")


def reason_to_skip(kind: Kind, entry: dict[str, Any]) -> str | None:
    if kind == "source" and entry.get("connector") in _CONNECTORS:
        return f"Spikeline has no {entry['connector']} connector."
    condition = entry.get("condition")
    if kind == "trigger" and isinstance(condition, dict) and condition.keys() & {"predicate", "every"}:
        return "A Tares trigger wakes an agent. Declare it again with `config`, as manage_trigger takes it."
    return None


def adapt_source(entry: dict[str, Any]) -> Iterator[tuple[Place, str]]:
    """Rewrites a source in place, and yields a warning for each option that is lost."""
    for name in _IGNORED:
        entry.pop(name, None)
    if entry.pop("ingest_key", None):
        yield ("ingest_key",), "ingest_key is not used. Give senders the token from `spikeline token SOURCE`."
    if not isinstance(config := entry.get("config"), dict):
        return
    for _, label in _maps(config.get("labels")):
        # Any label can be added up here, so none needs a type.
        if label.get("type") in ("string", "number"):
            del label["type"]
        if isinstance(label.get("replace"), str):
            label["replace"] = re.sub(r"\$\{([1-9])\}", r"$\1", label["replace"])
    if entry.get("connector") == "webhook":
        yield from _adapt_webhook(config)
    if entry.get("connector") == "prometheus":
        yield from _adapt_prometheus(config)


def _adapt_webhook(config: dict[str, Any]) -> Iterator[tuple[Place, str]]:
    if config.get("signature_scheme") == "":
        del config["signature_scheme"]
    if config.get("signature_scheme") == "linear":
        config |= {"signature_scheme": "hmac_sha256", "signature_header": "Linear-Signature"}
    if (key := config.pop("key", None)) is None:
        return
    labels = config.setdefault("labels", [])
    if config.get("key_field") or any(label.get("primary") for _, label in _maps(labels)):
        yield ("config", "key"), "key is not used. An event with no key of its own takes its source's name."
    elif isinstance(labels, list):
        labels.append({"name": "entity", "const": key, "primary": True})


def _adapt_prometheus(config: dict[str, Any]) -> Iterator[tuple[Place, str]]:
    if config.pop("default_key", None):
        yield (
            ("config", "default_key"),
            "default_key is not used. A series with no key takes its source's name.",
        )
    for index, query in _maps(config.get("queries")):
        for name in _QUERY_OPTIONS:
            if query.pop(name, None):
                yield ("config", "queries", index, name), f"A query's {name} is not used."


def _maps(items: object) -> list[tuple[int, dict[str, Any]]]:
    listed = items if isinstance(items, list) else []
    return [(index, item) for index, item in enumerate(listed) if isinstance(item, dict)]
