// Asks the admin port. The token lives in this tab's session storage, and goes nowhere else.

import { h, note } from "./dom.js";

const TOKEN = "tokenweir.token";
/** Longer than the gateway works on any question. */
const PATIENCE_MS = 90_000;

export const token = {
  read: () => sessionStorage.getItem(TOKEN),
  keep: (text) => sessionStorage.setItem(TOKEN, text),
};

/** Its `status` is 0 if there was no reply. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** With `body`, a POST. Paths are relative, so that the console also works behind a proxy's prefix. */
export async function ask(path, { query, body, signal, patience = PATIENCE_MS } = {}) {
  // A header holds bytes, and the gateway compares those of UTF-8.
  const secret = String.fromCharCode(...new TextEncoder().encode(token.read() ?? ""));
  let reply, text;
  try {
    reply = await fetch(`api/${path}${query ? `?${new URLSearchParams(query)}` : ""}`, {
      method: body ? "POST" : "GET",
      headers: secret ? { authorization: `Bearer ${secret}` } : {},
      body: body && JSON.stringify(body),
      signal: AbortSignal.any([AbortSignal.timeout(patience), signal].filter(Boolean)),
    });
    text = await reply.text();
  } catch {
    throw new Refusal(0, "the gateway does not answer; check that it runs, and any tunnel to its admin port");
  }
  const said = parse(text);
  if (reply.ok && said) return said;
  throw new Refusal(reply.status, said?.error ?? `the reply, a ${reply.status}, is not the gateway's; check any proxy before it`);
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

/** Where the answer to a person's question goes. A new question, or leaving the view, cancels the last. */
export function answers(leaving) {
  const node = h("div.stack", { "aria-live": "polite" });
  let last;
  async function show(waiting, path, options, draw) {
    last?.abort();
    last = new AbortController();
    const signal = AbortSignal.any([last.signal, leaving]);
    node.replaceChildren(h("p.empty", waiting));
    const drawn = await ask(path, { ...options, signal })
      .then(draw)
      .catch((error) => note(error.status === 404 ? "warn" : "bad", sentence(error.message)));
    if (!signal.aborted) node.replaceChildren(...h("div", drawn).childNodes);
  }
  return { node, show };
}

export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
