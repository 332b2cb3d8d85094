"""Routing and the queue before real engines: their caches and their gauges."""

import contextlib
import http.client
import json
import random
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine import MODEL, Engine, running
from gateway import PATIENCE_SECONDS, Gateway, Json, counter, eventually, gateway

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
WAITING = {"vllm": "vllm:num_requests_waiting", "sglang": "sglang:num_queue_reqs"}
# Each is one token.
WORDS = "the old dam and its wet oak let one run out far low sun mud but two men saw her red net ice"
# One layer of random weights: its answers are gibberish, but its scheduler and its cache are vLLM's.
FAST = {"ENGINE_FAST": "1"}
# 512 blocks of 16 tokens.
SMALL = ["--enable-prompt-tokens-details", "--num-gpu-blocks-override", "512"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory: pytest.TempPathFactory) -> Iterator[list[Engine]]:
    folder = tmp_path_factory.mktemp("pair")
    with running("vllm", folder, SMALL, FAST) as first, running("vllm", folder, SMALL, FAST) as second:
        yield [first, second]


@pytest.fixture
def engine(request: pytest.FixtureRequest) -> Engine:
    found: Engine = (
        request.getfixturevalue("pair")[0] if request.param == "vllm" else request.getfixturevalue("sglang")
    )
    return found


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=count))


def converse(weir: Gateway, salt: str, chats: int, turns: int) -> list[Json]:
    """The records of conversations that take their turns in random order, four at a time.

    The text is the same on every call. The salt keeps one call from finding another's in the cache.
    """
    rng = random.Random(1)
    system = {"role": "system", "content": words(rng, 60)}
    histories = [[system] for _ in range(chats)]

    def ask(history: list[Json]) -> Json:
        _, record = weir.post(
            CHAT, {"model": MODEL, "messages": history, "max_tokens": 1, "cache_salt": salt}
        )
        assert record["outcome"] == "ok", record
        return record

    records: list[Json] = []
    with ThreadPoolExecutor(4) as pool:
        for turn in range(turns):
            for history in histories:
                history.append({"role": "user", "content": words(rng, 60 if turn else 400)})
            records += pool.map(ask, rng.sample(histories, chats))
            for history in histories:
                history.append({"role": "assistant", "content": words(rng, 10)})
    return records


def counted(engines: Sequence[Engine]) -> tuple[float, float]:
    hits, queries = (
        sum(counter(engine.url, f"vllm:prefix_cache_{name}_total") for engine in engines)
        for name in ("hits", "queries")
    )
    return hits, queries


def race(tokenweir: Path, engines: Sequence[Engine], policy: str, chats: int) -> tuple[float, float, float]:
    """As shares of all prompt tokens: the engines' hits, the predicted ones, and the predictions' errors."""
    with gateway(tokenweir, engines, f"[routing]\npolicy = '{policy}'") as weir:
        before = counted(engines)
        records = converse(weir, f"{policy}-{chats}", chats, turns=6)
        hits, queries = (now - then for now, then in zip(counted(engines), before, strict=True))
    pairs = [(r["route"]["predicted_cached_tokens"], r["usage"]["cached_tokens"]) for r in records]
    assert sum(reported for _, reported in pairs) == hits
    predicted = sum(predicted for predicted, _ in pairs) / queries
    error = sum(abs(predicted - reported) for predicted, reported in pairs) / queries
    print(f"\n{chats} chats, {policy}: hits {hits / queries:.1%}, predicted {predicted:.1%}, off {error:.1%}")
    return hits / queries, predicted, error


def test_conversations_that_fit_two_caches_hit_far_more_than_under_round_robin(tokenweir, pair):
    # They end at 890 tokens each: 14,000 in all, for two caches of 8,192.
    hits, predicted, error = race(tokenweir, pair, "prefix", chats=16)
    in_turns, _, _ = race(tokenweir, pair, "round_robin", chats=16)
    assert hits > 0.7
    assert hits > in_turns + 0.12
    assert abs(predicted - hits) < 0.06
    assert error < 0.1


def test_predictions_follow_evictions_when_the_conversations_do_not_fit(tokenweir, pair):
    hits, predicted, error = race(tokenweir, pair, "prefix", chats=32)
    in_turns, _, _ = race(tokenweir, pair, "round_robin", chats=32)
    assert in_turns + 0.08 < hits < 0.7
    assert abs(predicted - hits) < 0.12
    assert error < 0.2


@pytest.mark.parametrize("engine", WAITING, indirect=True)
def test_the_waiting_gauge_rises_and_falls(engine):
    # Each reserves so much memory or stays so long that not all can run.
    body = {"model": MODEL, "prompt": "Paris is", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as clients:
        for _ in range(24):
            client = http.client.HTTPConnection(
                urllib.parse.urlsplit(engine.url).netloc, timeout=PATIENCE_SECONDS
            )
            clients.callback(client.close)
            client.request("POST", COMPLETIONS, json.dumps(body), {"content-type": "application/json"})
        waiting = eventually(lambda: counter(engine.url, WAITING[engine.name]))
        print(f"\n{engine.name}: {waiting:.0f} of 24 waiting")
    eventually(lambda: counter(engine.url, WAITING[engine.name]) == 0)


# SGLang prefills six of these in one step of half a minute, which must not be taken for its death.
@pytest.mark.parametrize(
    ("engine", "stream"), [("vllm", True), ("vllm", False), ("sglang", True)], indirect=["engine"]
)
def test_a_burst_waits_at_the_gateway_and_all_of_it_completes(tokenweir, engine, stream):
    rng = random.Random(f"burst {stream}")
    ask = {"model": MODEL, "max_tokens": 2, "ignore_eos": True, "stream": stream}
    # Without a stream, a prefill is soon presumed done, so it takes more to fill an engine.
    bodies = [{**ask, "prompt": words(rng, 700 if stream else 1900)} for _ in range(9)]
    with gateway(tokenweir, [engine]) as weir, ThreadPoolExecutor(len(bodies)) as pool:
        records = [record for _, record in pool.map(lambda body: weir.post(COMPLETIONS, body), bodies)]
    assert [(r["outcome"], r.get("error")) for r in records] == [("ok", None)] * len(bodies)
    waits = sorted(round(record["route"]["queue_ms"]) for record in records)
    print(f"\n{engine.name}, stream={stream}: waited {waits} ms")
    assert all(record["usage"]["completion_tokens"] == 2 for record in records)
    assert waits[0] == 0
    assert waits[-1] > 0
