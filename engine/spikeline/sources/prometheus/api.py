"""Prometheus's HTTP API, as Thanos, Mimir and VictoriaMetrics also serve it."""

from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode

import msgspec

from spikeline.core.errors import InvalidInput
from spikeline.outbound.client import Client, Request, basic_authorization
from spikeline.outbound.response import Rejected
from spikeline.secrets import Scope, Vault
from spikeline.sources.api_keys import ECHO_WARNING, address_of, collector, revealer, swap_in_json
from spikeline.sources.decode.json_items import storable
from spikeline.sources.prometheus.config import PrometheusConfig

ResultType = Literal["vector", "matrix", "scalar", "string"]
Value = str | dict[str, Any]
"""A number as the server wrote it, or a native histogram."""


# A reply holds tens of thousands of these structs, which the garbage collector would scan again and again.
class Sample(msgspec.Struct, gc=False):
    labels: dict[str, str]
    milliseconds: int
    value: Value


class Result(NamedTuple):
    type: ResultType
    samples: list[Sample]
    warnings: list[str]


class _Reply(msgspec.Struct):
    status: str
    data: msgspec.Raw = msgspec.Raw(b"null")
    error: str = ""
    warnings: list[str] | None = None


class _Data(msgspec.Struct, rename="camel"):
    result_type: ResultType
    result: msgspec.Raw


class _Point(msgspec.Struct, array_like=True, gc=False):
    seconds: float
    value: Value


class _Series(msgspec.Struct, gc=False):
    metric: dict[str, str] = {}
    value: _Point | None = None
    histogram: _Point | None = None
    values: tuple[_Point, ...] = ()
    histograms: tuple[_Point, ...] = ()


class Prometheus:
    def __init__(self, client: Client, url: str, headers: dict[str, str], shown: str) -> None:
        self._client = client
        self._url = url
        self._headers = headers
        self._shown = shown

    @classmethod
    async def of(cls, config: PrometheusConfig, vault: Vault, client: Client) -> "Prometheus":
        url = await address_of(config.url, vault)
        headers = await swap_in_json("", config.headers, revealer(vault, url))
        if config.bearer_token:
            token = await vault.reveal_for(config.bearer_token, url)
            headers["Authorization"] = f"Bearer {token.removeprefix('Bearer ')}"
        elif config.username:
            password = await vault.reveal_for(config.password, url) if config.password else ""
            headers["Authorization"] = basic_authorization(config.username, password)
        shown: list[str] = []
        await swap_in_json("", config.headers, collector(shown, config.not_secret))
        return cls(client, url, headers, "\n".join(shown))

    async def instant(self, promql: str, milliseconds: int) -> Result:
        return await self._evaluate("query", query=promql, time=_seconds(milliseconds))

    async def over(self, promql: str, steps: range) -> Result:
        """Evaluates at each of these times, in milliseconds."""
        start, end, step = map(_seconds, (steps[0], steps[-1], steps.step))
        return await self._evaluate("query_range", query=promql, start=start, end=end, step=step)

    async def metric_names(self) -> list[str]:
        reply = await self._call("label/__name__/values", None)
        return self._decoded(reply.data, list[str] | None) or []

    async def _evaluate(self, path: str, **form: str) -> Result:
        reply = await self._call(path, urlencode(form).encode())
        data: _Data = self._decoded(reply.data, _Data)
        if data.result_type in ("scalar", "string"):
            found = [_Series(value=self._decoded(data.result, _Point))]
        else:
            found = self._decoded(data.result, list[_Series] | None) or []
        samples = [
            Sample(series.metric, round(point.seconds * 1000), point.value)
            for series in found
            for point in (series.value, series.histogram, *series.values, *series.histograms)
            if point
        ]
        return Result(data.result_type, samples, reply.warnings or [])

    async def _call(self, path: str, form: bytes | None) -> _Reply:
        base, mark, query = self._url.partition("?")
        base = base.rstrip("/").removesuffix("/api/v1/query").removesuffix("/api/v1")
        request = Request(f"{base}/api/v1/{path}{mark}{query}", headers=self._headers, shown=self._shown)
        if form:
            # A long expression would not fit in a URL.
            headers = self._headers | {"Content-Type": "application/x-www-form-urlencoded"}
            request = Request(request.url, "POST", headers, form, self._shown)
        response = await self._client.send(request)
        if response.status not in (400, 422) or b'"errorType"' not in response.body:
            response.require_success()
        reply: _Reply = self._decoded(storable(response.body), _Reply)
        if reply.status != "success":
            raise InvalidInput(f"Prometheus refused the query: {reply.error[:500]}.")
        if response.body != response.unmasked_body:
            reply.warnings = [*(reply.warnings or ()), ECHO_WARNING]
        return reply

    def _decoded(self, document: bytes | msgspec.Raw, shape: Any) -> Any:
        try:
            return msgspec.json.decode(document, type=shape)
        except msgspec.DecodeError:
            raise Rejected(
                f"{Scope.of(self._url)} does not answer as Prometheus does. Give the server's base URL."
            ) from None


def _seconds(milliseconds: int) -> str:
    return f"{milliseconds // 1000}.{milliseconds % 1000:03d}"
