// Builds and updates elements. Strings only ever become text nodes, so no data is read as markup.

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "ontoggle"];

/** `h("a.button", { href }, "Open")`. The attributes may be left out, and so may a child that is null or false. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  // Attributes are told from children by their place and shape, so pass ingested objects through `asText`.
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(rest));
  return element;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));
}

/** Replaces what an element holds. */
export function fill(parent, ...children) {
  parent.replaceChildren(...nodes(children));
}

/**
 * Like `fill`, but changes only what differs, so focus, scroll and selected text stay.
 * Children are matched by `data-key`, else in order. One with `data-settled` is kept as it is.
 */
export function patch(parent, ...children) {
  const unused = Map.groupBy(parent.childNodes, identity);
  const wanted = nodes(children).map((fresh) => {
    const old = unused.get(identity(fresh))?.shift();
    if (old) update(old, fresh);
    return old ?? fresh;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  wanted.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old === fresh || old.hasAttribute("data-settled")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // These two are the user's doing, and not the data's.
    if (name === "open" || name === "aria-busy" || value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = value;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  patch(old, [...fresh.childNodes]);
}

let lastId = 0;
export const newId = () => `id-${++lastId}`;
