// The list of sources, and a source's own page.

import { get, getAll, pathOf } from "../api.js";
import { h } from "../dom.js";
import { bytes, duration, moment, number, percent } from "../format.js";
import { live } from "../live.js";
import { copyable } from "../parts/actions.js";
import { card, facts, figures, meter, padded, table } from "../parts/blocks.js";
import { liveEvents } from "../parts/events.js";
import { configCard, health, jobHeading, listPage } from "../parts/jobs.js";
import { empty, notice, outcome } from "../parts/notices.js";
import { timelineLink } from "../timeline/view.js";

const RECENT_EVENTS = 12;
const EVER = "999y";

export const sourcesPage = ({ signal }) =>
  listPage("source", signal, {
    purpose: "A source puts a Postgres table, an API, a webhook or telemetry on the timeline.",
    columns: {
      Connector: (source) => source.connector,
      Reads: (source) => (source.poll ? `every ${source.poll}` : "pushes"),
      "#Events": (source) => number(source.events),
      "#Lag": (source) => source.poll && duration(source.lag_seconds),
    },
  });

export async function sourcePage({ name, signal }) {
  const path = pathOf("source", name);
  const output = outcome();
  const config = configCard((await get(path)).source);

  const status = live(signal, async () => {
    const { source } = await get(path);
    const actions = h("a.button", { href: timelineLink({ sources: [name] }) }, "Timeline");
    const deletion = "It stops reading. Its events stay on the timeline, unless you erase them.";
    return [
      jobHeading("source", source, { output, refresh: status.refresh, deletion, actions }),
      output,
      health(source),
      notice("warn", source.warning),
      healthCard(source),
      source.ingest_url && sendingCard(source),
    ];
  });
  const events = liveEvents(
    signal,
    { sources: [name], since: EVER, limit: RECENT_EVENTS },
    { sources: [name] },
  );
  const fields = live(signal, async () => fieldTable(await getAll("fields", `${path}/fields`)));
  return [status, card("Recent events", "", events), card("Fields", "In the newest events", fields), config];
}

function healthCard(source) {
  const { progress, last_refusal: refusal } = source;
  return card(
    "Health",
    source.connector,
    padded(
      figures({
        Events: number(source.events),
        Lag: source.poll && duration(source.lag_seconds),
        "Polls every": source.poll,
        "WAL held": source.retained_wal_bytes != null && bytes(source.retained_wal_bytes),
        "WAL until the slot is lost":
          source.wal_bytes_until_lost != null && bytes(source.wal_bytes_until_lost),
        "Next try in": source.retry_in_seconds != null && duration(source.retry_in_seconds),
        "Refused pushes": source.ingest_url && number(source.refused_pushes ?? 0),
      }),
      facts({
        Backfill: progress && backfill(progress),
        Guarantee: source.guarantee,
        "Replication slot": source.slot && h("code", source.slot),
        Gap: source.gap,
        "Last refusal": refusal && `${moment(refusal.time)}: ${refusal.error}`,
      }),
    ),
  );
}

const backfill = ({ rows, estimated_rows: estimate }) =>
  estimate
    ? h("span.row", meter(rows / estimate, "Backfill"), `${number(rows)} of about ${number(estimate)} rows`)
    : `${number(rows)} rows so far`;

const sendingCard = (source) =>
  card(
    "Send events to it",
    "With the token as Authorization: Bearer",
    padded(facts({ URL: copyable(source.ingest_url), "To see the token": copyable(source.token_command) })),
  );

function fieldTable(fields) {
  if (!fields.length) return empty("No fields yet", "They show once the source has events.");
  return table(fields, {
    Field: (field) => h("code", field.name),
    Label: (field) => field.label && h("span.chip", field.label),
    Type: (field) => field.type,
    Coverage: (field) => h("span.row.unbroken", meter(field.coverage, "Coverage"), percent(field.coverage)),
    "#Distinct": (field) => number(field.distinct),
    Examples: (field) => h("span.clamped.muted", field.examples.join(", ")),
  });
}
