// Add source: pick a connector, say where it is, let discovery propose the rest, then test and save.

import { allPages, get, post } from "../api.js";
import { fill, h } from "../dom.js";
import { compact } from "../format.js";
import { declarationForm, mainOptions } from "../forms/declaring.js";
import { configForm } from "../forms/form.js";
import { actionButton, actionForm } from "../parts/actions.js";
import { card, heading, json, more, padded, trail } from "../parts/blocks.js";
import { notice, remarks } from "../parts/notices.js";

// What it takes to reach a source, besides the options that its schema requires.
const REACHING = ["credential", "bearer_token", "username", "password", "sample"];
const DEEPEST_FIELD = 4;

export async function addSourcePage({ query, onQuery }) {
  const { connectors } = await get("connectors");
  const steps = h("div.stack");
  const tiles = connectors.map(({ name, summary }) =>
    h(
      "a.tile",
      { href: `#/sources/+?connector=${name}` },
      h("strong", name),
      h("small", summary.split(/[:.] /)[0]),
    ),
  );

  function choose(asked) {
    const connector = connectors.find((each) => each.name === asked.get("connector"));
    tiles.forEach((tile, index) => (tile.ariaCurrent = connectors[index] === connector ? "true" : null));
    fill(steps, connector ? connecting(connector) : h("p.muted", "Pick what to read from."));
  }

  choose(query);
  onQuery(choose);
  return [heading(trail("sources", "Add source")), h("div.tiles", tiles), steps];
}

function connecting(connector) {
  const config = configForm(connector, {}, REACHING);
  const problem = h("div.stack");
  const found = h("div.stack");

  async function discover() {
    fill(found);
    const given = config.read();
    const reply = await discovery(connector, given);
    fill(
      found,
      reply.tables.length ? picking(connector, given, reply) : await adjusting(connector, given, reply),
    );
  }

  const skip = () => fill(found, declaring(connector, config.read(), {}));
  const buttons = h(
    "p.row",
    h("button.primary", "Discover"),
    h("button.quiet", { type: "button", onclick: skip }, "Fill it in by hand"),
  );
  const aside = connector.default_poll
    ? "Discovery only reads"
    : "Give an example body, and options are proposed from it";
  return [
    card("Connect", aside, padded(actionForm(problem, discover, config.element, problem, buttons))),
    found,
  ];
}

const discovery = (connector, config) =>
  allPages("tables", (cursor) => post("sources/discover", { connector: connector.name, config, cursor }));

function picking(connector, given, reply) {
  const next = h("div.stack");
  let picked;
  const tiles = reply.tables.map(({ name, kind, estimated_rows: rows }) => {
    const label = [h("strong", name), h("small", rows ? `${kind}, about ${compact(rows)} rows` : kind)];
    const output = h("div.stack");
    const tile = actionButton("button.tile", label, output, async () => {
      picked = tile;
      for (const each of tiles) each.ariaPressed = each === picked;
      fill(next, output);
      const config = { ...given, table: name };
      return adjusting(connector, config, await discovery(connector, config));
    });
    return tile;
  });
  const oninput = ({ target }) =>
    tiles.forEach(
      (tile) =>
        (tile.hidden = !tile.firstChild.textContent.toLowerCase().includes(target.value.toLowerCase())),
    );
  const filter = h("input", {
    type: "search",
    "aria-label": "Filter tables",
    placeholder: "Filter tables",
    oninput,
  });
  return [remarks(reply), card("Pick a table", filter, padded(h("div.tiles.many", tiles))), next];
}

async function adjusting(connector, given, reply) {
  const config = reply.proposed_config ?? given;
  const hints = {
    reasons: reply.reasons,
    fields: reply.proposed_config && (await fieldsOf(connector, config)),
  };
  return [
    reply.reply !== undefined && card("The API's reply", reply.note, padded(json(reply.reply))),
    reply.metrics &&
      more(`${reply.metrics.length} metrics to ask about`, h("pre.json", reply.metrics.join("\n"))),
    h("h2", "Check what is proposed"),
    remarks(reply),
    declaring(connector, config, hints),
    !connector.default_poll && notice("info", "Once it is saved, its page gives the URL to send to."),
  ];
}

function declaring(connector, config, hints) {
  const form = configForm(connector, config, mainOptions(connector), hints);
  const suggestedName = config.table?.replace(/[^\w.-]+/g, "-").replace(/^[_.-]+|-+$/g, "");
  return declarationForm("source", form, { connector, suggestedName });
}

/** The fields of some sample events. They are only suggestions, so a failure is left for Test to tell of. */
async function fieldsOf(connector, config) {
  const { sample } = await post("sources/test", { connector: connector.name, config }).catch(() => ({
    sample: [],
  }));
  // A table's options name whole columns.
  const depth = config.table ? 1 : DEEPEST_FIELD;
  return [...new Set(sample.flatMap((event) => dottedNames(event.payload, depth)))];
}

const dottedNames = (object, depth) =>
  Object.entries(object).flatMap(([name, value]) =>
    depth > 1 && value?.constructor === Object
      ? dottedNames(value, depth - 1).map((inner) => `${name}.${inner}`)
      : name,
  );
