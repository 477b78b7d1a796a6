"""Turns a source's declaration into a job that is ready to save, and a saved job into its connector."""

from dataclasses import dataclass
from typing import Any

import asyncpg

from spikeline.core.errors import InvalidInput
from spikeline.core.models import stored_form
from spikeline.core.times import parse_duration
from spikeline.postgres.databases import Databases
from spikeline.postgres.sql import literal
from spikeline.secrets import Vault, explain
from spikeline.sources.connector import Checked, Connector, Context, PullConnector
from spikeline.sources.models import SourceSpec
from spikeline.sources.registry import connector_named
from spikeline.sources.unmasking import refuse_unmasking
from spikeline.store.database import Store
from spikeline.store.jobs import Draft, Job
from spikeline.timeline.profile import Profile
from spikeline.validation import validate


@dataclass(frozen=True)
class Declaring:
    store: Store
    vault: Vault
    databases: Databases

    async def protected(
        self, spec: SourceSpec, name: str, by_person: bool, earlier: Job | None = None
    ) -> Connector[Any]:
        """The connector of a valid config, whose secrets have moved to the vault."""
        kind = connector_named(spec.connector)
        config = validate(kind.config_model, spec.config, under=("config",))
        if not by_person:
            refuse_unmasking(stored_form(config), earlier.spec["config"] if earlier else {})
        connector = kind(config, Context(name, self.vault, self.databases, by_person, earlier, self.store))
        await connector.protect()
        return connector

    def connector_of(self, source: Job, *, by_person: bool = True) -> Connector[Any]:
        """What is stored has been allowed already, so by default it counts as a person's."""
        kind = connector_named(source.spec["connector"])
        context = Context(source.name, self.vault, self.databases, by_person, source, self.store)
        return kind(kind.config_model.model_validate(source.spec["config"]), context)

    async def draft(
        self, kind: str, connector: Connector[Any], checked: Checked[Any], poll: str | None
    ) -> Draft:
        profile = await self.profile(connector, checked)
        if earlier := connector.context.earlier:
            before = Profile.model_validate(earlier.facts)
            profile.rekeyed = before.rekeyed or before.primary != profile.primary
            profile.history = before.history
            profile.reading = profile.reading.succeeding(before.reading)
        spec = {"connector": kind, "poll": poll, "config": stored_form(checked.config)}
        return Draft(
            "source", connector.context.name, spec, profile.model_dump(mode="json"), warnings=checked.warnings
        )

    async def profile(self, connector: Connector[Any], checked: Checked[Any]) -> Profile:
        """Postgres applies a table's labels, so it has the last word on their patterns."""
        for label in checked.config.labels:
            if label.pattern:
                async with self.store.control() as connection:
                    try:
                        await connection.execute(f"SELECT {label.sql(literal(''))}")
                    except asyncpg.InvalidRegularExpressionError as error:
                        raise InvalidInput(
                            f"The pattern of the label '{label.name}' is refused: {explain(error)}."
                        ) from None
        return connector.profile(checked)


def checked_poll(connector: Connector[Any], poll: str | None) -> str | None:
    if not isinstance(connector, PullConnector):
        return None
    if poll and parse_duration(poll) < parse_duration(connector.shortest_poll):
        raise InvalidInput(f"poll must be at least {connector.shortest_poll} for this connector.")
    return poll or connector.default_poll
