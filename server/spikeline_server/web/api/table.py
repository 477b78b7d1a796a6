"""Every operation of the REST API."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, NamedTuple, get_args

from spikeline.analysis.investigation import Findings, Investigation
from spikeline.catalog.models import Application, Applied
from spikeline.engine import Engine
from spikeline.models import Options, Reply
from spikeline.sinks.models import SinkCommand, SinkReply
from spikeline.sources.connector import Discovery
from spikeline.sources.models import Declaration, Sample, Search, SourceCommand, SourceReply, Trial
from spikeline.timeline.query import Answer, Query
from spikeline.triggers.models import TriggerCommand, TriggerReply
from spikeline_server.web.api import catalog, secrets
from spikeline_server.web.api.forms import Forms, forms
from spikeline_server.web.api.operation import Operation


class _Action(NamedTuple):
    method: Literal["GET", "POST", "PATCH", "DELETE"]
    path: str
    summary: str
    takes: tuple[str, ...] = ()


# The route of each action of manage_source, manage_sink and manage_trigger.
_ACTIONS = {
    "list": _Action("GET", "", "List the {}s", ("cursor",)),
    "create": _Action("POST", "", "Create a {}", ("name", "config")),
    "test": _Action("POST", "/test", "Try a {}'s config, and save nothing", ("name", "config")),
    "status": _Action("GET", "/{name}", "Show a {}"),
    "update": _Action("PATCH", "/{name}", "Change some of a {}'s options", ("config", "poll")),
    "delete": _Action("DELETE", "/{name}", "Delete a {}", ("purge",)),
    "pause": _Action("POST", "/{name}/pause", "Pause a {}"),
    "resume": _Action("POST", "/{name}/resume", "Resume a {}"),
    "fields": _Action("GET", "/{name}/fields", "List a {}'s fields, with their coverage", ("cursor",)),
    "dead_letters": _Action("GET", "/{name}/dead_letters", "List a {}'s dead letters", ("cursor",)),
    "replay": _Action("POST", "/{name}/replay", "Try a {}'s dead letters again"),
    "firings": _Action("GET", "/{name}/firings", "List a {}'s firings", ("cursor",)),
}


def _managing(
    kind: str, command: type[Options], reply: type[Reply], manage: Callable[[Engine, Any], Awaitable[Reply]]
) -> Iterator[Operation]:
    for name in get_args(command.model_fields["action"].annotation):
        action = _ACTIONS[name]
        yield Operation(
            *(f"{kind}_{name}", action.method, f"/api/{kind}s{action.path}", action.summary.format(kind)),
            *(command, reply, manage),
            status=201 if name == "create" else 200,
            fixed={"action": name},
            takes=tuple(field for field in action.takes if field in command.model_fields),
        )


async def _forms(_engine: Engine, _request: Options) -> Forms:
    return forms()


OPERATIONS = [
    Operation(
        *("source_discover", "POST", "/api/sources/discover", "Look at a source, and propose its config"),
        *(Search, Discovery, lambda engine, search: engine.sources.discover(search, by_person=True)),
    ),
    Operation(
        *("source_test", "POST", "/api/sources/test", "Show a source's first events, and store none"),
        *(Trial, Sample, lambda engine, trial: engine.sources.test(trial, by_person=True)),
    ),
    Operation(
        *("source_create", "POST", "/api/sources", "Create a source"),
        *(Declaration, SourceReply, lambda engine, source: engine.sources.create(source, by_person=True)),
        status=201,
    ),
    *_managing(
        *("source", SourceCommand, SourceReply),
        lambda engine, command: engine.sources.manage(command, by_person=True),
    ),
    *_managing(
        *("sink", SinkCommand, SinkReply),
        lambda engine, command: engine.sinks.manage(command, by_person=True),
    ),
    *_managing(
        *("trigger", TriggerCommand, TriggerReply),
        lambda engine, command: engine.triggers.manage(command, by_person=True),
    ),
    Operation(
        *("connectors", "GET", "/api/connectors", "Describe each kind of config"),
        *(Options, Forms, _forms),
    ),
    Operation(
        *("query", "POST", "/api/query", "Read or count events"),
        *(Query, Answer, Engine.query),
    ),
    Operation(
        *("investigate", "POST", "/api/investigate", "Find a spike in errors, and explain it"),
        *(Investigation, Findings, Engine.investigate),
    ),
    Operation(
        *("catalog_export", "GET", "/api/catalog/export", "Give what is declared, as a catalog"),
        *(Options, None, catalog.export),
    ),
    Operation(
        *("catalog_apply", "POST", "/api/catalog/apply", "Apply a catalog, wholly or not at all"),
        *(Application, Applied, catalog.apply),
        file="catalog",
    ),
    Operation(
        *("secret_list", "GET", "/api/secrets", "List the names of the secrets"),
        *(Options, secrets.SecretNames, secrets.list_secrets),
    ),
    Operation(
        *("secret_set", "PUT", "/api/secrets/{name}", "Store or replace a secret"),
        *(secrets.NewSecret, secrets.SecretNames, secrets.set_secret),
    ),
    Operation(
        *("secret_delete", "DELETE", "/api/secrets/{name}", "Delete a secret"),
        *(secrets.NamedSecret, secrets.SecretNames, secrets.delete_secret),
    ),
]
