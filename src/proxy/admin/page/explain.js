// What would happen to this body?

import { answerPanel } from "./api.js";
import { badge, card, facts, field, form, h, setOptions, submit } from "./dom.js";
import { errorAndWarnings, parameterTable, plannedFacts } from "./record.js";

export const explain = { label: "Explain", question: "What would happen to this body?", open };

/** The inputs are made once, so that what was typed survives a visit to another view. It is never stored. */
const body = h("textarea", { rows: 7, required: "", spellcheck: "false" });
const headers = h("textarea", { rows: 2, spellcheck: "false", placeholder: "x-user-id: 42" });
const path = h("select");
const key = h("select");

function open(page, { viewSignal }) {
  const answer = answerPanel(viewSignal);
  const send = () => {
    const lines = headers.value.split("\n").filter((line) => line.trim());
    const question = { path: path.value, key: key.value || null, headers: lines, body: body.value };
    answer.show("Planning…", "console/explain", { body: question }, (plans) => mergeEqualPlans(plans).map(planCard));
  };
  const caller = field("As key", key);
  page.append(
    form("card", send,
      h("div.row", field("Path", path), caller),
      field("Body", body),
      field("Headers, one a line", headers),
      h("div.row", submit("Explain"), h("span.quiet", "It is planned against the running backends. Nothing is sent or recorded."))),
    answer.node);
  let isNew = !body.value;
  return (replica) => {
    setOptions(path, replica.paths.map((name) => [name, name]));
    setOptions(key, [...replica.keys.map((name) => [name, name]), ["", "none, or the one in the headers"]]);
    caller.hidden = !replica.keys.length;
    if (isNew) body.value ||= example(replica);
    isNew = false;
  };
}

function example({ models, backends }) {
  const model = models[0] ?? backends.flatMap((backend) => backend.models ?? [])[0] ?? "";
  return `{\n  "model": ${JSON.stringify(model)},\n  "messages": [{"role": "user", "content": "Hello"}],\n  "temperature": 0.7\n}`;
}

/** Backends that differ only in what this request does not touch are one case. */
function mergeEqualPlans(plans) {
  const alike = Map.groupBy(plans, ({ record, body: sent }) => JSON.stringify([record, sent]));
  return [...alike.values()].map((all) => ({
    ...all[0],
    chosen: all.flatMap((plan) => plan.chosen),
    passed_over: all.flatMap((plan) => plan.passed_over),
  }));
}

function planCard({ chosen, passed_over, record, body: sent }) {
  const [label, tone] = record.error ? [`refused with ${record.status}`, "bad"] : chosen.length ? ["would be sent", "good"] : ["passed over", "plain"];
  return card([record.engine ? `On ${record.engine}, in pool ${record.pool} ` : "At the gateway ", badge(label, tone)],
    errorAndWarnings(record),
    facts([
      [chosen.length > 1 ? "to one of, by load and cache" : "to", chosen.join(", ")],
      ["passed over: down, paused, draining, excluded or a worse fit", passed_over.join(", ")],
      ...plannedFacts({ ...record, engine: null }),
    ]),
    parameterTable(record, "would run with"),
    !record.error && [h("h3", "What the engine would get"), sent === null ? h("p", "The body as it is.") : h("pre", { tabindex: 0 }, sent)]);
}
