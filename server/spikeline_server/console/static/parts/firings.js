// A trigger's firings, each of which opens to show its investigation and its deliveries.

import { h } from "../dom.js";
import { counted, iso } from "../format.js";
import { timelineLink } from "../timeline/view.js";
import { badge, chips, stamp } from "./blocks.js";
import { notice } from "./notices.js";

const HOUR = 3_600_000;

export const firingList = (firings) => h("div.firings", firings.map(firingRow));

function firingRow(firing) {
  const at = Date.parse(firing.time);
  const around = { since: iso(at - HOUR), until: iso(at + HOUR / 6), key: firing.key, spike: "auto" };
  const delivery = (each) =>
    h(
      "p.row",
      badge(each.state),
      `${each.receiver}, ${counted(each.attempts, "attempt")}`,
      h("span.muted", each.last_error),
    );
  return h(
    "details.event",
    { "data-key": firing.id },
    h(
      "summary",
      stamp(firing.time),
      h("span.strong", firing.trigger),
      h("span.text", firing.text),
      h(
        "span.row",
        firing.deliveries.map((each) => badge(each.state)),
      ),
    ),
    h(
      "div.stack",
      h("p.whole-text", firing.text),
      firing.description && h("p", firing.description),
      h("p.row", chips(firing.group), h("a", { href: timelineLink(around) }, "Investigate on the timeline")),
      firing.investigation?.summary && h("pre", firing.investigation.summary),
      notice("warn", firing.investigation?.error),
      firing.deliveries.map(delivery),
    ),
  );
}
