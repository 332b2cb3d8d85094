// The frame: which view is open, the token, and keeping what is shown fresh.
//
// A view has a `label`, a `question`, and `open(page, {subject, leaving, refresh})`, which may return a function to
// call at each refresh with the replica's state and the window's seconds. `leaving` aborts when the view closes.

import { ask, sentence, token } from "./api.js";
import { cache } from "./cache.js";
import { badge, field, fill, form, h, note, submit } from "./dom.js";
import { experiments } from "./experiments.js";
import { explain } from "./explain.js";
import { worstTone } from "./findings.js";
import { load } from "./load.js";
import { overview } from "./overview.js";
import { parameters } from "./parameters.js";
import { request } from "./request.js";
import { clock, count, plural } from "./words.js";

const VIEWS = new Map(Object.entries({ overview, parameters, cache, load, experiments, request, explain }));
const EVERY_MS = 3000;
/** Past this, what is shown must not pass for fresh. */
const PATIENCE_MS = 8000;

const find = (selector) => document.querySelector(selector);
const [page, trouble, span, theme, pause] = ["main", "#trouble", "#window", "#theme", "#pause"].map(find);
const standing = h("span");
let open, timer, paused = false, freshAt = null, turn = 0;

function navigate() {
  const [, wanted, subject] = location.hash.match(/^#?([^/]*)\/?(.*)$/);
  const name = VIEWS.has(wanted) ? wanted : "overview";
  const view = VIEWS.get(name);
  for (const link of find("nav").children) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  find("#windowed").hidden = !view.windowed;
  const leaving = clear(view.question);
  open.label = view.label;
  open.update = view.open(page, { subject: decoded(subject), leaving, refresh });
  refresh();
}

/** Closes the open view. Returns what aborts when the next one closes. */
function clear(heading) {
  open?.leaving.abort();
  open = { leaving: new AbortController() };
  page.replaceChildren(h("h1", heading));
  return open.leaving.signal;
}

async function refresh() {
  clearTimeout(timer);
  if (!open.label) return;
  const [{ update, leaving }, own] = [open, ++turn];
  try {
    const replica = await ask("console/replica", { signal: leaving.signal, patience: PATIENCE_MS });
    if (own !== turn) return;
    describe(replica);
    await update?.(replica, span.value);
    if (own !== turn) return;
    freshAt = Date.now();
    complain(null);
  } catch (error) {
    if (own !== turn) return;
    if (error.status === 401) return askForToken();
    complain(error);
  }
  if (!paused && !document.hidden) timer = setTimeout(refresh, EVERY_MS);
}

function describe({ instance, version, config, other_replicas, findings }) {
  const others = other_replicas ? `, which hears ${plural(other_replicas, "other")}` : "";
  fill(find("#replica"), `Showing one replica only${others}: …${instance.slice(-6)} · version ${version} · configuration ${config.slice(0, 8)}`);
  find("#replica").title = `Instance ${instance}, configuration ${config}`;
  fill(standing, findings.length > 0 && badge(count(findings.length), worstTone(findings)));
  document.title = `${findings.length ? `(${findings.length}) ` : ""}${open.label} · tokenweir`;
}

function complain(error) {
  const age = freshAt ? ` What is shown is from ${clock(freshAt)}.` : "";
  document.body.classList.toggle("stale", Boolean(error));
  fill(trouble,
    error && note("bad", `${sentence(error.message)}${age}${paused ? "" : " Trying again."}`),
    !error && paused && note("info", `Paused.${age}`));
}

function askForToken() {
  const input = h("input", { type: "password", required: "", autocomplete: "off" });
  const enter = () => {
    token.keep(input.value.trim());
    navigate();
  };
  clear("This gateway needs its admin token");
  complain(null);
  page.append(h("div.card",
    token.read() !== null && note("bad", { role: "alert" }, "The gateway did not accept that token."),
    h("p", "It is the secret that admin_token names in the configuration. This tab keeps it until you close it."),
    form("row", enter, field("Admin token", input), submit("Open"))));
  input.focus();
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** Restores a choice, and keeps it from now on. */
function remember(select, apply = () => {}) {
  const key = `tokenweir.${select.id}`;
  const kept = localStorage.getItem(key);
  if ([...select.options].some((option) => option.value === kept)) select.value = kept;
  apply();
  select.onchange = () => {
    localStorage.setItem(key, select.value);
    apply();
    refresh();
  };
}

for (const [name, view] of VIEWS) find("nav").append(h("a", { href: `#${name}` }, view.label, view === overview && standing));
remember(span);
remember(theme, () => (document.documentElement.dataset.theme = theme.value));
pause.onclick = () => {
  paused = !paused;
  pause.textContent = paused ? "Resume" : "Pause";
  refresh();
};
matchMedia("(prefers-color-scheme: dark)").onchange = refresh;
document.onvisibilitychange = () => paused || refresh();
window.onhashchange = navigate;
navigate();
