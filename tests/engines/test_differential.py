"""Random requests under random rules: the record must say what reached the sampler.

DIFFERENTIAL_SEED and DIFFERENTIAL_REQUESTS (for each route) make other and longer runs.
"""

import json
import os
import random
from collections import Counter

import pytest

from conftest import TUNED
from engine import running
from gateway import eventually, gateway
from test_probe import CORE

SEED = int(os.environ.get("DIFFERENTIAL_SEED", "1"))
REQUESTS = int(os.environ.get("DIFFERENTIAL_REQUESTS", "30"))
MODELS = 12
ASK = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
# Each route's prompt, and its name for the output limit.
ROUTES = {
    "/v1/chat/completions": ({"messages": ASK}, "max_tokens"),
    "/v1/completions": ({"prompt": "Once upon"}, "max_tokens"),
    "/v1/responses": ({"input": "Hi"}, "max_output_tokens"),
    "/v1/messages": ({"messages": ASK}, "max_tokens"),
    "/inference/v1/generate": ({"token_ids": [100, 101]}, "max_tokens"),
    "/generate": ({"text": "Once upon"}, "max_new_tokens"),
    "/completion": ({"prompt": "Once upon"}, "n_predict"),
}
NATIVE = {"vllm": "/inference/v1/generate", "sglang": "/generate", "llamacpp": "/completion"}
VALUES = {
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
RARE = {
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
    "structured_outputs": [{"json": SCHEMA}, {"regex": "[ab]{9}"}],
}
STRAY = {
    "repeat_penalty": [1.2],
    "max_completion_tokens": [2],
    "n_predict": [2],
    "sampling_seed": [5],
    "topP": [0.1],
    "extra_body": [{"top_k": 3}],
}
# The engines' own names, where they differ from the record's.
NAMES = {
    "max_tokens": ["max_new_tokens"],
    "min_tokens": ["min_new_tokens"],
    "seed": ["sampling_seed"],
    "repetition_penalty": ["repeat_penalty"],
    "stop": ["stop_strs"],
}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {toml(item)}' for key, item in value.items()) + "}"
    return json.dumps(value)


def random_rules(rng):
    rules = {"default": {}, "force": {}, "clamp": {"max_tokens": {"max": 3}}}
    for name, values in (VALUES | RARE).items():
        draw = rng.random() * (1 if name in VALUES else 3)
        if draw < 0.08:
            rules["force"][name] = rng.choice(values)
        elif draw < 0.3:
            rules["default"][name] = rng.choice(values)
        elif draw < 0.4 and name in CORE - {"seed", "max_tokens"}:
            rules["clamp"][name] = {rng.choice(["min", "max"]): rng.choice([v for v in values if v > 0.1])}
    return "".join(f"{verb} = {toml(table)}\n" for verb, table in rules.items())


def random_request(rng, path):
    prompt, limit = ROUTES[path]
    model, fields = rng.randrange(MODELS + 3), {}
    for table, chance in [(VALUES, 0.35), (RARE, 0.08), (STRAY, 0.06)]:
        for name in [name for name in table if rng.random() < chance]:
            value = rng.choice(table[name])
            odd = [None, str(value), float(value)] if type(value) in (int, float) else [None]
            fields[name] = rng.choice(odd) if rng.random() < 0.2 else value
    if model >= MODELS or path == "/v1/messages":
        fields[limit] = 2  # No rule will stop it, or the route needs it.
    body = {"model": f"m{min(model, MODELS)}", "stream": rng.random() < 0.4, **prompt}
    return body | ({"sampling_params": fields} if path.endswith("generate") else fields)


def reached_sampler(engine, entries):
    """The engine's log in the record's one form, worked out without the gateway's tables."""
    raw = entries[-1 if engine.name == "sglang" else 0]["params"]
    if engine.name == "vllm":
        # The front end splits n into children, whose seeds count up from the request's.
        raw = min(entries, key=lambda entry: entry["request_id"])["params"]
    ran = {
        name: next((raw[n] for n in [name, *NAMES.get(name, [])] if n in raw), None) for name in VALUES | RARE
    }
    if engine.name == "sglang":
        # n above 1 runs a hidden prefill first, and gives later samples seeds of their own.
        runs = [entry["params"] for entry in entries if entry["params"]["max_new_tokens"] > 0]
        ran["seed"], ran["n"] = runs[0]["sampling_seed"], len(runs)
        ran["structured_outputs"] = raw["json_schema"] or raw["regex"]
        ran["logprobs"] = "unseen"
    else:
        ran["n"] = len(entries)
    if engine.name == "llamacpp":
        ran["seed"] = None if ran["seed"] == 2**32 - 1 else ran["seed"]
        ran["structured_outputs"] = raw["grammar"]
        ran["logit_bias"] = {str(b["token"]): b["bias"] for b in raw["logit_bias"] if b["bias"] is not None}
    ran["top_k"] = ran["top_k"] if 0 < ran["top_k"] < 2**30 else 0
    return ran


def agrees(name, stated, ran, greedy):
    if greedy and name in ("temperature", "top_p", "top_k", "min_p"):
        return stated == (1 if name == "top_p" else 0)
    if isinstance(stated, dict) and "digest" in stated:
        return bool(ran) and (name == "structured_outputs" or stated["count"] == len(ran))
    if name in ("stop_token_ids", "repetition_detection"):
        return set(stated) <= set(ran or ())
    return ran == "unseen" or stated == (
        ran if ran is None or isinstance(ran, dict | list) else pytest.approx(ran, rel=1e-6)
    )


def run_differential(tokenweir, engine, pool, paths, unseen=()):
    """Returns how often each thing happened."""
    rng, tally, wrong = random.Random(f"{SEED} {engine.name}"), Counter(), []
    rules = [*(random_rules(rng) for _ in range(MODELS)), ""]
    config = pool + "".join(f"\n[models.m{n}]\nserved_as = 'smollm2'\n{text}" for n, text in enumerate(rules))
    with gateway(tokenweir, [engine], config) as weir:
        for path in [path for path in paths for _ in range(REQUESTS)]:
            body = random_request(rng, path)
            reply, record = weir.post(path, body)
            entries, params = engine.sampled(), record["params"]
            tally[record["outcome"]] += 1
            if record["outcome"] != "ok":
                if entries or any("effective" in param for param in params.values()):
                    wrong.append((path, body, "it is not ok, and yet ran", reply))
                print(record["outcome"], path, body, reply[:300]) if record["outcome"] != "refused" else None
                continue
            tally[path] += 1
            ran = reached_sampler(engine, entries)
            # SGLang holds greedy as temperature 1 with top_k 1.
            held_greedy = engine.name == "sglang" and (ran["temperature"], ran["top_k"]) == (1, 1)
            greedy = ran["temperature"] == 0 or (held_greedy and params["temperature"].get("sent", 1) < 1e-6)
            for name, param in params.items():
                stated = "effective" in param and name not in unseen
                tally["core stated"] += stated and name in CORE
                tally["others stated"] += stated and name not in CORE
                if stated and not agrees(name, param["effective"], ran[name], greedy):
                    wrong.append((path, body, name, param, ran[name]))
        if "confirm = 1" in pool:
            rendered = sum(tally[path] for path in paths if path.startswith("/v1"))
            eventually(lambda: len(weir.entries("confirmation")) == rendered)
            tally["confirmed"] = rendered
        wrong += [line for line in weir.entries("finding") if line["code"] == "mismatch"]
    print(engine.name, dict(tally))
    assert not wrong, "\n".join(map(str, wrong))
    assert all(tally[path] >= REQUESTS / 5 for path in paths) and tally["engine_error"] <= tally["ok"] / 10, (
        tally
    )
    return tally


def routes_of(name):
    return [path for path in ROUTES if path.startswith("/v1") or path == NATIVE[name]]


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
def test_the_record_says_what_reached_the_sampler(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    pool = {
        "vllm": "confirm = 1",
        "sglang": f"generation_config = '{engine.generation_config}'",
        "llamacpp": "",
    }
    tally = run_differential(tokenweir, engine, pool[name], routes_of(name))
    assert tally["core stated"] >= 0.95 * len(CORE) * tally["ok"]


@pytest.mark.parametrize("rust", [False, True])
def test_vllm_without_a_render_route_to_trust_and_with_a_cap(tokenweir, tmp_path, rust):
    args = [
        "--override-generation-config",
        json.dumps(TUNED | {"max_new_tokens": 2, "presence_penalty": 0.5}),
    ]
    env = {"ENGINE_FAST": "1", "VLLM_USE_RUST_FRONTEND": str(int(rust))}
    with running("vllm", tmp_path, [*args, *["--enable-scale-out"] * rust], env) as engine:
        with gateway(tokenweir, [engine]) as weir:
            _, record = weir.post("/v1/chat/completions", {"messages": ASK, "max_tokens": 9})
        assert record["engine"] == "vllm@0.35.0" + "+rust" * rust
        assert record["params"]["temperature"] == {"effective": 0.6, "source": "engine", "evidence": "probed"}
        assert record["params"]["top_k"] == {"source": "engine", "evidence": "unknown"}
        assert (record["params"]["max_tokens"]["effective"], record["params"]["max_tokens"]["rewrite"]) == (
            2,
            "cap",
        )
        paths = [path for path in routes_of("vllm") if path != ("/v1/messages" if rust else NATIVE["vllm"])]
        # The Rust front end handles these itself, so the model runner never sees them.
        run_differential(tokenweir, engine, "", paths, unseen=("stop", "ignore_eos", "bad_words") * rust)


def test_sglangs_rust_front_end(tokenweir, tmp_path):
    with running("sglang", tmp_path, env={"SGLANG_MODEL": "tuned", "SGLANG_RUST_SERVER": "1"}) as engine:
        # Its /v1/responses wants a limit above 2, and the rules here keep limits at 3 or below.
        paths = [path for path in routes_of("sglang") if path != "/v1/responses"]
        run_differential(tokenweir, engine, f"generation_config = '{engine.generation_config}'", paths)
