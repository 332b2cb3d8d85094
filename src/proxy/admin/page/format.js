// Formats numbers, times and the record's vocabulary for people to read.

export const NONE = "–";

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const compactNumber = (number) =>
  number === null ? NONE : number.toLocaleString("en", { maximumSignificantDigits: 3, notation: "compact" });

const DAY = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium" });
const TIME_OF_DAY = new Intl.DateTimeFormat("en-GB", { timeStyle: "long" });

/** Formats a time in the browser's zone, which it names. The day is shown unless it is today. */
export function clock(time) {
  const date = new Date(time);
  const day = DAY.format(date);
  return `${day === DAY.format(Date.now()) ? "" : `${day}, `}${TIME_OF_DAY.format(date)}`;
}

/** Our ids are ULIDs, which begin with the time of arrival. */
export const arrivalTime = (id) => [...id.slice(0, 10)].reduce((time, digit) => 32 * time + "0123456789ABCDEFGHJKMNPQRSTVWXYZ".indexOf(digit), 0);

/** Divides two sums, never two ratios. It is null where nothing was counted, which is not 0%. */
export const ratio = (part, whole) => (whole > 0 ? Math.min(part / whole, 1) : null);

/** Formats a share, and never rounds it to 0% or 100%. */
export function percent(share) {
  if (share === null) return NONE;
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${Number((100 * share).toFixed(1))}%`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Number((1000 * seconds).toPrecision(3))} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return `${Number((seconds / 3600).toFixed(1))} h`;
}

/** Formats a pair of a pool and a backend's name. The pool is shown only where there are several. */
export function backendName([pool, name], replica) {
  const pools = new Set(replica.backends.map((backend) => backend.pool));
  return `${pools.size > 1 ? `${pool} / ` : ""}${bareUrl(name)}`;
}

export const bareUrl = (url) => url.replace(/^http:\/\//, "");

export const spaced = (word) => word.replaceAll("_", " ");
export const mode = (name) => name.replace("_", "-");

/** The log keeps a value that may hold users' text, such as `stop`, as the number of its items and a digest. */
export const isWithheld = (given) => typeof given?.count === "number" && Object.keys(given).every((key) => ["count", "digest"].includes(key));

export function value(param, given) {
  if (isWithheld(given)) return `${plural(given.count, "item")}${given.digest ? `, digest ${given.digest.slice(0, 8)}` : ""}`;
  if (given === null) return { seed: "unseeded", max_tokens: "no limit" }[param] ?? "off";
  if (param === "top_k" && given === 0) return "0 (off)";
  return typeof given === "object" ? JSON.stringify(given) : String(given);
}

const SOURCES = {
  arm: "the experiment's arm",
  key: "the key's rule",
  mode: "the mode's rule",
  model: "the model's rule",
  preset: "the preset",
};

export function describeSource({ source, action, rewrite }) {
  const rewritten = rewrite ? `; rewritten by the engine (${spaced(rewrite)})` : "";
  if (action === "refused") return "refused";
  if (action === "ignored") return "the engine's default; it ignores the value given";
  if (source === "engine") return `the engine's default${rewritten}`;
  if (source === "client") return `the client${action ? `, ${action}` : ""}${rewritten}`;
  return `${action ?? "forced"} by ${SOURCES[source] ?? source}${rewritten}`;
}

export const EVIDENCE = {
  confirmed: ["good", "the engine reported it for this request"],
  sent: ["info", "written in the request, on a route known to honour it"],
  probed: ["plain", "a default read from the backend"],
  declared: ["plain", "from the pool's generation_config"],
  builtin: ["plain", "fixed in the engine's source"],
  unknown: ["warn", "never guessed; give the pool its generation_config, or set a default"],
};
