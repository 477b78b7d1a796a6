// Events and errors over time, in buckets that suit a chart.

import { allPages, post } from "../api.js";
import { iso } from "../format.js";
import { boundsOf, questionOf } from "./view.js";

const MOST_BUCKETS = 180;
const DAY = 86_400;
const WIDTHS = [1, 5, 10, 60, 120, 300, 600, 1800, 3600, 10_800, 21_600, 43_200, DAY];
// The store counts its buckets from here.
const ORIGIN = Date.parse("0001-01-01T00:00:00Z");

/** Gives `{ start, width, totals, errors }`, with times in milliseconds. */
export async function countsOf(view) {
  const [since, until] = boundsOf(view);
  const least = (until - since) / 1000 / MOST_BUCKETS;
  const seconds = WIDTHS.find((each) => each >= least) ?? Math.ceil(least / DAY) * DAY;
  const width = seconds * 1000;
  const start = since - ((since - ORIGIN) % width);
  // A range that slides starts on a whole bucket, or its first bar would dwindle.
  const from = Number.isNaN(Date.parse(view.since)) ? start : since;
  const question = { ...questionOf(view), since: iso(from), bucket: `${seconds}s` };
  const { groups } = await allPages("groups", (cursor) => post("query", { ...question, cursor }));

  const totals = Array(Math.max(Math.ceil((until - start) / width), 1)).fill(0);
  const errors = [...totals];
  for (const group of groups) {
    const index = Math.round((Date.parse(group.values.bucket) - start) / width);
    if (index in totals) [totals[index], errors[index]] = [group.total ?? group.count, group.errors];
  }
  return { start, width, totals, errors };
}
