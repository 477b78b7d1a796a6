"""Discovery, checks and the run of a prometheus source."""

import re
import time
from collections import Counter
from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from spikeline.core.errors import InvalidInput, Unauthorized, Unavailable
from spikeline.core.models import stored_form
from spikeline.core.replies import page_of
from spikeline.outbound.addresses import origin_of
from spikeline.outbound.client import Client
from spikeline.secrets import is_reference
from spikeline.sources.api_keys import address_of, keeper, swap_in_json
from spikeline.sources.connector import Checked, Discovery, PullConnector
from spikeline.sources.feed import Feed
from spikeline.sources.polling import keep_polling
from spikeline.sources.prometheus.api import Prometheus, Result
from spikeline.sources.prometheus.config import PrometheusConfig, PromQuery
from spikeline.sources.prometheus.poller import Poller
from spikeline.sources.prometheus.samples import SampleShaper
from spikeline.store.log import NewEvent
from spikeline.timeline.profile import Clock, Kind, Shape

MANY_SERIES = 1_000
TRY_SECONDS = 10
MAX_PROPOSED_QUERIES = 5
METRIC_NAME_CHARACTERS = 15_000

# The better key comes first.
_KEY_LABELS = ("tenant_id", "tenant", "customer", "service", "service_name", "app", "job", "instance")
_ERROR_COUNTER = re.compile(r"(?!go_|net_|prometheus_|promhttp_)\w*(err|fail)\w*_total", re.ASCII)

Finding = TypeVar("Finding")


class _SeriesCounts(NamedTuple):
    samples: int
    labels: Counter[str]
    """How many of them have each label."""


class PrometheusConnector(PullConnector[PrometheusConfig]):
    summary = "PromQL on a schedule: url, bearer_token or username and password, headers, queries [{promql, key_label}]"
    config_model = PrometheusConfig
    shortest_poll = "100ms"
    catches_up = True

    @property
    def kind(self) -> Kind:
        return "metric"

    def clock(self, shape: Shape) -> Clock:
        return "event"

    async def protect(self) -> None:
        url = self.config.url.strip()
        if not is_reference(url):
            origin_of(url)
            parts = urlsplit(url)
            if parts.query or (parts.username and not parts.password):
                # A base URL has these only to carry a key.
                url = await self.context.vault.keep_address(url)
            elif parts.password:
                self.config.username = unquote(parts.username or "")
                self.config.password = unquote(parts.password)
                url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self.config.url = url
        keep = keeper(self.context.vault, await address_of(url, self.context.vault), self.config.not_secret)
        self.config.headers = await swap_in_json("", self.config.headers, keep)
        await super().protect()

    async def discover(self, cursor: str | None) -> Discovery:
        reasons, metrics, next_cursor = {}, None, None
        if not self.config.queries:
            async with Client() as client:
                names = await (await Prometheus.of(self.config, self.context.vault, client)).metric_names()
            self.config.queries = _starting_queries(names)
            reasons["queries"] = (
                "Which targets are up, and the rate of some error counters. See `metrics` for more."
            )
            metrics, next_cursor = page_of(names, cursor, METRIC_NAME_CHARACTERS)
        tried = await self._try_queries(_count_series)
        if not any(label.primary for label in self.config.labels):
            for query, counts in zip(self.config.queries, tried, strict=False):
                if not query.key_label and (key := _likely_key(counts)):
                    query.key_label = key
                    reasons["key_label"] = "It is the label of the series that most likely names an entity."
        return Discovery(
            proposed_config=stored_form(self.config),
            reasons=reasons,
            warnings=self._warnings(tried),
            metrics=metrics,
            next_cursor=next_cursor,
        )

    async def check(self) -> Checked[PrometheusConfig]:
        if not self.config.queries:
            raise InvalidInput("config.queries is empty. Give a promql, or let discover_source propose some.")
        try:
            return Checked(self.config, warnings=self._warnings(await self._try_queries(_count_series)))
        except (Unavailable, Unauthorized) as error:
            return Checked(self.config, warnings=[f"The queries could not be checked. {error}"])

    async def sample(self, limit: int) -> list[NewEvent]:
        shaper = SampleShaper(self.config, self.context.name)
        by_query = await self._try_queries(lambda query, result: shaper.events(query, result.samples[:limit]))
        return [event for turn in zip_longest(*by_query) for event in turn if event][:limit]

    async def run(self, feed: Feed) -> None:
        await keep_polling(feed, Poller(self.config, self.context.vault, feed).poll)

    async def _try_queries(self, examine: Callable[[PromQuery, Result], Finding]) -> list[Finding]:
        """Evaluates the queries that a tool call has time for. Results may be large, so only findings are kept."""
        findings, deadline = [], time.monotonic() + TRY_SECONDS
        async with Client() as client:
            server = await Prometheus.of(self.config, self.context.vault, client)
            for number, query in enumerate(self.config.queries):
                try:
                    result = await server.instant(query.promql, time.time_ns() // 1_000_000)
                except InvalidInput as error:
                    raise InvalidInput(f"config.queries[{number}]: {error}") from None
                findings.append(examine(query, result))
                if time.monotonic() >= deadline:
                    break
        return findings

    def _warnings(self, tried: list[_SeriesCounts]) -> list[str]:
        warnings = []
        for number, (query, counts) in enumerate(zip(self.config.queries, tried, strict=False)):
            if not counts.samples:
                warnings.append(f"queries[{number}] has no series now.")
            elif query.key_label and not counts.labels[query.key_label]:
                warnings.append(f"No series of queries[{number}] has the label '{query.key_label}'.")
            if counts.samples > MANY_SERIES:
                warnings.append(
                    f"queries[{number}] gives {counts.samples:,} events at each poll. "
                    "Aggregate it, poll less often, or set a retention."
                )
        if len(tried) < len(self.config.queries):
            warnings.append(
                f"There was no time to try queries[{len(tried)}] and later ones. Check status after the first poll."
            )
        return warnings


def _starting_queries(names: list[str]) -> list[PromQuery]:
    counters = list(filter(_ERROR_COUNTER.fullmatch, names))[: MAX_PROPOSED_QUERIES - 1]
    rates = [PromQuery(promql=f"sum by (job) (rate({name}[5m]))", event_type=name[:200]) for name in counters]
    return [PromQuery(promql="up", event_type="up"), *rates]


def _count_series(_query: PromQuery, result: Result) -> _SeriesCounts:
    return _SeriesCounts(
        len(result.samples), Counter(name for sample in result.samples for name in sample.labels)
    )


def _likely_key(counts: _SeriesCounts) -> str | None:
    return next((name for name in _KEY_LABELS if counts.labels[name] * 2 > counts.samples), None)
