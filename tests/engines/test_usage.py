"""`tokenweir usage` against the engines' own token counters. Run it with -s to see the ratios."""

import http.client
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from engine import running
from gateway import PATIENCE_SECONDS, eventually, gateway, get

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
# Both have one layer of random weights, since the tests need thousands of tokens.
ENGINES = ["vllm_with_extras", "fast_sglang"]
# The prompts are passages of real prose, whose tokens to a byte vary.
WORDS = (Path(__file__).parents[2] / "LICENSE").read_text().split()
OUTPUT = 128


@pytest.fixture(scope="module")
def fast_sglang(tmp_path_factory):
    args = ["--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 1}']
    args += ["--enable-cache-report", "--enable-response-store"]
    with running("sglang", tmp_path_factory.mktemp("sglang"), args) as engine:
        yield engine


def engine_counter(engine, name):
    """SGLang has no series before its first request."""
    lines = get(f"{engine.url}/metrics").splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{engine.name}:{name}{{"))


def engine_tokens(engine):
    return [engine_counter(engine, f"{kind}_tokens_total") for kind in ("prompt", "generation")]


def engine_tokens_since(engine, before):
    return [now - then for now, then in zip(engine_tokens(engine), before, strict=True)]


def bill(tokenweir, weir, requests):
    eventually(lambda: len(weir.entries("request")) >= requests)
    command = [tokenweir, "usage", "--dir", weir.audit, "--by", "key,model,day", "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True, timeout=60).stdout)["total"]


def ratios(what, engine, before, total):
    """Returns our input and output tokens over the engine's."""
    own, engines = [total["input_tokens"], total["output_tokens"]], engine_tokens_since(engine, before)
    found = [ours / theirs for ours, theirs in zip(own, engines, strict=True)]
    print(f"\n{engine.name}, {what}: {own} of {engines} tokens, input {found[0]:.4f}, output {found[1]:.4f}")
    return found


def body(path, seed, output, stream):
    draw = random.Random(seed)
    length = draw.randint(30, 120)
    text = " ".join(WORDS[draw.randrange(len(WORDS) - length) :][:length])
    fields = {
        COMPLETIONS: {"prompt": text, "max_tokens": output, "ignore_eos": True},
        CHAT: {"messages": [{"role": "user", "content": text}], "max_tokens": output, "ignore_eos": True},
        MESSAGES: {"messages": [{"role": "user", "content": text}], "max_tokens": output},
        RESPONSES: {"input": text, "max_output_tokens": output},
    }
    return {"model": "smollm2", "stream": stream, **fields[path]}


def send(weir, path, fields):
    connection = http.client.HTTPConnection(urlsplit(weir.url).netloc, timeout=PATIENCE_SECONDS)
    connection.request("POST", path, json.dumps(fields), {"content-type": "application/json"})
    return connection


@pytest.mark.parametrize("name", ENGINES)
def test_finished_requests_are_billed_as_the_engine_counts_them(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    with gateway(tokenweir, [engine]) as weir:
        before = engine_tokens(engine)
        cases = [
            (path, stream) for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES) for stream in (False, True)
        ]
        for seed, (path, stream) in enumerate(cases):
            assert weir.post(path, body(path, seed, 8, stream))[1]["outcome"] == "ok", path
        total = bill(tokenweir, weir, len(cases))
        assert ratios("finished", engine, before, total) == [1, 1]
        assert (total["estimated_requests"], total["requests_without_usage"]) == (0, 0)


@pytest.mark.parametrize("name", ENGINES)
def test_the_bill_is_within_2_percent_when_a_third_of_the_clients_hang_up(tokenweir, request, name):
    engine, clients, first = request.getfixturevalue(name), 36, 12
    with gateway(tokenweir, [engine]) as weir:
        before, ended = engine_tokens(engine), engine_counter(engine, "num_requests_total")

        def client(number):
            path, hangs_up = (CHAT, COMPLETIONS)[number % 2], number >= first and number % 4 >= 2
            # One that hangs up asks for far more, so that it cannot have finished by then.
            connection = send(weir, path, body(path, number, 1000 if hangs_up else OUTPUT, True))
            with connection.getresponse() as reply:
                assert reply.status == 200
                last = random.Random(-number).randint(OUTPUT // 4, OUTPUT)
                for count, _ in enumerate(line for line in reply if line.startswith(b"data:")):
                    if hangs_up and count == last:
                        break
            connection.close()

        # The first third finish before any hangs up, so that no estimate rests on which request was fastest.
        with ThreadPoolExecutor(first) as pool:
            list(pool.map(client, range(first)))
            list(pool.map(client, range(first, clients)))
        total = bill(tokenweir, weir, clients)
        if engine.name == "sglang":
            # It counts a request's tokens only once the request has ended, or has been aborted.
            eventually(lambda: engine_counter(engine, "num_requests_total") >= ended + clients)
        assert (total["estimated_requests"], total["requests_without_usage"]) == (clients // 3, 0)
        assert ratios("a third hang up", engine, before, total) == pytest.approx([1, 1], abs=0.02)


def test_an_unstreamed_request_that_is_left_is_billed_for_the_time_that_it_ran(tokenweir, vllm_with_extras):
    engine = vllm_with_extras
    with gateway(tokenweir, [engine]) as weir:
        before = engine_tokens(engine)
        for number in range(6):
            if number % 3 < 2:
                weir.post(CHAT, body(CHAT, number, 40 + 20 * number, False))
                continue
            started = engine_tokens(engine)
            connection = send(weir, CHAT, body(CHAT, number, 1000, False))
            eventually(lambda started=started: engine_tokens_since(engine, started)[1] >= 50)
            connection.close()
        total = bill(tokenweir, weir, 6)
        # The output follows from the machine's pace, so its ratio is shown and not judged.
        assert ratios("a third leave unstreamed", engine, before, total)[0] == pytest.approx(1, abs=0.05)
        assert total["estimated_requests"] == 2 and total["estimated_output_tokens"] > 0


@pytest.mark.parametrize("name", ENGINES)
def test_a_background_response_is_billed_once_as_the_engine_counts_it(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    with gateway(tokenweir, [engine]) as weir:
        before = engine_tokens(engine)
        text, record = weir.post(
            RESPONSES, body(RESPONSES, 0, 16, False) | {"background": True, "store": True}
        )
        assert record["outcome"] == "ok" and "usage" not in record, text
        [line] = eventually(lambda: weir.entries("usage"))
        assert (line["id"], line["end"]) == (record["id"], "finished")
        for _ in range(2):
            stored = json.loads(get(f"{weir.url}{RESPONSES}/{json.loads(text)['id']}"))
            assert stored["usage"]["output_tokens"] == line["usage"]["completion_tokens"]
        total = bill(tokenweir, weir, 3)
        assert ratios("background", engine, before, total) == [1, 1]
        assert (total["requests"], total["requests_without_usage"]) == (1, 0)
