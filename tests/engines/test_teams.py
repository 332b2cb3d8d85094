"""Keys on real engines: one learns nothing of another's prompts or responses, and gets its own priority."""

import contextlib
import json
import random
import urllib.error
import urllib.request

import pytest

from engine import MODEL, running
from gateway import PATIENCE_SECONDS, gateway
from sampled import RecordFile

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
VLLM_NATIVE, SGLANG_NATIVE, LLAMA_NATIVE = "/inference/v1/generate", "/generate", "/completion"
COMMON = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
ROUTES = [("vllm_with_extras", path) for path in [*COMMON, VLLM_NATIVE]]
ROUTES += [("sglang", path) for path in [*COMMON, SGLANG_NATIVE]]
KEYS = {"a": "priority = 5", "b": "priority = -3", "c": 'cache = "friends"', "d": 'cache = "friends"'}
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "one", "two", "three", "sun", "moon", "star"]
SECRET_WORDS = 48


def signed(key):
    return {"authorization": f"Bearer the-secret-of-the-key-{key}"}


@pytest.fixture(scope="module")
def replica(tokenweir, tmp_path_factory):
    """Starts gateways that have nothing in common but their configuration."""
    folder = tmp_path_factory.mktemp("keys")
    config = ""
    for key, settings in KEYS.items():
        (folder / key).write_text(f"the-secret-of-the-key-{key}")
        config += f'[keys.{key}]\nsecrets = ["file:{folder / key}"]\n{settings}\n'
    top = 'pass_headers = ["x-vllm-priority"]\npass_paths = ["/open_session", "/close_session"]'
    return lambda *engines: gateway(tokenweir, engines, config, top)


@pytest.fixture(scope="module")
def replicas(replica):
    """Two replicas before an engine, which are started at their first use."""
    started = {}
    with contextlib.ExitStack() as stack:

        def before(engine):
            if engine.url not in started:
                started[engine.url] = [stack.enter_context(replica(engine)) for _ in range(2)]
            return started[engine.url]

        yield before


@pytest.fixture(scope="module")
def sglang_with_priority(tmp_path_factory):
    args = ["--enable-priority-scheduling", "--schedule-policy", "fcfs"]
    with running("sglang", tmp_path_factory.mktemp("sglang"), args) as engine:
        yield engine


def words(seed):
    return random.Random(seed).choices(WORDS, k=SECRET_WORDS)


def body(path, prompt):
    text = " ".join(prompt)
    messages = [{"role": "user", "content": text}]
    return {
        CHAT: {"model": MODEL, "messages": messages, "max_tokens": 1},
        COMPLETIONS: {"model": MODEL, "prompt": text, "max_tokens": 1},
        RESPONSES: {"model": MODEL, "input": text, "max_output_tokens": 3},
        MESSAGES: {"model": MODEL, "messages": messages, "max_tokens": 1},
        VLLM_NATIVE: {
            "token_ids": [1000 + WORDS.index(word) for word in prompt],
            "sampling_params": {"max_tokens": 1},
        },
        SGLANG_NATIVE: {"text": text, "sampling_params": {"max_new_tokens": 1}},
        LLAMA_NATIVE: {"prompt": text, "n_predict": 1},
    }[path]


def cached(weir, key, path, prompt, **fields):
    """The cached tokens that the reply reports."""
    reply, record = weir.post(path, body(path, prompt) | fields, signed(key))
    assert record["outcome"] == "ok", reply
    return record["usage"].get("cached_tokens", 0)


def call(weir, key, method, path):
    data = b"" if method == "POST" else None
    headers = signed(key) | {"content-type": "application/json"}
    request = urllib.request.Request(weir.url + path, data, headers, method=method)
    try:
        reply = urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, json.load(reply)


@pytest.mark.parametrize(("name", "path"), ROUTES)
def test_a_right_guess_at_a_prompt_looks_like_a_wrong_one(request, replicas, name, path):
    engine = request.getfixturevalue(name)
    one, other = replicas(engine)
    # No two of these begin alike, so all that they can share is the chat template's start.
    secret, wrong, warm_up = ([first, *words(path + first)] for first in WORDS[:3])
    salt = {"cache_salt": path.replace("/", "-")}
    cached(one, "a", path, secret, **salt)
    cached(one, "b", path, warm_up, **salt)
    miss = cached(one, "b", path, wrong, **salt)
    assert cached(one, "b", path, secret, **salt) == miss

    # The same guess does hit for the key itself, on another replica too, and within a group.
    hit = miss + SECRET_WORDS // 2
    assert cached(other, "a", path, secret, **salt) >= hit
    assert cached(one, "c", path, secret) < hit
    assert cached(other, "d", path, secret) >= hit
    # A client's own salt still divides its key's cache.
    assert cached(one, "a", path, secret, cache_salt=salt["cache_salt"] + "-2") == 0
    engine.sampled()


def test_the_salt_of_another_key_is_of_no_use(replicas, sglang):
    weir, _ = replicas(sglang)
    secret = words("stolen salt")
    sglang.sampled()
    cached(weir, "a", COMPLETIONS, secret)
    [ran] = sglang.sampled()
    assert len(ran["cache_salt"]) == 32
    for field in ("cache_salt", "extra_key"):
        assert cached(weir, "b", COMPLETIONS, secret, **{field: ran["cache_salt"]}) == 0
    sglang.sampled()


@pytest.mark.parametrize("name", [{}, {"session_id": "chat"}], ids=["unnamed", "named"])
def test_a_session_is_continued_and_closed_only_by_its_key(replicas, sglang_with_priority, name):
    weir, _ = replicas(sglang_with_priority)
    reply, _ = weir.post("/open_session", {"capacity_of_str_len": 1000} | name, signed("a"))
    session = json.loads(reply)

    def turn(key, **params):
        ask = body(SGLANG_NATIVE, WORDS) | {"session_params": {"id": session, **params}}
        return weir.post(SGLANG_NATIVE, ask, signed(key))[0]

    first = json.loads(turn("a"))["meta_info"]
    assert "does not exist" in turn("b", rid=first["id"])
    weir.post("/close_session", {"session_id": session}, signed("b"))
    assert json.loads(turn("a", rid=first["id"]))["meta_info"]["prompt_tokens"] > first["prompt_tokens"]
    weir.post("/close_session", {"session_id": session}, signed("a"))
    assert "does not exist" in turn("a", rid=first["id"])
    sglang_with_priority.sampled()


def test_llamacpp_reuses_nothing_and_is_a_finding_where_it_would(replica, llamacpp):
    with replica(llamacpp) as weir:
        for path in (CHAT, COMPLETIONS, RESPONSES, LLAMA_NATIVE):
            secret = words(path)
            same_slot = {"cache_prompt": True, "id_slot": 0}
            assert [cached(weir, key, path, secret, **same_slot) for key in "ab"] == [0, 0], path
        cached(weir, "a", MESSAGES, secret)
        assert cached(weir, "b", MESSAGES, secret) >= SECRET_WORDS // 2
        assert "cache_shared" in weir.findings()
    llamacpp.sampled()


@pytest.mark.parametrize("name", ["vllm_with_extras", "sglang"])
def test_a_stored_response_is_its_keys_on_every_replica(request, replicas, name):
    engine = request.getfixturevalue(name)
    one, other = replicas(engine)
    ask = body(RESPONSES, WORDS) | {"store": True}
    reply, first = one.post(RESPONSES, ask, signed("a"))
    response = json.loads(reply)["id"]
    path = f"{RESPONSES}/{response}"
    assert first["response_id"] == response

    for weir in (one, other):
        for method, suffix in [("GET", ""), ("DELETE", ""), ("POST", "/cancel")]:
            status, error = call(weir, "b", method, path + suffix)
            assert (status, error["error"]["code"]) == (404, "unknown_response")
        _, record = weir.post(RESPONSES, ask | {"previous_response_id": response}, signed("b"))
        assert (record["status"], record.get("backend")) == (404, None)
    overwrite, _ = one.post(RESPONSES, ask | {"request_id": response, "instructions": "Mine"}, signed("b"))
    assert json.loads(overwrite)["id"] != response

    status, stored = call(other, "a", "GET", path)
    assert (status, stored["id"], stored.get("instructions")) == (200, response, None)
    _, second = other.post(RESPONSES, ask | {"previous_response_id": response}, signed("a"))
    assert (second["status"], second["route"]["reason"]) == (200, "stored")
    assert second["usage"]["prompt_tokens"] > first["usage"]["prompt_tokens"]
    # The response has ended, which vLLM calls an error and SGLang does not.
    assert call(other, "a", "POST", f"{path}/cancel")[0] == {"vllm": 400, "sglang": 200}[engine.name]
    engine.sampled()


def test_a_response_is_found_among_several_backends(replica, vllm_with_extras, sglang):
    with replica(vllm_with_extras, sglang) as one, replica(sglang, vllm_with_extras) as other:
        # A parameter that only one engine honours decides where each goes.
        for engine, only_there in [(vllm_with_extras, {"seed": 1}), (sglang, {"extra_key": "x"})]:
            reply, record = one.post(RESPONSES, body(RESPONSES, WORDS) | only_there, signed("a"))
            assert record["backend"] == engine.url
            assert call(other, "a", "GET", f"{RESPONSES}/{json.loads(reply)['id']}")[0] == 200
            engine.sampled()


@pytest.mark.parametrize("path", [*COMMON, VLLM_NATIVE])
def test_vllm_gets_the_keys_priority_with_the_lower_first(replicas, vllm_with_extras, path):
    weir, _ = replicas(vllm_with_extras)
    scheduled = RecordFile(vllm_with_extras.log.with_suffix(".jsonl.priorities"))
    scheduled.take()
    cases = [("a", {}, {}, -5), ("b", {}, {}, 3), ("c", {}, {}, 0), ("b", {"priority": -999}, {}, 3)]
    cases += [("b", {}, {"x-vllm-priority": "-999"}, 3), ("a", {}, {"x-vllm-priority": "7"}, 7)]
    if path != MESSAGES:
        cases.append(("a", {"priority": 7}, {}, 7))
    for key, fields, headers, expected in cases:
        _, record = weir.post(path, body(path, WORDS) | fields, signed(key) | headers)
        assert scheduled.take() == [{"priority": expected}], (key, fields, headers)
        assert record.get("priority", {"sent": 0})["sent"] == expected
    vllm_with_extras.sampled()


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, SGLANG_NATIVE])
def test_sglang_gets_the_keys_priority_with_the_higher_first(replicas, sglang_with_priority, path):
    weir, _ = replicas(sglang_with_priority)
    cases = [
        ("a", {}, 5),
        ("b", {}, -3),
        ("c", {}, 0),
        ("b", {"priority": 999}, -3),
        ("a", {"priority": 2}, 2),
    ]
    for key, fields, expected in cases:
        _, record = weir.post(path, body(path, WORDS) | fields, signed(key))
        [ran] = sglang_with_priority.sampled()
        assert ran["priority"] == record["priority"]["sent"] == expected, (key, fields)


def test_sglang_drops_the_priority_of_a_response_and_the_record_claims_none(replicas, sglang_with_priority):
    ask = body(RESPONSES, WORDS) | {"priority": 2}
    direct = urllib.request.Request(
        sglang_with_priority.url + RESPONSES, json.dumps(ask).encode(), {"content-type": "application/json"}
    )
    weir, _ = replicas(sglang_with_priority)
    urllib.request.urlopen(direct, timeout=PATIENCE_SECONDS).close()
    _, record = weir.post(RESPONSES, ask, signed("a"))
    assert [ran["priority"] for ran in sglang_with_priority.sampled()] == [None, None]
    assert record["priority"] == {"key": 5, "requested": 2}


def test_sglang_without_priority_scheduling_gets_none(replicas, sglang):
    weir, _ = replicas(sglang)
    sglang.sampled()
    _, record = weir.post(CHAT, body(CHAT, WORDS) | {"priority": 999, "rid": "r"}, signed("a"))
    [ran] = sglang.sampled()
    assert (ran["priority"], record["priority"]) == (None, {"key": 5, "requested": 999})
    assert ran["rid"].endswith("-r")
