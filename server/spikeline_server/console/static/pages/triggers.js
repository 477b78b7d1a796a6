// The list of triggers, and a trigger's own page.

import { get, pathOf, post } from "../api.js";
import { h } from "../dom.js";
import { moment, number } from "../format.js";
import { live, liveList } from "../live.js";
import { actionButton } from "../parts/actions.js";
import { alarming, card, figures, padded } from "../parts/blocks.js";
import { firingList } from "../parts/firings.js";
import { configCard, health, jobHeading, listPage } from "../parts/jobs.js";
import { empty, outcome, remarks } from "../parts/notices.js";

const lastFired = (trigger) => (trigger.last_fired ? moment(trigger.last_fired) : "never");

export const triggersPage = ({ signal }) =>
  listPage("trigger", signal, {
    purpose:
      "A trigger watches for a spike or a threshold, and tells a webhook or Slack, with the investigation attached.",
    columns: {
      Condition: (trigger) => h("code", trigger.condition),
      "#Firings": (trigger) => number(trigger.firings),
      "Last fired": lastFired,
      "#Undelivered": (trigger) => number(trigger.pending + trigger.failed),
    },
  });

export async function triggerPage({ name, signal }) {
  const path = pathOf("trigger", name);
  const output = outcome();
  const config = configCard((await get(path)).trigger);
  const sendTest = async () => remarks(await post("triggers/test", { name }));

  const status = live(signal, async () => {
    const { trigger } = await get(path);
    const actions = actionButton("button", "Send a test", output, sendTest);
    const counts = figures({
      Firings: number(trigger.firings),
      "Last fired": lastFired(trigger),
      "Deliveries to make": number(trigger.pending),
      "Deliveries given up": alarming(trigger.failed),
    });
    return [
      jobHeading("trigger", trigger, {
        output,
        refresh: status.refresh,
        deletion: "It stops watching.",
        actions,
      }),
      output,
      health(trigger),
      card("Watching", h("code", trigger.condition), padded(counts)),
    ];
  });
  const firings = liveList(
    signal,
    "firings",
    (cursor) => get(`${path}/firings`, cursor),
    (all) => (all.length ? firingList(all) : empty("It has not fired")),
  );
  return [status, card("Firings", "", firings), config];
}
