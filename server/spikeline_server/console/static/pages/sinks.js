// The list of sinks, and a sink's own page.

import { get, pathOf, post } from "../api.js";
import { h } from "../dom.js";
import { counted, number } from "../format.js";
import { live, liveList } from "../live.js";
import { actionButton, confirmed } from "../parts/actions.js";
import { alarming, badge, card, facts, figures, json, padded, stamp, table } from "../parts/blocks.js";
import { configCard, health, jobHeading, listPage, pageOf } from "../parts/jobs.js";
import { empty, notice, outcome, prose, remarks } from "../parts/notices.js";

const RATE_MILLISECONDS = 15_000;

/** Gives each sink's recent rate, from the counts that it has been shown. */
function rateMeter() {
  const seen = new Map();
  return ({ name, sent }) => {
    const now = performance.now();
    const counts = seen.get(name) ?? [];
    seen.set(name, counts);
    while (counts.length > 1 && now - counts[0].at > RATE_MILLISECONDS) counts.shift();
    const [first] = counts;
    counts.push({ at: now, sent });
    return first ? `${number((Math.max(sent - first.sent, 0) * 1000) / (now - first.at))}/s` : "…";
  };
}

export const sinksPage = ({ signal }) =>
  listPage("sink", signal, {
    purpose: "A sink delivers the events of some sources to a Postgres or TimescaleDB table of yours.",
    columns: {
      Table: (sink) => h("code", sink.table),
      "#Rate": rateMeter(),
      "#Sent": (sink) => number(sink.sent),
      "#Backlog": (sink) => number(sink.backlog),
      "#Errors": (sink) => number(sink.metrics.component_errors_total),
      "#Dead letters": (sink) => alarming(sink.dead_letters),
    },
  });

export async function sinkPage({ name, signal }) {
  const path = pathOf("sink", name);
  const output = outcome();
  const config = configCard((await get(path)).sink);
  const rateOf = rateMeter();

  const repair = (verb, consequence) =>
    actionButton("button", verb, output, async () => {
      if (!(await confirmed(verb, name, h("p", consequence)))) return;
      const reply = await post(`${path}/${verb.toLowerCase()}`);
      await status.refresh();
      return remarks(reply);
    });
  const repairs = (sink) => [
    repair("Resync", "Its table is filled again from its sources."),
    /\baccept action\b/.test(sink.last_error) &&
      repair("Accept", "Its table is taken as it is, with any rows that it lacks."),
  ];

  const status = live(signal, async () => {
    const { sink } = await get(path);
    const deletion = "Its table stays. Its dead letters are erased, and its backlog is not delivered.";
    return [
      jobHeading("sink", sink, { output, refresh: status.refresh, deletion, actions: repairs(sink) }),
      output,
      health(sink),
      notice("warn", sink.warning),
      notice("warn", sink.upkeep_error),
      deliveryCard(sink, rateOf(sink)),
      sink.not_ok?.length > 0 && card("Tables that need attention", "", memberTable(sink.not_ok)),
    ];
  });
  const letters = liveList(
    signal,
    "dead_letters",
    (cursor) => get(`${path}/dead_letters`, cursor),
    letterList,
  );

  async function replay() {
    const reply = await post(`${path}/replay`);
    await Promise.all([status.refresh(), letters.restart()]);
    const left = reply.sink.dead_letters;
    return [notice(left ? "warn" : "good", `${counted(left, "dead letter")} left.`), remarks(reply)];
  }

  return [status, card("Dead letters", actionButton("button", "Replay", output, replay), letters), config];
}

const deliveryCard = (sink, rate) =>
  card(
    "Delivery",
    "",
    padded(
      figures({
        Rate: rate,
        Sent: number(sink.sent),
        Backlog: number(sink.backlog),
        Errors: number(sink.metrics.component_errors_total),
        "Dead letters": alarming(sink.dead_letters),
        Discarded: alarming(sink.discarded),
      }),
      facts({
        Table: h("code", sink.table),
        Inputs: h(
          "span.row",
          sink.inputs.map((input) => h("a", { href: pageOf("source", input) }, input)),
        ),
        Tables: sink.tables,
        Guarantee: sink.guarantee,
        "Last refill": sink.last_refill,
        "Fields with no column": unmapped(sink) || null,
      }),
    ),
  );

const memberTable = (members) =>
  table(members, {
    Name: ({ name }) => h("a.strong", { href: pageOf("sink", name) }, name),
    State: (member) => badge(member.state),
    "#Dead letters": (member) => alarming(member.dead_letters ?? 0),
    "Last error": (member) => h("span.clamped", prose(member.last_error ?? "")),
  });

const unmapped = (sink) =>
  Object.entries(sink.unmapped_fields ?? {})
    .map(([field, count]) => `${field} (${counted(count, "event")})`)
    .join(", ");

function letterList(letters) {
  if (!letters.length)
    return empty("No dead letters", "A row that the table refuses waits here, with the reason.");
  return h("div.letters", letters.map(letterRow));
}

const letterRow = (letter) =>
  h(
    "details.event",
    { "data-key": JSON.stringify(letter) },
    h(
      "summary",
      stamp(letter.failed_at),
      h("span.muted", letter.source),
      h("span.text", letter.reason),
      h("span", letter.superseded && h("span.chip", "superseded")),
    ),
    h(
      "div.stack",
      h("p.whole-text", letter.reason),
      letter.superseded &&
        notice("info", "A later change to its key has been delivered, so a replay drops it."),
      notice("info", letter.cut),
      json(letter.payload),
    ),
  );
