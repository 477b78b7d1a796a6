// A list of events, each of which opens to show its labels, its payload and what changed.

import { post } from "../api.js";
import { fill, h } from "../dom.js";
import { liveList } from "../live.js";
import { timelineLink } from "../timeline/view.js";
import { chips, json, pair, stamp } from "./blocks.js";
import { diff, differences, earlierVersion } from "./diffs.js";
import { empty, failure, notice } from "./notices.js";

const SEVERITY_TONES = { warning: "warn", error: "bad", fatal: "bad" };

export const severity = (name) => h(`span.severity.${SEVERITY_TONES[name] ?? "plain"}`, name);

/** `view` is the timeline's view that links start from. Without one the events are not stored, and have no links. */
export const eventList = (events, view) =>
  h(
    "div.events",
    events.map((event) => eventRow(event, view)),
  );

export const liveEvents = (signal, question, view, ifEmpty) =>
  liveList(
    signal,
    "events",
    (cursor) => post("query", { ...question, include_payload: true, cursor }),
    (events, page) =>
      events.length ? eventList(events, view) : (ifEmpty?.(page.note) ?? empty("No events yet")),
  );

function eventRow(event, view) {
  const body = h("div.stack");
  const summary = h(
    "summary",
    stamp(event.time),
    severity(event.severity),
    h("span.muted", event.source),
    h("span.key", event.key),
    h("span.text", event.op && h("span.chip", event.op), event.text),
  );
  const ontoggle = () => body.firstChild || fill(body, details(event, view));
  return h(
    "details.event",
    { "data-key": JSON.stringify(event), "data-settled": true, ontoggle },
    summary,
    body,
  );
}

function details(event, view) {
  const narrowed = ([name, value]) =>
    h(
      "a.chip",
      { href: timelineLink({ ...view, where: { ...view.where, [name]: value } }) },
      pair(name, value),
    );
  const everywhere = view && timelineLink({ since: view.since, until: view.until, key: event.key });
  return [
    h("p.whole-text", event.text),
    h(
      "p.row",
      h("span.chip", pair("type", event.type)),
      view ? Object.entries(event.labels).map(narrowed) : chips(event.labels),
      view && h("a", { href: everywhere }, `${event.key} in all sources`),
    ),
    view && ["upsert", "update"].includes(event.op) && rowChange(event),
    notice("info", event.cut),
    json(event.payload),
  ];
}

function rowChange(event) {
  const place = h("div", h("p.loading", "Looking for the version before…"));
  earlierVersion(event).then(
    (earlier) =>
      fill(
        place,
        earlier ? diff(differences(earlier, event.payload)) : h("p.muted", "No earlier version is known."),
      ),
    (error) => fill(place, failure(error)),
  );
  return place;
}
