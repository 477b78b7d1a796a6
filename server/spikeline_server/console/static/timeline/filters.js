// The timeline's filters. They only change the URL, and the page follows that.

import { fill, h } from "../dom.js";
import { labelled } from "../forms/form.js";
import { pair } from "../parts/blocks.js";
import { go } from "../router.js";
import { timelineLink } from "./view.js";

const RANGES = ["15m", "1h", "6h", "24h", "7d", "30d"];
const SEVERITIES = ["", "info", "warning", "error", "fatal"];

export function timelineFilters(sourceNames) {
  let view;
  const text = (placeholder) => h("input", { placeholder, spellcheck: "false" });
  const texts = {
    since: text("1h"),
    until: text("now"),
    key: text("A tenant, a host…"),
    contains: text("Any text"),
    severity: h(
      "select",
      { onchange: apply },
      SEVERITIES.map((value) => h("option", { value }, value ? `${value} and up` : "any")),
    ),
  };
  const source = h("select", { onchange: apply });
  const where = text("region=eu");
  const ranges = h("div.segments", { role: "group", "aria-label": "Range" });
  const active = h("div.row");

  function apply(event) {
    event.preventDefault();
    const [, name, value] = where.value.match(/^\s*([^=]+?)\s*=\s*(.*?)\s*$/) ?? [];
    where.setCustomValidity(where.value.trim() && !name ? "Write it as label=value." : "");
    if (!where.reportValidity()) return;
    const typed = Object.fromEntries(
      Object.entries(texts).map(([each, input]) => [each, input.value.trim()]),
    );
    const added = name
      ? { [name]: [...(Object.hasOwn(view.where, name) ? view.where[name] : []), value] }
      : {};
    go(
      timelineLink({
        ...typed,
        sources: source.value.split(",").filter(Boolean),
        where: { ...view.where, ...added },
      }),
    );
  }
  where.oninput = () => where.setCustomValidity("");

  function removable(name, values) {
    const rest = Object.fromEntries(Object.entries(view.where).filter(([each]) => each !== name));
    const href = timelineLink({ ...view, where: rest, spike: undefined });
    return h(
      "a.chip.removable",
      { href, "aria-label": `Remove the filter on ${name}` },
      pair(name, values.join(" or ")),
    );
  }

  function show(shown) {
    view = shown;
    for (const [name, input] of Object.entries(texts)) input.value = view[name] ?? "";
    where.value = "";
    const choices = new Set(["", ...sourceNames, view.sources.join()]);
    fill(
      source,
      [...choices].map((value) => h("option", { value }, value || "all")),
    );
    source.value = view.sources.join();

    const range = (since) => {
      const href = timelineLink({ ...view, since, until: undefined, spike: undefined });
      return h("a", { href, "aria-current": view.since === since && !view.until && "true" }, since);
    };
    const isFiltered =
      view.key || view.contains || view.severity || view.sources.length || Object.keys(view.where).length;
    fill(ranges, RANGES.map(range));
    fill(
      active,
      Object.entries(view.where).map(([name, values]) => removable(name, values)),
      Boolean(isFiltered) &&
        h("a", { href: timelineLink({ since: view.since, until: view.until }) }, "Clear filters"),
    );
  }

  const { since, until, key, severity, contains } = texts;
  const inputs = {
    From: since,
    Until: until,
    Source: source,
    Key: key,
    Severity: severity,
    Where: where,
    Contains: contains,
  };
  const fields = Object.entries(inputs).map(([label, input]) => labelled(label, { input }));
  const form = h(
    "form.filters",
    { role: "search", onsubmit: apply, autocomplete: "off" },
    fields,
    h("button", "Apply"),
  );
  return { element: h("div.stack.tight", form, active), ranges, show };
}
