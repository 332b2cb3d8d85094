"""Random rules for the differential tests."""

import json
import random
from collections.abc import Collection
from typing import Any

# For each parameter, its verb and that verb's argument.
Rules = dict[str, tuple[str, Any]]

# Only a rule's constraints hold this word, so it shows whose constraint ran.
RULES_WORD = "weir"
RULES_SCHEMA = {"type": "object", "properties": {RULES_WORD: {"type": "integer"}}}
CORE_VALUES = {
    "temperature": [0, 1e-7, 0.005, 0.3, 1, 1.7],
    "top_p": [0.3, 0.8, 1],
    "top_k": [-1, 0, 1, 7, 50],
    "min_p": [0, 0.1, 0.3],
    "presence_penalty": [-0.5, 0, 1.5],
    "frequency_penalty": [0, 0.25],
    "repetition_penalty": [0.9, 1, 1.3],
    "seed": [-1, 0, 42],
    "n": [1, 2],
    "max_tokens": [1, 2, 3],
}
OTHER_VALUES = {
    "min_tokens": [0, 1],
    "ignore_eos": [True, False],
    "stop": [["zz"], ["zz", "qq"]],
    "stop_token_ids": [[100]],
    "logit_bias": [{"100": 5}, {"100": -500}],
    "bad_words": [["foo"]],
    "allowed_token_ids": [[100, 101]],
    "logprobs": [1],
    "prompt_logprobs": [1],
    "repetition_detection": [{"max_pattern_size": 2, "min_count": 3}],
    "structured_outputs": [{"json": RULES_SCHEMA}, {"regex": f"{RULES_WORD}[ab]{{9}}"}],
}
FORBIDDABLE = [*OTHER_VALUES, "logprob_token_ids", "thinking_token_budget", "use_beam_search", "extra_args"]
# Replies stay short under every set of rules.
SHORT = ("clamp", {"max": 3})


def loose_rules(rng: random.Random) -> Rules:
    """Rules of every kind for a few parameters, whether or not a route can deliver them."""
    rules: Rules = {}
    for name, values in (CORE_VALUES | OTHER_VALUES).items():
        draw = rng.random() * (1 if name in CORE_VALUES else 3)
        if draw < 0.08:
            rules[name] = ("force", rng.choice(values))
        elif draw < 0.3:
            rules[name] = ("default", rng.choice(values))
        elif draw < 0.44 and name in CORE_VALUES and name not in ("seed", "max_tokens"):
            rules[name] = ("clamp" if draw < 0.4 else "allow", random_bound(rng, name))
        elif 0.44 <= draw < 0.46 and name != "max_tokens":
            rules[name] = ("forbid", None)
    return rules


def tight_rules(rng: random.Random, deliverable: Collection[str]) -> Rules:
    """A rule for nearly every parameter, such that a plain request can still run."""
    rules: Rules = {name: ("forbid", None) for name in FORBIDDABLE if rng.random() < 0.9}
    if "structured_outputs" in deliverable and rng.random() < 0.7:
        rules["structured_outputs"] = ("force", {"json": RULES_SCHEMA})
    for name in [name for name in CORE_VALUES if name != "max_tokens"]:
        verb = rng.choice(
            ["force", "force", "clamp", "allow", "forbid"] if name in deliverable else ["forbid"]
        )
        if verb == "forbid" or name in ("seed", "n"):
            rules[name] = ("force", 1) if verb == "force" else ("forbid", None)
        elif verb == "force":
            # Greedy sampling would make the rules for the filters idle.
            rules[name] = (verb, rng.choice([value for value in CORE_VALUES[name] if value > 0.01]))
        else:
            rules[name] = (verb, random_bound(rng, name))
    return rules


def random_bound(rng: random.Random, name: str) -> dict[str, float]:
    return {rng.choice(["min", "max"]): rng.choice([value for value in CORE_VALUES[name] if value > 0.1])}


def model_table(name: str, rules: Rules | None) -> str:
    """The configuration of a model with these rules. `None` is a model on which nothing is enforced."""
    tables: dict[str, Any] = {"default": {}, "force": {}, "clamp": {}, "allow": {}}
    if rules is None:
        tables["default"]["max_tokens"] = 2
    else:
        tables["clamp"]["max_tokens"] = SHORT[1]
    for param, (verb, argument) in (rules or {}).items():
        if verb == "forbid":
            tables.setdefault(verb, []).append(param)
        else:
            tables[verb][param] = argument
    lines = [f"{verb} = {toml(table)}\n" for verb, table in tables.items()]
    return f"\n[models.{name}]\nserved_as = 'smollm2'\n{''.join(lines)}"


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {toml(item)}' for key, item in value.items()) + "}"
    return json.dumps(value)
