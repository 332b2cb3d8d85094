// The frame: which view is open, the token, and the periodic refresh.
//
// A view has a `label`, a `question`, and `open(page, {subject, query, viewSignal, refresh})`, which may return a function
// to call at each refresh with the replica's state and the window's seconds. `viewSignal` aborts when the view closes.

import { readAddress } from "./address.js";
import { callApi, sentence, token } from "./api.js";
import { cache } from "./cache.js";
import { badge, field, fill, form, h, note, submit } from "./dom.js";
import { experiments } from "./experiments.js";
import { explain } from "./explain.js";
import { worstTone } from "./findings.js";
import { keys } from "./keys.js";
import { load } from "./load.js";
import { measurements } from "./measurements.js";
import { overview } from "./overview.js";
import { parameters } from "./parameters.js";
import { request } from "./request.js";
import { clock, count, duration, plural } from "./format.js";

const VIEWS = new Map(Object.entries({ overview, parameters, measurements, cache, load, keys, experiments, request, explain }));
const REFRESH_INTERVAL_MS = 3000;
/** After this long without a reply, what is shown is marked as stale. */
const REFRESH_TIMEOUT_MS = 8000;

const find = (selector) => document.querySelector(selector);
const [page, statusArea, windowSelect, theme, pause] = ["main", "#trouble", "#window", "#theme", "#pause"].map(find);
const findingCount = h("span");
const coverage = h("p.quiet.coverage");
let open;
let timer;
let paused = false;
let refreshedAt = null;
/** Counts refreshes, so that one which a later one has overtaken changes nothing. */
let latestRefresh = 0;

function navigate() {
  const { view: wanted, subject, query } = readAddress();
  const name = VIEWS.has(wanted) ? wanted : "overview";
  const view = VIEWS.get(name);
  for (const link of find("nav").children) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  find("#windowed").hidden = !view.windowed;
  const viewSignal = closeView(view.question);
  open.label = view.label;
  if (view.windowed) page.firstChild.append(coverage);
  open.update = view.open(page, { subject, query, viewSignal, refresh });
  refresh();
}

/** Closes the open view. Returns a signal that aborts when the next one closes. */
function closeView(heading) {
  open?.controller.abort();
  open = { controller: new AbortController() };
  refreshedAt = null;
  page.replaceChildren(h("div.heading", h("h1", heading)));
  return open.controller.signal;
}

async function refresh() {
  clearTimeout(timer);
  if (!open.label) return;
  const { update, controller } = open;
  const thisRefresh = ++latestRefresh;
  try {
    const replica = await callApi("console/replica", { signal: controller.signal, timeoutMs: REFRESH_TIMEOUT_MS });
    if (thisRefresh !== latestRefresh) return;
    showReplica(replica);
    await update?.(replica, windowSelect.value);
    if (thisRefresh !== latestRefresh) return;
    refreshedAt = Date.now();
    showStatus(null);
  } catch (error) {
    if (thisRefresh !== latestRefresh) return;
    if (error.status === 401) return askForToken();
    showStatus(error);
  }
  if (!paused && !document.hidden) timer = setTimeout(refresh, REFRESH_INTERVAL_MS);
}

function showReplica({ instance, version, config, started, uptime, other_replicas, findings }) {
  const others = other_replicas ? ` (it shares state with ${plural(other_replicas, "other")})` : "";
  fill(find("#replica"), `Showing one replica only${others}: …${instance.slice(-6)} · version ${version} · configuration ${config.slice(0, 8)}`);
  find("#replica").title = `Instance ${instance}, configuration ${config}`;
  fill(coverage, uptime < windowSelect.value && `Only the ${duration(uptime)} since this replica started at ${clock(1000 * started)} are counted.`);
  fill(findingCount, findings.length > 0 && badge(count(findings.length), worstTone(findings)));
  document.title = `${findings.length ? `(${findings.length}) ` : ""}${open.label} · tokenweir`;
}

function showStatus(error) {
  const age = refreshedAt ? ` What is shown is from ${clock(refreshedAt)}.` : "";
  document.body.classList.toggle("stale", Boolean(error));
  fill(statusArea,
    error && note("bad", `${sentence(error.message)}${age}${paused ? "" : " Trying again."}`),
    !error && paused && note("info", `Paused.${age}`));
}

function askForToken() {
  const input = h("input", { type: "password", required: "", autocomplete: "off" });
  const enter = () => {
    token.keep(input.value.trim());
    navigate();
  };
  closeView("This gateway needs its admin token");
  showStatus(null);
  page.append(h("div.card",
    token.read() !== null && note("bad", { role: "alert" }, "The gateway did not accept that token."),
    h("p", "It is the secret that admin_token names in the configuration. This tab keeps it until you close it."),
    form("row", enter, field("Admin token", input), submit("Open"))));
  input.focus();
}

/** Restores a choice, and keeps it from now on. */
function persistChoice(select, apply = () => {}) {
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

for (const [name, view] of VIEWS) find("nav").append(h("a", { href: `#${name}` }, view.label, view === overview && findingCount));
persistChoice(windowSelect);
persistChoice(theme, () => (document.documentElement.dataset.theme = theme.value));
pause.onclick = () => {
  paused = !paused;
  pause.textContent = paused ? "Resume" : "Pause";
  refresh();
};
matchMedia("(prefers-color-scheme: dark)").onchange = refresh;
document.onvisibilitychange = () => paused || refresh();
window.onhashchange = navigate;
navigate();
