"""The webhook connector."""

from collections.abc import Mapping
from functools import cached_property

from spikeline.core.errors import MissingSecret, Unavailable
from spikeline.sources.chunk_shaping import ChunkShaper, propose_for
from spikeline.sources.connector import Checked, DecodedPush, Discovery, Push, PushConnector
from spikeline.sources.decode import decode
from spikeline.sources.decode.bodies import decode_body
from spikeline.sources.decode.chunk import Chunk
from spikeline.sources.decode.text import OTLP_REQUEST
from spikeline.sources.items import Proposal, Shaper, propose, split_items
from spikeline.sources.items.options import MAX_TYPE_CHARACTERS
from spikeline.sources.webhook import changes, github, signatures, vector
from spikeline.sources.webhook.options import WebhookOptions
from spikeline.timeline.profile import Kind


class WebhookConnector(PushConnector[WebhookOptions]):
    summary = (
        "JSON, logs or CSV posted to a URL: sample (an example body), payload_key, id_field, event_time_field, "
        "event_type, key_field, signature_scheme, signing_secret, format"
    )
    config_model = WebhookOptions

    @property
    def kind(self) -> Kind:
        return "table" if self.config.format == "changes" else "log"

    @property
    def mixes_in_metrics(self) -> bool:
        return self.config.format == "vector"

    @property
    def takes_text(self) -> bool:
        """The default format, `json`, also takes log lines and CSV. The others take only their own JSON."""
        return self.config.format == "json"

    async def discover(self, cursor: str | None) -> Discovery:
        body = self.config.sample_body()
        advice = "Give an example of the body as `sample` in config, and options will be proposed from it."
        proposal = Proposal(warnings=[advice]) if body is None else self._propose(body)
        return Discovery(
            proposed_config=self.config.proposed(proposal.options),
            reasons=proposal.reasons,
            roles=proposal.roles or None,
            warnings=proposal.warnings,
        )

    async def check(self) -> Checked[WebhookOptions]:
        return Checked(self.config, self.config.shape())

    def push_of(self, sample: bytes) -> Push:
        push = super().push_of(sample)
        is_json = sample.lstrip().startswith((b"{", b"[{", b"[]")) or not isinstance(self.config.sample, str)
        return push if is_json else push._replace(headers={"content-type": "text/plain"})

    def signature_header(self, headers: Mapping[str, str]) -> str | None:
        return next(filter(headers.get, self._signature_headers), None)

    async def has_signed(self, body: bytes, header: str, headers: Mapping[str, str]) -> bool:
        assert self.config.signing_secret
        try:
            key = await self.context.vault.reveal_local(self.config.signing_secret)
        except MissingSecret:
            # Another worker may have the secret. The sender is not yet verified, so the error does not name it.
            raise Unavailable(
                "This process lacks the source's signing secret. Send the push again."
            ) from None
        return signatures.is_valid(header, headers, body, key)

    def read(self, push: Push) -> DecodedPush:
        items = self._decode(push)
        if isinstance(items, Chunk):
            return DecodedPush(self._chunk_shaper.events(items, push.arrival))
        shaper, arrival = self._shaper, push.arrival
        if self.config.format == "changes":
            return DecodedPush(changes.events_of(items, shaper, arrival))
        if self.config.format == "vector":
            return DecodedPush(vector.events_of(items, shaper, arrival))
        if kind := push.headers.get(github.EVENT_HEADER, "")[:MAX_TYPE_CHARACTERS]:
            return DecodedPush(github.event_of(kind, item, shaper, arrival) for item in items)
        return DecodedPush(shaper.events(items, arrival))

    def _decode(self, push: Push) -> list[str] | Chunk:
        body = github.json_of(push.body, push.headers)
        if not self.takes_text:
            return decode(body, self.config.payload_key)
        items = decode_body(body, push.headers.get("content-type", ""), self.config, self.config.payload_key)
        # As one event, an export request would hide every error in it. Metric points would count as log lines.
        if isinstance(items, list) and items and all(map(_is_otlp_logs_or_spans, items)):
            return Chunk(items, is_otlp=True)
        return items

    @cached_property
    def _chunk_shaper(self) -> ChunkShaper:
        return ChunkShaper(self.config, self.context, self.zone_finder)

    @cached_property
    def _signature_headers(self) -> list[str]:
        return self.config.signature_headers()

    @cached_property
    def _shaper(self) -> Shaper:
        if self.config.format == "changes":
            # A row can return to an earlier state, so a change is a duplicate only if it equals the row's last.
            return Shaper(self.config, self.context.name, stores_reverts=True, default_type="row")
        return Shaper(self.config, self.context.name, zone_finder=self.zone_finder)

    def _propose(self, body: bytes) -> Proposal:
        if isinstance(chunk := self._decode(self.push_of(body)), Chunk):
            return propose_for(chunk, self.config)
        items = split_items(body, self.config.payload_key)
        if items and github.looks_like(items[0]):
            return self._propose_for_github()
        format = self.config.format if "format" in self.config.model_fields_set else _format_of(items)
        if format == "changes":
            rows = [row for op, row in changes.rows_of(items) if op != "delete"]
        elif format == "vector":
            rows = [vector.unwrapped(item)[1] for item in items]
        else:
            return propose(body, self.config, unbatches=True)
        for_rows = self.config.model_copy(update={"payload_key": None})
        proposal = propose(f"[{','.join(rows)}]".encode(), for_rows)
        if format == "vector":
            # The format itself says where these are, and for each type of event it is another field.
            for option in ("event_type_field", "event_time_field"):
                proposal.options.pop(option, None)
                proposal.reasons.pop(option, None)
        if format != self.config.format:
            proposal.add("format", format, "The sample's items have the shape of this format.")
        return proposal

    def _propose_for_github(self) -> Proposal:
        proposal = Proposal()
        if self.config.signature_scheme != "github":
            proposal.warnings.append(
                "This is a GitHub delivery. Set signature_scheme to github, and signing_secret to the hook's secret."
            )
            if not (self.config.labels or self.config.key_field):
                labels = [label.model_dump(exclude_defaults=True) for label in github.LABELS]
                proposal.add("labels", labels, "GitHub's deliveries have these. The repository is the key.")
        return proposal


def _format_of(items: list[str]) -> str:
    if items and all(map(changes.looks_like, items)):
        return "changes"
    return "vector" if any(map(vector.looks_like, items)) else "json"


def _is_otlp_logs_or_spans(item: str) -> bool:
    return bool((request := OTLP_REQUEST.match(item)) and "Metrics" not in request[0])
