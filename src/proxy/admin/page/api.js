// Calls the admin port's API. The token lives in this tab's session storage, and goes nowhere else.

import { h, note } from "./dom.js";

const TOKEN_KEY = "tokenweir.token";
/** This is longer than the gateway works on any question. */
const TIMEOUT_MS = 90_000;

export const token = {
  read: () => sessionStorage.getItem(TOKEN_KEY),
  keep: (text) => sessionStorage.setItem(TOKEN_KEY, text),
};

/** A call that failed. Its `status` is 0 if there was no reply. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** Whether the gateway was out of reach or busy, so that the same call may succeed later. */
  get isTransient() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

/** Returns a call's JSON. With `body`, it is a POST. Paths are relative, so that the console also works behind a proxy's prefix. */
export async function callApi(path, { query, body, signal, timeoutMs = TIMEOUT_MS } = {}) {
  // A header holds bytes, and the gateway compares those of UTF-8.
  const secret = String.fromCharCode(...new TextEncoder().encode(token.read() ?? ""));
  let reply, text;
  try {
    reply = await fetch(`api/${path}${query ? `?${new URLSearchParams(query)}` : ""}`, {
      method: body ? "POST" : "GET",
      headers: secret ? { authorization: `Bearer ${secret}` } : {},
      body: body && JSON.stringify(body),
      signal: AbortSignal.any([AbortSignal.timeout(timeoutMs), signal].filter(Boolean)),
    });
    text = await reply.text();
  } catch {
    throw new ApiError(0, "the gateway does not answer; check that it runs, and any tunnel to its admin port");
  }
  const json = parse(text);
  if (reply.ok && json) return json;
  throw new ApiError(reply.status, json?.error ?? `the reply, a ${reply.status}, is not the gateway's; check any proxy before it`);
}

/** A 64-bit seed does not fit a JavaScript number, so it stays the digits that were sent. */
function parse(text) {
  const isRounded = (value, context) => /^-?\d{16,}$/.test(context?.source) && !Number.isSafeInteger(value);
  try {
    return JSON.parse(text, (_, value, context) => (isRounded(value, context) ? JSON.rawJSON(context.source) : value));
  } catch {
    return null;
  }
}

/**
 * Returns a node for the answer to a question that a refresh does not repeat.
 *
 * `show(waiting, ask)` calls `ask` with a signal, and shows the nodes that it resolves to. A new question, or leaving the
 * view, cancels the last. `retry()` asks again if the gateway was out of reach; a view calls it at each refresh.
 */
export function answerPanel(viewSignal) {
  const node = h("div.stack", { "aria-live": "polite" });
  let last, retry;
  async function show(waiting, ask) {
    last?.abort();
    last = new AbortController();
    retry = null;
    const signal = AbortSignal.any([last.signal, viewSignal]);
    node.replaceChildren(h("p.empty", waiting));
    const drawn = await ask(signal).catch((error) => {
      if (error.isTransient && !signal.aborted) retry = () => show(waiting, ask);
      return note(error.status === 404 ? "warn" : "bad", sentence(error.message));
    });
    if (!signal.aborted) node.replaceChildren(...h("div", drawn).childNodes);
  }
  return { node, show, retry: () => retry?.() };
}

export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
