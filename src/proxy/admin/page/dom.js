// The parts that views are made of. A string only ever becomes a text node, so no name or message can be markup.

import { address } from "./address.js";
import { NONE } from "./format.js";

/** Makes an element. `spec` is a tag with classes, such as "p.quiet". A plain object among the children holds attributes. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) {
    if (child?.constructor === Object) {
      for (const [name, value] of Object.entries(child)) {
        if (name === "style") Object.assign(element.style, value);
        else if (name.startsWith("on")) element[name] = value;
        else element.setAttribute(name, value);
      }
    } else if (child || child === 0) {
      element.append(child);
    }
  }
  return element;
}

/** Sets a node's children. It changes only what differs, so that a refresh keeps the focus, the selection and how far a table is scrolled. */
export function fill(parent, ...children) {
  const fresh = [...h("div", children).childNodes];
  patch(parent, fresh);
}

function patch(parent, fresh) {
  const old = [...parent.childNodes];
  fresh.forEach((node, index) => {
    const existing = old[index];
    if (!existing) parent.append(node);
    else if (existing.isEqualNode(node)) return;
    else if (existing.cloneNode().isEqualNode(node.cloneNode())) patch(existing, [...node.childNodes]);
    else existing.replaceWith(node);
  });
  for (const node of old.slice(fresh.length)) node.remove();
}

export const card = (title, ...children) => h("section.card", h("h2", title), children);
export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const note = (tone, ...children) => h(`div.note.${tone}`, children);
export const empty = (what, advice) => h("p.empty", h("strong", what), advice);
export const field = (label, control) => h("label.field", h("span", label), control);
export const submit = (label) => h("button", { type: "submit" }, label);
export const requestLink = (id, text) => h("a", { href: address("request", id) }, text);

export function tile(label, value, detail, { tone = "", href } = {}) {
  const parts = [h("span.quiet", label), h("strong", value), h("small", detail)];
  return href ? h(`a.card.tile.${tone}`, { href }, parts) : h(`div.card.tile.${tone}`, parts);
}

/** Makes a table. A row whose first cell is empty continues the one above. */
export function table(label, columns, rows) {
  // On a narrow screen, each cell says its own column, and those that say nothing go.
  const cell = (content, index) => h(content === NONE ? "td.none" : "td", { "data-column": columns[index] }, content);
  const row = (cells) => h(cells[0] === "" ? "tr.continued" : "tr", cells.map(cell));
  const head = h("tr", columns.map((column) => h("th", { scope: "col" }, column)));
  return h("div.scroll", h("table", { "aria-label": label }, h("thead", head), h("tbody", rows.map(row))));
}

/** Makes a list from pairs of a name and a value. Those without a value are left out. */
export function facts(pairs) {
  return h("dl.facts", pairs.map(([name, value]) => value ? h("div", h("dt", name), h("dd", value)) : null));
}

/** Makes a bar for `share`, with a mark at `mark`. */
export function meter(share, text, mark = null) {
  const cssPercent = (part) => `${(100 * part).toFixed(1)}%`;
  const marked = mark === null ? null : h("b", { style: { left: cssPercent(mark) } });
  return h("span.meter", h("span", h("i", { style: { width: cssPercent(share ?? 0) } }), marked), text);
}

/** Sets a select's options, which are pairs of a value and its label. It selects `chosen`, or else the first. */
export function setOptions(select, options, chosen = select.selectedOptions[0]?.value) {
  fill(select, options.map(([value, label]) => h("option", { value }, label)));
  select.value = options.some(([value]) => value === chosen) ? chosen : options[0]?.[0];
}

export function form(spec, action, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    action();
  };
  return h(`form.${spec}`, { onsubmit }, children);
}
