// What the timeline shows, as it is kept in the URL and as the API is asked for it.

import { iso } from "../format.js";

const TEXTS = ["since", "until", "key", "severity", "contains", "spike"];
const SECONDS = { s: 1, m: 60, h: 3600, d: 86_400, w: 604_800, y: 31_557_600 };

/** `spike` is "auto", or a window as `start..end`. */
export function viewOf(query) {
  const texts = Object.fromEntries(
    TEXTS.filter((name) => query.get(name)).map((name) => [name, query.get(name)]),
  );
  const filters = [...new Set(query.keys())].filter((name) => name.startsWith("where."));
  const where = Object.fromEntries(filters.map((name) => [name.slice("where.".length), query.getAll(name)]));
  return { since: "1h", ...texts, sources: query.getAll("source"), where };
}

export function timelineLink({ sources = [], where = {}, ...view }) {
  const query = new URLSearchParams([
    ...TEXTS.filter((name) => view[name]).map((name) => [name, view[name]]),
    ...sources.map((source) => ["source", source]),
    ...Object.entries(where).flatMap(([name, values]) =>
      [values].flat().map((value) => [`where.${name}`, value]),
    ),
  ]);
  return `#/timeline?${query.toString().replaceAll("%3A", ":")}`;
}

export const questionOf = ({ since, until, sources, where, key, severity, contains }) => ({
  since,
  until,
  sources,
  where,
  key,
  contains,
  min_severity: severity,
});

/** An investigation needs the healthy events too, so the filters on severity and text stay out of it. */
export function investigationOf({ since, until, sources, where, key, spike }) {
  const [start, end] = spike === "auto" ? [] : spike.split("..");
  return {
    since,
    until,
    sources,
    where: key ? { ...where, key } : where,
    spike_start: start,
    spike_end: end,
  };
}

/** The range's two ends, in milliseconds. */
export function boundsOf({ since, until }) {
  const now = Date.now();
  return [instant(since, now), until ? instant(until, now) : now];
}

function instant(text, now) {
  const [, amount, unit] = text.match(/^(\d+(?:\.\d+)?) ?([smhdwy])$/) ?? [];
  const hasNoZone = /\d:\d\d(\.\d+)?$/.test(text) && !/[+-]\d\d:\d\d$/.test(text);
  const time = unit ? now - amount * SECONDS[unit] * 1000 : Date.parse(hasNoZone ? `${text}Z` : text);
  if (Number.isNaN(time))
    throw new Error("Give a time such as 2027-01-31T09:00:00Z, or an age such as 15m or 7d.");
  return time;
}

export const windowText = (start, end) => `${iso(start)}..${iso(end)}`;
