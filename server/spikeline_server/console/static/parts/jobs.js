// What the pages of sources, sinks and triggers share.

import { call, get, getAll, pathOf, post } from "../api.js";
import { h } from "../dom.js";
import { duration, title } from "../format.js";
import { live } from "../live.js";
import { go } from "../router.js";
import { actionButton, confirmed } from "./actions.js";
import { badge, card, heading, json, padded, table, toneOf, trail } from "./blocks.js";
import { carry, empty, notice, outcome, prose, remarks } from "./notices.js";

const STATE_MEANINGS = {
  stopped: "No server is running it. Start one with `spikeline serve --http`.",
  blocked: "It is held back until a sink has room in its buffer.",
};

export const pageOf = (kind, name) => `#/${pathOf(kind, name)}`;

export const jobLinks = (jobs) =>
  h(
    "span.row",
    jobs.map(({ kind, name }) => h("a", { href: pageOf(kind, name) }, `${kind} ${name}`)),
  );

/** Names the jobs that a deletion stops. */
export const dependents = (jobs) =>
  jobs.length
    ? h("div.notice.warn", "These depend on it:", jobLinks(jobs))
    : h("p.muted", "Nothing depends on it.");

/** The page that lists a kind. `purpose` is for when there are none, and `columns` are as `table` takes them. */
export function listPage(kind, signal, { purpose, columns }) {
  const add = (label) => h("a.button.primary", { href: `#/${kind}s/+` }, label);
  const list = live(signal, async () => {
    const jobs = await getAll(`${kind}s`);
    if (!jobs.length) return h("div.card", empty(`No ${kind}s yet`, purpose, add(`Add the first ${kind}`)));
    const all = {
      Name: (job) => h("a.strong", { href: pageOf(kind, job.name) }, job.name),
      State: (job) => badge(job.state),
      ...columns,
      "Last error": (job) => h("span.clamped", { title: job.last_error }, prose(summary(job))),
    };
    return h("div.card", table(jobs, all));
  });
  return [heading(title(`${kind}s`), add(`Add ${kind}`)), outcome(), list];
}

const summary = (job) => trouble(job) || job.warning || "";

function trouble(job) {
  const wait = job.retry_in_seconds != null && `Next try in ${duration(job.retry_in_seconds)}.`;
  return [job.last_error, wait].filter(Boolean).join(" ");
}

/** Why a job is not well, if it is not. */
export const health = (job) =>
  notice(toneOf(job.state) === "bad" ? "bad" : "warn", trouble(job) || STATE_MEANINGS[job.state]);

/** The top of a job's page: its name and state, and the buttons that edit, pause and delete it. */
export function jobHeading(kind, job, { output, refresh, deletion, actions }) {
  const path = pathOf(kind, job.name);
  const isPaused = job.state === "paused";

  async function toggle() {
    const reply = await post(`${path}/${isPaused ? "resume" : "pause"}`);
    await refresh();
    return remarks(reply);
  }

  async function remove() {
    const purge = h("input", { type: "checkbox" });
    const choice =
      kind === "source" && h("label.row", purge, "Also erase its events, and what sinks have not delivered");
    const usage =
      kind === "source" && (await get("usage/sources")).sources.find(({ name }) => name === job.name);
    if (!(await confirmed("Delete", job.name, h("p", deletion), usage && dependents(usage.used_by), choice)))
      return;
    carry(await call("DELETE", purge.checked ? `${path}?purge=true` : path));
    go(`#/${kind}s`);
  }

  return heading(
    [trail(`${kind}s`, job.name), badge(job.state)],
    actions,
    h("a.button", { href: `#/${path}/edit` }, "Edit"),
    actionButton("button", isPaused ? "Resume" : "Pause", output, toggle),
    actionButton("button.danger", "Delete", output, remove),
  );
}

export const configCard = (job) =>
  card("Config", "Secrets show only as references", padded(json(job.config)));
