"""The OTLP connector: one event for each log record, span and data point."""

from collections.abc import Iterator
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import msgspec

from spikeline.errors import TooLarge, Unsupported
from spikeline.labels import Label
from spikeline.sources.connector import Checked, Delivery, Discovery, Push, PushConnector
from spikeline.sources.items import MAX_BODY_BYTES, Shaper
from spikeline.sources.items.samples import SampleOptions
from spikeline.sources.items.splitting import MAX_ITEMS, REPLACEMENT, repaired
from spikeline.sources.otlp import metrics, records
from spikeline.sources.otlp.encoding import JSON, PROTOBUF, SIGNALS, Encoding, media_type
from spikeline.store.log import NewEvent
from spikeline.times import now

# Each event has its own copy of its resource, so a request can grow many times over.
MAX_STORED_BYTES = 4 * MAX_BODY_BYTES

_ENCODINGS = {
    PROTOBUF: "spikeline.sources.otlp.from_protobuf:ENCODING",
    JSON: "spikeline.sources.otlp.from_json:ENCODING",
}
_READERS = {
    "logs": ("log", records.logs),
    "spans": ("span", records.spans),
    "metrics": ("metric", metrics.points),
}
_RESOURCE = "resourceAttributes"
_USEFUL_ATTRIBUTES = {
    "version": f"{_RESOURCE}.service.version",
    "environment": f"{_RESOURCE}.deployment.environment.name",
    "region": f"{_RESOURCE}.cloud.region",
    "host": f"{_RESOURCE}.host.name",
    "route": "attributes.http.route",
    "tenant_id": "attributes.tenant_id",
}

_encode = msgspec.json.Encoder().encode


class OtlpOptions(SampleOptions):
    def implied_labels(self) -> list[Label]:
        return [Label(name="service", field=f"{_RESOURCE}.service.name", primary=True)]


class OtlpConnector(PushConnector[OtlpOptions]):
    summary = (
        "OpenTelemetry logs, spans and metrics. Labels reach resourceAttributes.NAME and attributes.NAME"
    )
    config_model = OtlpOptions

    def push_path(self) -> str:
        return "/v1/logs"

    def takes(self, path: str) -> bool:
        return path in SIGNALS

    async def discover(self, cursor: str | None) -> Discovery:
        payloads = [msgspec.json.decode(event.payload) for event in await self.sample(500)]
        labels = [
            {"name": name, "field": field}
            for name, field in _USEFUL_ATTRIBUTES.items()
            for holder, _, attribute in [field.partition(".")]
            if any(attribute in payload[holder] for payload in payloads)
        ]
        if self.config.labels or not labels:
            return Discovery(proposed_config=self.config.proposed({}))
        reasons = {"labels": "The sample has these attributes, which often tell where errors come from."}
        return Discovery(proposed_config=self.config.proposed({"labels": labels}), reasons=reasons)

    async def check(self) -> Checked[OtlpOptions]:
        return Checked(self.config)

    async def sample(self, limit: int) -> list[NewEvent]:
        if (body := self.config.sample_body()) is None:
            return []
        paths = (path for path, signal in SIGNALS.items() if f'"resource{signal.title()}"'.encode() in body)
        return self.read(Push(body, {"content-type": JSON}, next(paths, self.push_path()), now())).events[
            :limit
        ]

    def read(self, push: Push) -> Delivery:
        if (name := _ENCODINGS.get(media_type(push.headers))) is None:
            raise Unsupported(f"Send OTLP with the Content-Type {PROTOBUF} or {JSON}.")
        encoding: Encoding = resolve_name(name)
        reading = records.Reading(encoding, push.arrival, self.config.severity_map)
        events, size = [], 0
        for event in self._events(push, reading):
            events.append(event)
            size += len(event.payload)
            if size > MAX_STORED_BYTES or len(events) > MAX_ITEMS:
                raise TooLarge(
                    f"The request makes more than {MAX_ITEMS:,} events or {MAX_STORED_BYTES >> 20} MiB of them. "
                    "Send smaller batches."
                )
        return Delivery(events, reading.rejected)

    def _events(self, push: Push, reading: records.Reading) -> Iterator[NewEvent]:
        signal = SIGNALS[push.path]
        type, read_records = _READERS[signal]
        attributes_of, shape, arrival = reading.encoding.attributes, self._shaper.event, reading.arrival
        # JSON is repaired before it is decoded, and only the spelling in REPLACEMENT has an event marked.
        is_repaired = media_type(push.headers) == JSON and repaired(push.body) != push.body
        is_plain = self._is_plain and not is_repaired
        for resource in getattr(reading.encoding.decode(signal, push.body), f"resource_{signal}"):
            resource_attributes = attributes_of(resource.resource.attributes)
            for group in getattr(resource, f"scope_{signal}"):
                scope: dict[str, Any] = {"name": group.scope.name, "version": group.scope.version}
                if group.scope.attributes:
                    scope["attributes"] = attributes_of(group.scope.attributes)
                shared = repaired(_encode({_RESOURCE: resource_attributes, "scope": scope})).decode()
                key, ending = shape(shared, arrival).key, f",{shared[1:]}"
                for time, severity, text, fields in read_records(group, reading):
                    payload = _encode(fields).decode()[:-1] + ending
                    if "\\u" in payload:
                        payload, text = repaired(payload.encode()).decode(), text.replace("\0", "\ufffd")
                    elif is_plain:
                        yield NewEvent(time, severity, key, type, text, payload)
                        continue
                    if is_repaired:
                        payload = payload.replace("\ufffd", REPLACEMENT)
                    yield shape(payload, arrival, time=time, severity=severity, type=type, text=text)

    @cached_property
    def _shaper(self) -> Shaper:
        return Shaper(self.config, self.context.name)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether no option reads a record's own fields, so that its payload need not be decoded again."""
        config, key = self.config, self.config.key_label()
        key_field = key.read_field if key else None
        named = (config.text_template, config.severity_field, config.count_field, config.error_count_field)
        return not any(named) and (key_field is None or key_field.startswith(f"{_RESOURCE}."))
