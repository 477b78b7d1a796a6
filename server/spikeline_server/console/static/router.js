// Shows the page that the URL's fragment names, such as #/sources/orders or #/timeline?key=acme.

import { Disconnected, RETRY_MILLISECONDS } from "./api.js";
import { fill, h } from "./dom.js";
import { empty, failure } from "./parts/notices.js";

export const go = (href) => location.assign(href);

/**
 * Each page is a function of `{ name, query, signal, onQuery }` that gives its content. `signal` aborts when
 * the page is left. A page that gives `onQuery` a function stays in place when only the query changes.
 * In a route, `*` is a name, and `+`, which no name can be, is one that is yet to be added.
 */
export function startRouter(routes) {
  const main = document.querySelector("main");
  let shown;

  async function show() {
    const [, path, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
    const query = new URLSearchParams(search);
    if (shown?.path === path && shown.onQuery) return shown.onQuery(query);

    shown?.leaving.abort();
    const page = (shown = { path, leaving: new AbortController() });
    const [section, name, ...rest] = (path || "sources").split("/");
    const isNamed = name && name !== "+";
    const route = [section, isNamed ? "*" : name, ...rest].filter(Boolean).join("/");
    let content;
    try {
      content = await (Object.hasOwn(routes, route) ? routes[route] : missingPage)({
        name: isNamed ? decodeURIComponent(name) : undefined,
        query,
        signal: page.leaving.signal,
        onQuery: (handler) => (page.onQuery = handler),
      });
    } catch (error) {
      content = [failure(error), h("p", h("button", { onclick: show }, "Try again"))];
      if (error instanceof Disconnected) setTimeout(() => page === shown && show(), RETRY_MILLISECONDS);
    }
    if (page !== shown) return;
    fill(main, content);
    markSection(section, isNamed && name);
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  addEventListener("hashchange", show);
  show();
}

function markSection(section, name) {
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  const title = document.querySelector("nav [aria-current]")?.textContent;
  document.title = [name, title, "Spikeline"].filter(Boolean).join(" - ");
}

const missingPage = () => empty("There is no such page", "", h("a.button", { href: "#/" }, "Go to Sources"));
