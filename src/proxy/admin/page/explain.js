// What would happen to this body?

import { answerPanel, callApi } from "./api.js";
import { badge, card, facts, field, form, h, note, setOptions, submit } from "./dom.js";
import { errorAndWarnings, parameterTable, plannedFacts } from "./record.js";

export const explain = { label: "Explain", question: "What would happen to this body?", open };

/** The inputs are made once, so that what was typed survives a visit to another view. It is never stored. */
const body = h("textarea", { rows: 7, required: "", spellcheck: "false" });
const headers = h("textarea", { rows: 2, spellcheck: "false", placeholder: "x-user-id: 42" });
const path = h("select");
const key = h("select");

function open(page, { viewSignal }) {
  const answer = answerPanel(viewSignal);
  let question, config;
  const ask = () => answer.show("Planning…", async (signal) => {
    const { plans, key_note } = await callApi("console/explain", { body: question, signal });
    return [key_note && note("warn", key_note), mergeEqualPlans(plans).map(planCard)];
  });
  const send = () => {
    const lines = headers.value.split("\n").filter((line) => line.trim());
    question = { path: path.value, key: key.value || null, headers: lines, body: body.value };
    ask();
  };
  const caller = field("As key", key);
  page.append(
    form("card", send,
      h("div.row", field("Path", path), caller),
      field("Body", body),
      field("Headers, one a line", headers),
      h("div.row", submit("Explain"), h("span.quiet", "It is planned against the running backends. Nothing is sent or recorded, so the engine's own checks of the body are not made."))),
    answer.node);
  let isNew = !body.value;
  return (replica) => {
    setOptions(path, replica.paths.map((name) => [name, name]));
    setOptions(key, [...replica.keys.map((name) => [name, name]), ["", "none, or the one in the headers"]]);
    caller.hidden = !replica.keys.length;
    if (isNew) body.value ||= example(replica);
    isNew = false;
    // A plan does not outlive the configuration that it was made under.
    if (question && config !== replica.config) ask();
    else answer.retry();
    config = replica.config;
  };
}

function example({ models, backends }) {
  const model = models[0] ?? backends.flatMap((backend) => backend.models ?? [])[0] ?? "";
  return `{\n  "model": ${JSON.stringify(model)},\n  "messages": [{"role": "user", "content": "Hello"}],\n  "temperature": 0.7\n}`;
}

/** Backends that differ only in what this request does not touch are one case. */
function mergeEqualPlans(plans) {
  const alike = Map.groupBy(plans, ({ record, body: sent, caveats }) => JSON.stringify([record, sent, caveats]));
  return [...alike.values()].map((all) => ({
    ...all[0],
    chosen: all.flatMap((plan) => plan.chosen),
    passed_over: all.flatMap((plan) => plan.passed_over),
  }));
}

function planCard({ chosen, passed_over, record, body: sent, caveats }) {
  const sending = caveats.length ? ["may not run as planned", "warn"] : ["would be sent", "good"];
  const [label, tone] = record.error ? [`refused with ${record.status}`, "bad"] : chosen.length ? sending : ["passed over", "plain"];
  const params = { ...record.params };
  if (caveats.some(({ code }) => code === "near_context_end") && params.max_tokens?.effective) params.max_tokens = { ...params.max_tokens, isUpperBound: true };
  return card([record.engine ? `On ${record.engine}, in pool ${record.pool} ` : "At the gateway ", badge(label, tone)],
    caveats.map(({ message }) => note("warn", message)),
    errorAndWarnings(record),
    facts([
      [chosen.length > 1 ? "to one of, by load and cache" : "to", chosen.join(", ")],
      ["passed over: down, paused, draining, excluded or a worse fit", passed_over.join(", ")],
      ...plannedFacts({ ...record, engine: null }),
    ]),
    parameterTable({ ...record, params }, "would run with"),
    !record.error && [h("h3", "What the engine would get"), sent === null ? h("p", "The body as it is.") : h("pre", { tabindex: 0 }, sent)]);
}
