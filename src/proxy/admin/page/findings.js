// Is anything not as intended?

import { badge, h, note } from "./dom.js";
import { backendName, duration, spaced } from "./format.js";

const TONES = ["bad", "warn", "info"];
/** Each finding's severity, title and fix. A fix is here only where the finding's message names none. */
const KINDS = {
  audit_failing: ["bad", "Records are being lost", "Make room on the audit folder's disk, or mend its permissions."],
  backend_down: ["bad", "A backend is down", "Read the engine's log, and start it again. It gets requests as soon as it answers."],
  backend_failing: ["bad", "A backend fails requests that others serve"],
  backend_draining: ["info", "A backend is draining"],
  backend_paused: ["info", "A backend is asleep or paused", "If that is not meant, call /wake_up or /resume on vLLM, or /continue_generation on SGLang."],
  pool_empty: ["bad", "A pool has no backend", "Its requests get 503 until its Service or name has a ready endpoint of its own."],
  pool_down: ["bad", "No backend of a pool is in service"],
  model_unserved: ["bad", "No backend serves a configured model"],
  mismatch: ["bad", "The engine ran another value than we stated"],
  sampler_differs: ["bad", "A sampler runs other values than we stated"],
  drift: ["warn", "A backend is not on its intended settings"],
  changed_at_restart: ["warn", "A backend came back with other settings"],
  differs_from_pool: ["warn", "A backend differs from the rest of its pool"],
  weights_differ: ["warn", "A backend runs other weights"],
  engine_differs: ["warn", "A backend runs another engine than declared"],
  defaults_differ: ["warn", "A backend has other defaults than declared"],
  pair_unfit: ["bad", "Prefill and decode workers do not fit together"],
  no_handover: ["warn", "A prefill worker hands nothing over"],
  bypass: ["warn", "Requests reach a backend past the gateway"],
  arms_alike: ["warn", "An experiment's arms run alike", "Make the arms force values that differ on these backends, then reload."],
  arm_harmful: ["bad", "An arm is harmful, or stopped"],
  guard_without_data: ["warn", "A guard's metric never arrives", "Give the guard the name that clients post their feedback under, then reload."],
  guard_state_failing: ["warn", "Stops are not being kept or shared", "Mend the audit folder's disk, or check that Valkey runs."],
  other_modes_profile: ["warn", "Requests run on the other mode's values"],
  reload_failed: ["warn", "The last reload failed", "Mend the file, try it with tokenweir check, then reload."],
  key_expiry: ["warn", "A key has expired, or soon will", "Move its expires, or remove the key, then reload."],
  jwks_failing: ["warn", "The identity provider's keys cannot be fetched", "Check that the provider runs, and jwks under [jwt]."],
  discovery_failing: ["warn", "Backends cannot be discovered", "Check the Service or name, its port, and the gateway's right to read it."],
  share_down: ["warn", "Replicas share no routing state", "Check that Valkey runs, and the url and password under [share]."],
  limits_unshared: ["warn", "Each replica keeps to its part of the keys' limits"],
  budget_state_failing: ["warn", "Keys' use of tokens is not being kept", "Make room on the audit folder's disk or mend its permissions, and delete a damaged file."],
  replica_differs: ["warn", "Replicas are not set alike", "Give all replicas one configuration and one audit secret."],
  settings_stale: ["warn", "A backend's settings cannot be read"],
  audit_content_failing: ["warn", "Content is not being captured", "Make room on the content folder's disk, or mend its permissions."],
  audit_export_failing: ["warn", "Records do not reach the collector", "Check that the collector runs, and its address under [audit]."],
  traces_failing: ["warn", "Spans do not reach the collector", "Check that the collector runs, and that the address is that of its HTTP port."],
  audit_stdout_failing: ["warn", "Records do not reach standard output", "Check the program that reads it. The files have the lines that it missed."],
  audit_segment_altered: ["bad", "Another program altered the open segment", "Keep logrotate and the like out of the audit folder, and use retain or max_total under [audit]."],
  audit_key_changed: ["bad", "audit.key was removed or replaced", "Keep every key that segments were written with, or set secret under [audit]."],
  audit_upkeep_failing: ["warn", "Closed segments are not compressed or deleted", "Make room on the audit folder's disk, or mend its permissions."],
  audit_rotation_failing: ["warn", "The log cannot start its next segment", "Make room on the audit folder's disk, or mend its permissions."],
  bodies_full: ["warn", "The memory for bodies has run short", "Give the largest holder a lower concurrency, or raise bodies under [limits]."],
  connections_full: ["warn", "The connections have run short", "Give the largest holder a lower concurrency, or raise connections under [limits]."],
  not_observable: ["info", "An intended setting cannot be checked"],
  sampling_overridden: ["warn", "A server's setting overrides sampling"],
  cache_shared: ["warn", "Keys share a backend's prefix cache"],
  unsalted_requests: ["warn", "Keys share a cache on a route without a salt"],
  untested_version: ["info", "An engine's version is untested"],
  dead_setting: ["info", "A server's default has no effect"],
  clamp_unchecked: ["info", "A clamp depends on an unknown default"],
  models_unreadable: ["info", "A backend does not list its models"],
  metric_gone: ["info", "A backend's metric has gone"],
  cached_tokens_unreported: ["info", "A backend does not report cached tokens"],
  prediction_off: ["info", "Cache hits are not as predicted"],
  block_too_large: ["info", "Cache blocks are larger than most prompts"],
};
const MAX_NAMED_BACKENDS = 8;

const kind = (code) => KINDS[code] ?? ["warn", spaced(code)];
const severity = (finding) => TONES.indexOf(kind(finding.code)[0]);

export const worstTone = (findings) => TONES[Math.min(...findings.map(severity))] ?? "good";

/** Lists the findings, the most severe first. Those that say the same of several backends become one. */
export function findings(replica) {
  if (!replica.findings.length) {
    return note("good", h("h2", "All is as intended"), "There is no finding. A pool's expect table holds its backends to the settings that you name.");
  }
  const sorted = replica.findings.toSorted((a, b) => severity(a) - severity(b) || a.code.localeCompare(b.code));
  return [...Map.groupBy(sorted, ({ code, message }) => `${code} ${message}`).values()].map((alike) => {
    const [{ code, message }] = alike;
    const [tone, title, fix] = kind(code);
    const place = ({ pool, backend }) => (backend ? backendName([pool, backend], replica) : pool ? `pool ${pool}` : "this gateway");
    const more = alike.length > MAX_NAMED_BACKENDS ? ` and ${alike.length - MAX_NAMED_BACKENDS} more` : "";
    const age = (Date.now() - Math.min(...alike.map(({ since }) => Date.parse(since)))) / 1000;
    const where = `${alike.slice(0, MAX_NAMED_BACKENDS).map(place).join(", ")}${more} · for ${duration(Math.max(1, Math.round(age)))}`;
    return h(`article.note.${tone}`,
      h("div.row", h("h2", title), badge(code, tone), h("span.quiet", where)),
      h("p", message),
      fix && h("p", h("strong", "Fix: "), fix));
  });
}
