"""Works out what ran from an engine's own log, without the gateway's tables, and judges a record by it."""

import math
import re
from dataclasses import dataclass
from typing import Any

import pytest

from differential_rules import CORE_VALUES, FORBIDDABLE, RULES_WORD, SHORT, Rules
from gateway import Json
from sampled import Entry

# The sampler has the parameter, and something else changes what it does.
ALTERED = "altered"
# The engines' own names, where they differ from the record's.
NAMES = {
    "max_tokens": ["max_new_tokens"],
    "min_tokens": ["min_new_tokens"],
    "seed": ["sampling_seed"],
    "repetition_penalty": ["repeat_penalty"],
    "stop": ["stop_strs"],
    "extra_args": ["custom_params"],
}
FILTERS = {"top_p": 1, "top_k": 0, "min_p": 0}
PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
NEUTRAL = {"temperature": 1} | FILTERS | PENALTIES
LOGPROBS_IN_REPLY = re.compile(r'"(logprob|token_logprobs|output_token_logprobs)": ?(-|\[+(-|null|\d))')


@dataclass(frozen=True)
class Ran:
    # In the record's one form. A parameter that the log does not show is absent.
    params: Json
    greedy: bool
    # Differs between prompts of different lengths, at least.
    prompt: int | str


def what_ran(engine: str, entries: list[Entry], record: Json, reply: str) -> Ran:
    entry = entries[-1 if engine == "sglang" else 0]
    if engine == "vllm":
        # The front end splits n into children, whose seeds count up from the request's.
        entry = min(entries, key=lambda entry: entry["request_id"])
    raw = entry["params"]
    ran = {
        name: next((raw[n] for n in [name, *NAMES.get(name, [])] if raw.get(n) is not None), None)
        for name in [*CORE_VALUES, *FORBIDDABLE]
    }
    ran["top_k"] = ran["top_k"] if 0 < ran["top_k"] < 2**30 else 0
    ran["n"] = len(entries)
    if engine == "vllm":
        read_vllm(ran, entry)
    elif engine == "sglang":
        read_sglang(ran, entry, entries, reply)
    else:
        read_llamacpp(ran, entry)
    greedy = ran["temperature"] == 0
    if engine == "sglang":
        # It holds greedy as temperature 1 with top_k 1.
        held = (ran["temperature"], ran["top_k"]) == (1, 1)
        greedy = held and float(record["params"]["temperature"].get("sent", 1)) < 1e-6
    if greedy:
        ran |= FILTERS | {"temperature": 0}
    return Ran(ran, greedy, entries[0]["prompt" if engine == "llamacpp" else "prompt_tokens"])


def read_vllm(ran: Json, entry: Entry) -> None:
    if ran["logprob_token_ids"]:
        ran["logprobs"] = len(ran["logprob_token_ids"])
    ran["use_beam_search"] = "beam" in entry["request_id"]
    if ran["use_beam_search"]:
        # The front end runs the search, as one request for each beam and token.
        for name in ("n", "max_tokens", "ignore_eos", "allowed_token_ids", "logprobs"):
            del ran[name]
    if entry["params"].get("prompt_logprob_token_ids"):
        ran["prompt_logprobs"] = ALTERED


def read_sglang(ran: Json, entry: Entry, entries: list[Entry], reply: str) -> None:
    raw = entry["params"]
    # n above 1 runs a hidden prefill first, and gives later samples seeds of their own.
    runs = [entry["params"] for entry in entries if entry["params"]["max_new_tokens"] != 0] or [raw]
    ran["seed"], ran["n"] = runs[0]["sampling_seed"], len(runs)
    ran["structured_outputs"] = raw["json_schema"] or raw["regex"] or raw["ebnf"] or raw["structural_tag"]
    # The front end keeps notes of its own there.
    ran["extra_args"] = {
        k: v for k, v in (raw["custom_params"] or {}).items() if not k.startswith("__sglang")
    }
    ran["thinking_token_budget"] = ran["extra_args"].get("thinking_budget")
    # It asks for logprobs outside these parameters.
    ran["logprobs"] = "some" if LOGPROBS_IN_REPLY.search(reply) else None
    ran["use_beam_search"] = '"beam_results"' in reply
    if ran["use_beam_search"]:
        # The log shows a stand-in with tokens to spare. The search itself applies the limit and the stops.
        ran |= dict.fromkeys(NEUTRAL, ALTERED)
        for name in ("max_tokens", "ignore_eos", "stop", "stop_token_ids"):
            del ran[name]


def read_llamacpp(ran: Json, entry: Entry) -> None:
    """A slot shows every value that was parsed. This follows common/sampling.cpp to those that act."""
    raw = entry["params"]
    ran["seed"] = None if ran["seed"] == 2**32 - 1 else ran["seed"]
    ran["max_tokens"] = None if ran["max_tokens"] < 0 else ran["max_tokens"]
    ran["logprobs"] = raw["n_probs"] or None
    ran["logit_bias"] = {str(b["token"]): b["bias"] for b in raw["logit_bias"] if b["bias"] is not None}
    ran["structured_outputs"] = raw["grammar"]
    is_chat = entry["prompt"].startswith("<|im_start|>")
    if raw["grammar"] and (raw["grammar_lazy"] or (raw["generation_prompt"] and not is_chat)):
        ran["structured_outputs"] = ALTERED

    chain = ["temperature"] if raw["mirostat"] else raw["samplers"]
    for name, neutral in NEUTRAL.items():
        times = chain.count("penalties" if name in PENALTIES else name)
        if times == 0 or (name in PENALTIES and raw["repeat_last_n"] == 0):
            ran[name] = neutral
        elif ran[name] != neutral and (
            times > 1 or (name in ("top_p", "min_p") and raw["min_keep"] not in (0, 1))
        ):
            ran[name] = ALTERED
    if raw["dynatemp_range"] > 0 and not raw["mirostat"] and "temperature" in chain:
        ran["temperature"] = ALTERED
    if (
        ran["temperature"] == 0
        and "xtc" in chain
        and raw["xtc_probability"] > 0
        and raw["xtc_threshold"] <= 0.5
    ):
        ran["temperature"] = ALTERED


def false_statements(record: Json, ran: Ran) -> list[str]:
    """The effective values in the record that did not run."""
    return [
        f"the record has {name} {param}, and {ran.params[name]!r} ran"
        for name, param in record["params"].items()
        if "effective" in param
        and name in ran.params
        and not agrees(name, param["effective"], ran.params[name])
    ]


def agrees(name: str, stated: Any, ran: Any) -> bool:
    if ran == ALTERED:
        return False
    if isinstance(stated, dict) and "digest" in stated:
        return bool(ran) and (name not in ("stop", "bad_words", "logit_bias") or stated["count"] == len(ran))
    if name in ("stop_token_ids", "repetition_detection"):
        return set(stated or ()) <= set(ran or ())
    if name == "logprobs" and ran == "some":
        return stated is not None
    if name not in CORE_VALUES and not stated and not ran:
        return True
    return stated == (ran if ran is None or isinstance(ran, dict | list) else pytest.approx(ran, rel=1e-6))


def broken_rules(rules: Rules, record: Json, ran: Ran, plain: Ran) -> list[str]:
    """The rules that did not hold at the sampler. `plain` is what runs when nobody sets anything."""
    unchecked = {w["field"] for w in record.get("warnings", []) if w["code"] == "clamp_unchecked"}
    return [
        f"the rule for {name} is {verb} {argument}, and {ran.params[name]!r} ran"
        for name, (verb, argument) in [*rules.items(), ("max_tokens", SHORT)]
        if name in ran.params and name not in unchecked and not (ran.greedy and name in FILTERS)
        if not holds(name, verb, argument, ran.params[name], plain.params[name])
    ]


def holds(name: str, verb: str, argument: Any, ran: Any, plain: Any) -> bool:
    is_untouched = ran == plain or (name not in CORE_VALUES and not ran and ran != 0 and not plain)
    if verb == "default" or (verb in ("forbid", "allow") and is_untouched):
        return True
    if verb == "forbid" or ran == ALTERED:
        return False
    if verb == "force":
        return is_forced_value(name, argument, ran)
    size = math.inf if ran is None or (name == "top_k" and ran == 0) else ran
    return bool(argument.get("min", -math.inf) - 1e-6 <= size <= argument.get("max", math.inf) + 1e-6)


def is_forced_value(name: str, forced: Any, ran: Any) -> bool:
    match name:
        case "temperature":
            # vLLM raises the lowest temperatures to 0.01, and SGLang takes them as 0.
            return bool(abs(forced - ran) <= (0.01 if forced < 0.01 else 1e-6))
        case "top_k":
            return bool(ran == max(forced, 0))
        case "seed":
            return ran == forced or (forced == -1 and ran is None)
        case "structured_outputs":
            return RULES_WORD in str(ran)
        case "logit_bias":
            # vLLM limits the size of a bias.
            return set(forced) == set(ran or ())
        case _:
            return agrees(name, forced, ran)
