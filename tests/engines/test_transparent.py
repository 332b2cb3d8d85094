"""A stream through the gateway has the events that the engine gives directly, and its usage is on record."""

import json
import math
import urllib.request
from typing import Any

import pytest

from engine import running
from gateway import PATIENCE_SECONDS, Json, gateway

ENGINES = ["vllm", "sglang", "llamacpp"]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GREEDY = {"model": "smollm2", "temperature": 0, "max_tokens": 3}
ASK = {"messages": [{"role": "user", "content": "Count from one to ten."}]}
PROMPTS = ["Once upon a time", "The capital of France is"]
OPTIONS = [
    {},
    {"stream_options": {"include_usage": False}},
    {"stream_options": {"include_usage": True}},
    {"stream_options": {"continuous_usage_stats": True}},
    {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
]
# The requests that have members or events of the engine's own.
EXTRAS = {
    "vllm": {"return_token_ids": True},
    "sglang": {"return_cached_tokens_details": True},
    "llamacpp": {"timings_per_token": True},
}
# Only the presence of these is compared: they hold ids, times, and what an earlier request left in the cache.
VARYING = {"id", "request_id", "created", "prompt_tokens_details", "cached_tokens_details"}


def post(url: str, body: Json) -> str:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as reply:
        text: str = reply.read().decode()
        return text


def steady(value: Any) -> Any:
    if isinstance(value, list):
        return [steady(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "varies" if key in VARYING else sorted(inner) if key == "timings" else steady(inner)
        for key, inner in value.items()
    }


def events(stream: str) -> list[Any]:
    data = [line.removeprefix("data: ") for line in stream.splitlines() if line.startswith("data: ")]
    return [text if text == "[DONE]" else steady(json.loads(text)) for text in data]


def by_choice(stream: str) -> list[Any]:
    """The events, with each choice's together, because an engine interleaves them as they come."""

    def place(event: Any) -> float:
        choices = event != "[DONE]" and event.get("choices")
        return choices[0]["index"] if choices else math.inf

    return sorted(events(stream), key=place)


def assert_same_stream(engine, weir, path: str, body: Json) -> Json:
    body = {**body, "stream": True}
    post(engine.url + path, body)  # Both of the compared requests then find their prompt in the cache.
    # An engine that falls behind joins tokens into one event, so the direct streams differ among themselves.
    direct, through = [], []
    for _ in range(5):
        direct.append(by_choice(post(engine.url + path, body)))
        text, record = weir.post(path, body)
        through.append(by_choice(text))
        if any(stream in direct for stream in through):
            break
    else:
        assert through[-1] == direct[-1], body
    assert "usage_unknown" not in [warning["code"] for warning in record["warnings"]], body
    assert record["outcome"] == "ok", body
    return record


@pytest.mark.parametrize("name", ENGINES)
def test_a_stream_is_the_same_through_the_gateway(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    routes = [(CHAT, GREEDY | ASK), (COMPLETIONS, GREEDY | {"prompt": PROMPTS[0]})]
    if name == "vllm":
        params = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
        routes.append(("/inference/v1/generate", {"token_ids": [5, 6, 7], "sampling_params": params}))
    with gateway(tokenweir, [engine]) as weir:
        for path, body in routes:
            for options in OPTIONS:
                record = assert_same_stream(engine, weir, path, body | options)
                assert record["usage"]["completion_tokens"] == 3, (path, options)
        assert_same_stream(engine, weir, CHAT, GREEDY | ASK | EXTRAS[name])


@pytest.mark.parametrize("name", ENGINES)
def test_a_stream_of_several_answers_is_the_same_and_its_usage_is_their_sum(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    # vLLM refuses several greedy samples.
    samples = GREEDY | ASK | {"n": 2, "temperature": 1, "top_k": 1}
    with gateway(tokenweir, [engine]) as weir:
        alone = [weir.post(COMPLETIONS, GREEDY | {"prompt": prompt})[1]["usage"] for prompt in PROMPTS]
        usage = assert_same_stream(engine, weir, COMPLETIONS, GREEDY | {"prompt": PROMPTS})["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
            sum(u["prompt_tokens"] for u in alone),
            6,
        )
        once = weir.post(CHAT, GREEDY | ASK)[1]["usage"]["prompt_tokens"]
        usage = assert_same_stream(engine, weir, CHAT, samples)["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (once, 6)


@pytest.mark.parametrize("name", ["sglang", "llamacpp"])
def test_a_native_batch_has_its_usage_on_record(tokenweir, request, name):
    engine = request.getfixturevalue(name)

    def ask(prompt: Any, n: int, stream: bool) -> Json:
        if name == "sglang":
            params = {"max_new_tokens": 3, "n": n, "ignore_eos": True}
            return weir.post("/generate", {"text": prompt, "sampling_params": params, "stream": stream})[1]
        body = {"prompt": prompt, "n_predict": 3, "n": n, "ignore_eos": True, "stream": stream}
        return weir.post("/completion", body)[1]

    with gateway(tokenweir, [engine]) as weir:
        alone = [ask(prompt, 1, False)["usage"]["prompt_tokens"] for prompt in PROMPTS]
        for stream in (False, True):
            for prompt, n, tokens in [(PROMPTS, 1, alone), (PROMPTS, 2, alone), (PROMPTS[0], 2, alone[:1])]:
                record = ask(prompt, n, stream)
                usage = (record["usage"]["prompt_tokens"], record["usage"]["completion_tokens"])
                assert usage == (sum(tokens), 3 * n * len(tokens)), (prompt, n, stream)
                assert record["outcome"] == "ok" and record["finish_reason"] in ("length", "limit")


@pytest.mark.parametrize("name", ENGINES)
def test_a_whole_reply_to_a_list_of_prompts_has_its_usage_or_a_warning(tokenweir, request, name):
    with gateway(tokenweir, [request.getfixturevalue(name)]) as weir:
        record = weir.post(COMPLETIONS, GREEDY | {"prompt": PROMPTS})[1]
    assert record["finish_reason"] == "length"
    if name == "llamacpp":
        # It reports only the first prompt's tokens.
        assert "prompt_tokens" in record["usage"]["estimated"]
        assert [warning["code"] for warning in record["warnings"]] == ["usage_unknown"]
    else:
        assert (record["usage"]["completion_tokens"], record["warnings"]) == (6, [])


def test_sglangs_own_stream_settings_change_neither_the_stream_nor_the_digest(tokenweir, tmp_path):
    args = ["--incremental-streaming-output", "--stream-response-default-include-usage"]
    with running("sglang", tmp_path, args) as engine, gateway(tokenweir, [engine]) as weir:
        for options in OPTIONS[:3]:
            assert_same_stream(engine, weir, CHAT, GREEDY | ASK | options)
        body = {"text": PROMPTS[0], "sampling_params": {"temperature": 0, "max_new_tokens": 6}}
        whole, streamed = (weir.post("/generate", body | {"stream": stream})[1] for stream in (False, True))
        assert whole["answer_digest"] == streamed["answer_digest"]
