"""Random requests under random rules: each is refused, or the record says what ran and the rules held.

DIFFERENTIAL_SEED and DIFFERENTIAL_REQUESTS (for each route) make other and longer runs.
"""

import copy
import json
import os
import random
import re
import select
import socket
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import pytest

from conftest import TUNED
from differential_oracle import broken_rules, false_statements, what_ran
from differential_rules import CORE_VALUES, OTHER_VALUES, loose_rules, model_table, tight_rules
from differential_values import PEERS, Values
from engine import running
from gateway import PATIENCE_SECONDS, Gateway, eventually, gateway, get
from sampled import RecordFile

SEED = int(os.environ.get("DIFFERENTIAL_SEED", "1"))
REQUESTS = int(os.environ.get("DIFFERENTIAL_REQUESTS", "30"))
MODELS = 12
FIELDS_AT_ONCE = 6
ASK = [{"role": "user", "content": "Hi"}]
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
# The prompts of the routes that must generate nothing.
QUIET_ROUTES = {
    **{path: {"input": "Hi"} for path in ["/v1/embeddings", "/v1/classify"]},
    **{path: {"query": "Hi", "documents": ["Ho"]} for path in ["/rerank", "/v1/rerank", "/v2/rerank"]},
    **{path: {"query": "Hi", "items": ["Ho"], "label_token_ids": [100]} for path in ["/score", "/v1/score"]},
    "/classify": {"input": "Hi", "text": "Hi"},
    "/v2/embed": {"texts": ["Hi"]},
    "/tokenize": {"prompt": "Hi", "content": "Hi"},
    "/detokenize": {"tokens": [100]},
    "/v1/messages/count_tokens": {"messages": ASK},
}
STRAY = {
    "repeat_penalty": [1.2],
    "max_completion_tokens": [2],
    "n_predict": [2],
    "sampling_seed": [5],
    "topP": [0.1],
    "extra_body": [{"top_k": 3}],
}
# The names that show that a route reads a parameter, besides its own.
SPELLINGS = {
    "repeat_penalty": "repetition_penalty",
    **dict.fromkeys(
        ["response_format", "json_schema", "output_config.format", "text.format"], "structured_outputs"
    ),
}


class QuickGateway(Gateway):
    """Reads each record only once, since these tests make a thousand. Send one request at a time."""

    @cached_property
    def files(self):
        return {}

    def record(self, request_id):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for path in self.audit.glob("*.jsonl"):
                for entry in self.files.setdefault(path, RecordFile(path)).take():
                    if entry["type"] == "request" and entry["id"] == request_id:
                        return entry
            time.sleep(0.002)
        pytest.fail(f"request {request_id} has no record")


class Referee:
    """Sends requests through the gateway, and judges each by the engine's log."""

    def __init__(self, weir, engine, models, unseen=()):
        self.weir = QuickGateway(weir.url, weir.admin, weir.audit)
        self.engine, self.models, self.unseen = engine, models, unseen
        self.tally, self.wrong, self.plain = Counter(), [], {}

    def send(self, path, body, keeps_prompt=True):
        """Returns the reply and the record."""
        if path in ROUTES and path not in self.plain:
            self.plain[path] = self.run_plain(path)
        reply, record = self.weir.post(path, body)
        self.tally[record["outcome"]] += 1
        faults = self.judge(path, body, reply, record, keeps_prompt)
        self.wrong += [f"{path} {json.dumps(body)}: {fault}" for fault in faults]
        if record["outcome"] not in ("ok", "refused"):
            print(record["outcome"], path, json.dumps(body), reply[:300])
        return reply, record

    def run_plain(self, path):
        reply, record = self.weir.post(path, plain_request(path, "free"))
        assert record["outcome"] == "ok", reply
        return what_ran(self.engine.name, self.engine.sampled(), record, reply)

    def judge(self, path, body, reply, record, keeps_prompt):
        entries, params = self.engine.sampled(), record.get("params", {})
        if path not in ROUTES:
            # SGLang scores a prompt as a request for no tokens.
            generated = any(entry["params"].get("max_new_tokens") != 0 for entry in entries)
            return ["it generated"] * generated
        if record["outcome"] != "ok":
            # The engine may fail in the middle of a request, but the gateway must refuse before the sampler.
            ran_anyway = bool(entries) and record["outcome"] == "refused"
            is_stated = any("effective" in param for param in params.values())
            return [f"it is not ok, and yet ran: {reply}"] * (ran_anyway or is_stated)
        # A request in the background is answered before it runs.
        for _ in range(100 * bool(body.get("background"))):
            entries = entries or time.sleep(0.1) or self.engine.sampled()
        if not entries:
            return [f"it is ok, and nothing reached the sampler: {reply[:300]}"]
        self.tally[path] += 1
        ran = what_ran(self.engine.name, entries, record, reply)
        ran = replace(
            ran, params={name: value for name, value in ran.params.items() if name not in self.unseen}
        )
        for name in [name for name, param in params.items() if "effective" in param and name in ran.params]:
            self.tally["core stated" if name in CORE_VALUES else "others stated"] += 1
        faults = false_statements(record, ran)
        if (rules := self.models[body["model"]]) is not None:
            faults += broken_rules(rules, record, ran, self.plain[path])
            self.tally["rules checked"] += len(rules) + 1
        if keeps_prompt and ran.prompt != self.plain[path].prompt:
            faults.append(f"no field is classed as prompt, and the prompt became {ran.prompt!r}")
        return faults

    def conclude(self):
        self.wrong += [str(line) for line in self.weir.entries("finding") if line["code"] == "mismatch"]
        print(self.engine.name, dict(self.tally))
        assert not self.wrong, "\n".join(self.wrong)


def plain_request(path, model):
    if path in QUIET_ROUTES:
        return {"model": model, **copy.deepcopy(QUIET_ROUTES[path])}
    prompt, limit = ROUTES[path]
    limited = {"sampling_params": {limit: 3}} if path.endswith("generate") else {limit: 3}
    return {"model": model, **prompt, **limited}


def random_request(rng, path):
    prompt, limit = ROUTES[path]
    model, fields = rng.randrange(MODELS + 3), {}
    for table, chance in [(CORE_VALUES, 0.35), (OTHER_VALUES, 0.08), (STRAY, 0.06)]:
        for name in [name for name in table if rng.random() < chance]:
            value = rng.choice(table[name])
            odd = [None, str(value), float(value)] if type(value) in (int, float) else [None]
            fields[name] = rng.choice(odd) if rng.random() < 0.2 else value
    if path == "/generate" and rng.random() < 0.8:
        # It refuses any field that it does not know.
        fields = {
            name: value for name, value in fields.items() if name in [*CORE_VALUES, *list(OTHER_VALUES)[:5]]
        }
    if model >= MODELS or path == "/v1/messages":
        fields[limit] = 2  # No rule will stop it, or the route needs it.
    body = {"model": f"m{model}" if model < MODELS else "free", "stream": rng.random() < 0.4, **prompt}
    return body | ({"sampling_params": fields} if path.endswith("generate") else fields)


def other_prompt(rng, path):
    """No cache holds it."""
    [(name, usual)] = ROUTES[path][0].items()
    text = f"Number {rng.randrange(10**6)} is"
    if name == "token_ids":
        return {name: rng.sample(range(100, 9000), 8)}
    return {name: [{"role": "user", "content": text}] if usual is ASK else text}


def run_differential(tokenweir, engine, pool, paths, unseen=(), requests=REQUESTS, fresh_prompts=False):
    """Sends the parameters in all their forms. Returns how often each thing happened."""
    rng = random.Random(f"{SEED} {engine.name}")
    models = {f"m{n}": loose_rules(rng) for n in range(MODELS)} | {"free": None}
    with gateway(
        tokenweir, [engine], pool + "".join(model_table(*model) for model in models.items())
    ) as weir:
        referee = Referee(weir, engine, models, unseen)
        for path in [path for path in paths for _ in range(requests)]:
            body = random_request(rng, path)
            referee.send(path, body | other_prompt(rng, path) if fresh_prompts else body, not fresh_prompts)
        tally = referee.tally
        if "confirm = 1" in pool:
            # Each route has had a plain request too.
            rendered = sum(tally[path] + 1 for path in paths if path.startswith("/v1"))
            eventually(lambda: len(weir.entries("confirmation")) == rendered)
            tally["confirmed"] = rendered
        referee.conclude()
    assert all(tally[path] >= requests / 5 for path in paths), tally
    assert tally["engine_error"] <= tally["ok"] / 10, tally
    return tally


@dataclass(frozen=True)
class Draw:
    """One way to send a field."""

    field: str
    # By their full paths: the field, and any that it needs beside it.
    members: dict
    changes_prompt: bool


class Dealer:
    """Sends a route's draws, several at once, until each has run or has been refused in every tier."""

    def __init__(self, referee, rng, path, closed):
        self.referee, self.rng, self.path, self.closed = referee, rng, path, closed
        self.sent, self.ran = set(), set()

    def deal(self, draws, tiers):
        """A draw that is refused on one of a tier's models goes on to the next tier. Closed ones go alone."""
        for draw in [draw for draw in draws if draw.field in self.closed]:
            self.play([draw], "free")
        draws = [draw for draw in draws if draw.field not in self.closed]
        for models in tiers:
            self.rng.shuffle(draws)
            draws = [draw for hand in hands(draws) for draw in self.play(hand, self.rng.choice(models))]

    def play(self, hand, model):
        """Returns the draws that could not run."""
        body = plain_request(self.path, model)
        members = {place: value for draw in hand for place, value in draw.members.items()}
        for place, value in members.items():
            put(body, place, value)
        reply, record = self.referee.send(self.path, body, not any(draw.changes_prompt for draw in hand))
        self.sent |= {draw.field for draw in hand}
        if hand[0].field in self.closed and not (record["outcome"] == "refused" and "pass_fields" in reply):
            self.referee.wrong.append(f"{self.path} {json.dumps(body)}: it is closed, and got {reply[:300]}")
        if record["outcome"] == "ok":
            self.ran |= {draw.field for draw in hand}
            return []
        # An engine with a chat model lacks most of the quiet routes, so its errors there have no culprit.
        if len(hand) == 1 or (self.path in QUIET_ROUTES and record["outcome"] != "refused"):
            return hand
        if culprit := first_named(hand, reply):
            return [culprit, *self.play([draw for draw in hand if draw is not culprit], model)]
        half = len(hand) // 2
        return self.play(hand[:half], model) + self.play(hand[half:], model)


def hands(draws):
    """Groups draws that share no member. Those that may change the prompt would hide others, so go apart."""
    groups = []
    for draw in draws:
        fitting = (
            group
            for group in groups
            if len(group) < FIELDS_AT_ONCE and group[0].changes_prompt == draw.changes_prompt
            if not any(overlap(a, b) for other in group for a in other.members for b in draw.members)
        )
        if group := next(fitting, None):
            group.append(draw)
        else:
            groups.append([draw])
    return groups


def overlap(a, b):
    return f"{a}.".startswith(f"{b}.") or f"{b}.".startswith(f"{a}.")


def put(body, place, value):
    *parents, name = place.split(".")
    for parent in parents:
        body = body.setdefault(parent, {})
    body[name] = copy.deepcopy(value)


def first_named(hand, error):
    """The draw whose field an error message names first."""
    message = error.partition('"message"')[2]
    names = [(re.escape(draw.field.removeprefix("sampling_params.")), draw) for draw in hand]
    found = [(re.search(rf"(?<![\w\\]){name}\b", message), draw) for name, draw in names]
    return min(
        ((match.start(), draw) for match, draw in found if match), key=lambda it: it[0], default=(0, None)
    )[1]


def classified_fields(tokenweir, engine):
    """The gateway's classes for the engine's version, as it knows the running engine."""
    with gateway(tokenweir, [engine]) as weir:
        _, record = weir.post("/v1/completions", plain_request("/v1/completions", engine.model))
    command = [tokenweir, "fields", record["engine"], "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True, text=True).stdout)


def draws_for(rng, values, path, fields, closed):
    draws, lacking = [], []
    for field in sorted({*fields, *closed}):
        ways = values.of(rng, path, field, field in closed)
        if not ways:
            lacking.append(field)
        for members in ways:
            classes = {it for place in members for it in fields.get(place, ())}
            draws.append(Draw(field, members, "prompt" in classes))
    assert not lacking, f"these fields of {path} need values in differential_values.py: {lacking}"
    return draws


def deliverable(fields):
    names = [
        field.removeprefix("sampling_params.") for field, classes in fields.items() if "parameter" in classes
    ]
    return {SPELLINGS.get(name, name) for name in names}


def pool_of(engine):
    return f"generation_config = '{engine.generation_config}'" if engine.generation_config else ""


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
def test_no_field_gets_round_a_rule(tokenweir, request, name):
    engine, rng = request.getfixturevalue(name), random.Random(f"{SEED} fields {name}")
    table = classified_fields(tokenweir, engine)
    routes, closed = table["routes"], set(table["closed"])
    assert set(routes_of(name)) <= set(routes) <= {*routes_of(name), *QUIET_ROUTES}
    assert set(PEERS) <= closed

    loose = {f"m{n}": loose_rules(rng) for n in range(MODELS)}
    tight = {
        path: {f"t{p}x{n}": tight_rules(rng, deliverable(routes[path])) for n in range(4)}
        for p, path in enumerate(routes_of(name))
    }
    models = (
        loose | {model: rules for some in tight.values() for model, rules in some.items()} | {"free": None}
    )
    config = pool_of(engine) + "".join(model_table(*model) for model in models.items())
    openapi = {} if name == "llamacpp" else json.loads(get(f"{engine.url}/openapi.json"))
    with socket.create_server(("127.0.0.1", 0)) as peer, gateway(tokenweir, [engine], config) as weir:
        values, referee = Values(openapi, peer.getsockname()[1]), Referee(weir, engine, models)
        draws = {path: draws_for(rng, values, path, fields, closed) for path, fields in routes.items()}
        dealers = {path: Dealer(referee, rng, path, closed) for path in routes}
        for path, dealer in dealers.items():
            dealer.deal(draws[path], [[*tight[path]], [*loose], ["free"]] if path in tight else [["free"]])
            referee.tally["draws"] += len(draws[path])
            referee.tally["fields"] += len(routes[path])
        for path in tight:
            print(path, "never ran with", sorted(set(routes[path]) - dealers[path].ran - closed))
        referee.conclude()
        assert not select.select([peer], [], [], 0)[0], "the engine called an address from a request"

    for path, dealer in dealers.items():
        assert dealer.sent >= set(routes[path]), path
    for path in routes_of(name):
        assert len(dealers[path].ran) >= 0.6 * len(set(routes[path]) - closed), path
    assert referee.tally["refused"] >= 100 and referee.tally["rules checked"] >= 500, referee.tally


def routes_of(name):
    return [path for path in ROUTES if path.startswith("/v1") or path == NATIVE[name]]


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
def test_the_record_says_what_reached_the_sampler(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    pool = "confirm = 1" if name == "vllm" else pool_of(engine)
    tally = run_differential(tokenweir, engine, pool, routes_of(name))
    assert tally["core stated"] >= 0.95 * len(CORE_VALUES) * tally["ok"]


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
        version = json.loads(get(f"{engine.url}/version"))["version"]
        assert record["engine"] == f"vllm@{version}" + "+rust" * rust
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
    with running(
        "sglang",
        tmp_path,
        env={"SGLANG_MODEL": "tuned", "SGLANG_RUST_SERVER": "1", "SGLANG_RUST_BUILD_MODE": "never"},
    ) as engine:
        # Its /v1/responses wants a limit above 2, and the rules here keep limits at 3 or below.
        paths = [path for path in routes_of("sglang") if path != "/v1/responses"]
        run_differential(tokenweir, engine, pool_of(engine), paths)
