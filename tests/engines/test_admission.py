"""Decode-heavy overload of real engines: the backlog waits at the gateway, and the engine stays full."""

import contextlib
import functools
import http.client
import itertools
import json
import statistics
import threading
import time
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from engine import MODEL, Engine, running
from gateway import PATIENCE_SECONDS, Gateway, Json, eventually, gateway, get

COMPLETIONS = "/v1/completions"
PLACES = 4
# A full engine is left a few requests, and as many more as it finishes in this time.
REFILL_SECONDS = 0.2
# The sequences that the clients keep open. They far outnumber what is left in even a fast engine.
BACKLOG = 16 * PLACES
# Each engine's gauges of running and of waiting sequences.
GAUGES = {
    "vllm": ("vllm:num_requests_running", "vllm:num_requests_waiting"),
    "llamacpp": ("llamacpp:requests_processing", "llamacpp:requests_deferred"),
}
OUTPUT_TOKENS = {"vllm": 16, "llamacpp": 16}


@dataclass(frozen=True)
class Sample:
    """Each counts sequences."""

    held: float
    running: float
    waiting: float


@pytest.fixture(scope="module")
def small_vllm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    folder = tmp_path_factory.mktemp("small")
    with running("vllm", folder, ["--max-num-seqs", str(PLACES)], {"ENGINE_FAST": "1"}) as engine:
        yield engine


@pytest.fixture(scope="module")
def small_llamacpp(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    with running("llamacpp", tmp_path_factory.mktemp("small"), ["--parallel", str(PLACES)]) as engine:
        yield engine


@pytest.fixture
def engine(request: pytest.FixtureRequest) -> Engine:
    found: Engine = request.getfixturevalue(f"small_{request.param}")
    eventually(lambda: not any(gauges(found.url, *GAUGES[found.name])))
    return found


def gauges(url: str, *names: str) -> list[float]:
    """The sum of each metric's series, from one scrape."""
    lines = get(f"{url}/metrics").splitlines()
    found = [[line for line in lines if line.startswith((name + "{", name + " "))] for name in names]
    assert all(found), f"{url} lacks one of {names}"
    return [sum(float(line.rsplit(" ", 1)[1]) for line in series) for series in found]


def sample(weir: Gateway, engine: Engine, n: int = 1) -> Sample:
    [held] = gauges(weir.admin, "tokenweir_queue_requests")
    return Sample(held * n, *gauges(engine.url, *GAUGES[engine.name]))


def body(tokens: int, stream: bool, n: int = 1) -> Json:
    ask = {"model": MODEL, "prompt": "Paris is", "ignore_eos": True}
    return {**ask, "max_tokens": tokens, "stream": stream, "n": n}


@contextlib.contextmanager
def overload(weir: Gateway, engine: Engine, clients: int, stream: bool, n: int = 1) -> Iterator[list[Json]]:
    """Keeps `clients` requests open. The list grows by the record of each that ends."""
    records: list[Json] = []
    is_over = threading.Event()
    # Lengths differ, so that places come free one by one.
    lengths = itertools.cycle([OUTPUT_TOKENS[engine.name] * share // 4 for share in (4, 6, 5, 7, 4)])

    def client() -> None:
        while not is_over.is_set():
            records.append(weir.post(COMPLETIONS, body(next(lengths), stream, n))[1])

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client) for _ in range(clients)]
        try:
            yield records
        finally:
            is_over.set()
        for future in futures:
            future.result()


@pytest.mark.parametrize(
    ("engine", "stream", "n"),
    [("vllm", True, 1), ("vllm", False, 1), ("vllm", True, 2), ("llamacpp", False, 1)],
    indirect=["engine"],
)
def test_the_backlog_waits_at_the_gateway_and_the_engine_stays_full(
    tokenweir: Path, engine: Engine, stream: bool, n: int
) -> None:
    clients = BACKLOG // n
    samples: list[Sample] = []
    with gateway(tokenweir, [engine]) as weir, overload(weir, engine, clients, stream, n) as records:
        # The first requests may all reach the engine before the gateway has seen its limit.
        eventually(lambda: len(records) >= clients)
        began, ended_before = time.monotonic(), len(records)
        while len(records) < ended_before + 4 * PLACES or len(samples) < 40:
            assert time.monotonic() < began + PATIENCE_SECONDS, f"only {len(records)} requests ended"
            samples.append(sample(weir, engine, n))
            time.sleep(0.05)
        refill = REFILL_SECONDS * (len(records) - ended_before) / (time.monotonic() - began)
    held = statistics.median(sample.held for sample in samples)
    busy = statistics.median(sample.running for sample in samples)
    waiting = statistics.median(sample.waiting for sample in samples)
    print(f"\n{engine.name}, stream={stream}, n={n}: {held} held, {waiting} waiting, {busy} running")
    assert {record["outcome"] for record in records} == {"ok"}
    assert busy == PLACES
    # A few wait in the engine so that it never runs dry, and a request is sent whole.
    # The gateway goes by the rate of the last moment, which may be above the mean.
    assert waiting <= (PLACES + 2 * refill) * n
    assert held >= BACKLOG / 2


@contextlib.contextmanager
def filled(weir: Gateway, engine: Engine, stream: bool, held: int) -> Iterator[None]:
    """Opens long requests, one at a time, until the gateway holds `held` of them."""
    netloc = urllib.parse.urlsplit(weir.url).netloc

    def once_all_show(count: int) -> Sample | None:
        seen = sample(weir, engine)
        # One that was held may have been shed before the scrape.
        ended = len(weir.entries("request"))
        return seen if seen.held + seen.running + seen.waiting + ended >= count else None

    with contextlib.ExitStack() as clients:
        for count in range(1, 4 * PLACES + held):
            client = http.client.HTTPConnection(netloc, timeout=PATIENCE_SECONDS)
            clients.callback(client.close)
            ask = json.dumps(body(2000, stream))
            client.request("POST", COMPLETIONS, ask, {"content-type": "application/json"})
            seen = eventually(functools.partial(once_all_show, count))
            if seen.held >= held and seen.running == PLACES:
                yield
                return
            # The gateway reads the engine's gauges in its own time.
            time.sleep(0.1)
        pytest.fail(f"the gateway lets the backlog into the engine: {seen}")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_request_past_the_bound_in_count_is_shed(tokenweir: Path, engine: Engine, stream: bool) -> None:
    with gateway(tokenweir, [engine], "[queue]\nmax_requests = 2") as weir, filled(weir, engine, stream, 2):
        text, record = weir.post(COMPLETIONS, body(2000, stream))
        assert (record["status"], record["outcome"]) == (429, "shed")
        assert json.loads(text)["error"]["code"] == "queue_full"
        seen = sample(weir, engine)
        assert (seen.held, seen.running) == (2, PLACES)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_request_past_the_bound_in_time_is_shed(tokenweir: Path, engine: Engine, stream: bool) -> None:
    with gateway(tokenweir, [engine], "[queue]\nmax_wait = '1s'") as weir, filled(weir, engine, stream, 1):
        text, record = weir.post(COMPLETIONS, body(2000, stream))
        assert (record["status"], record["outcome"]) == (503, "shed")
        assert json.loads(text)["error"]["code"] == "queue_timeout"


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"], indirect=True)
def test_a_low_priority_leaves_a_place_in_which_a_higher_one_starts_at_once(
    tokenweir: Path, engine: Engine, tmp_path: Path
) -> None:
    keys = ""
    for name, priority in {"batch": -1, "chat": 0}.items():
        (tmp_path / name).write_text(f"local-test-only-{name}")
        keys += f"[keys.{name}]\nsecrets = ['file:{tmp_path / name}']\npriority = {priority}\n"

    def headers(name: str) -> dict[str, str]:
        return {"content-type": "application/json", "authorization": f"Bearer local-test-only-{name}"}

    with gateway(tokenweir, [engine], keys) as weir, contextlib.ExitStack() as stack:

        def flood(requests: int) -> list[http.client.HTTPConnection]:
            netloc = urllib.parse.urlsplit(weir.url).netloc
            clients = [http.client.HTTPConnection(netloc, timeout=PATIENCE_SECONDS) for _ in range(requests)]
            for client in clients:
                stack.callback(client.close)
                client.request("POST", COMPLETIONS, json.dumps(body(1000, stream=True)), headers("batch"))
            return clients

        # llama.cpp states its places, and vLLM has to show them once.
        first = flood(2 * PLACES)
        eventually(lambda: f'"places":{PLACES}' in get(f"{weir.admin}/api/state"))
        for client in first:
            client.close()
        eventually(lambda: sample(weir, engine) == Sample(0, 0, 0))

        flood(64)
        eventually(lambda: sample(weir, engine) == Sample(64 - (PLACES - 1), PLACES - 1, 0))
        _, record = weir.post(COMPLETIONS, body(2, stream=True), headers("chat"))
        served = [entry["key"] for entry in weir.entries("request") if entry["outcome"] == "ok"]
        assert (record["outcome"], served) == ("ok", ["chat"])
