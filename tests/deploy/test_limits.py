"""Keys' budgets and rates over three replicas and a real Valkey. With -s, they print their figures."""

import contextlib
import itertools
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import eventually
from servers import reply
from test_share import Fleet, hear

BUDGET = 30_000
CLIENTS = 12
BODY = {"model": "mock", "prompt": "Say a word. " * 10, "max_tokens": 100, "ignore_eos": True}
HEADERS = {"content-type": "application/json", "authorization": "Bearer word"}


@pytest.fixture
def fleet(tokenweir, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Fleet(tokenweir, tmp_path, stack)


def start(fleet, url, limits=f"tokens = '{BUDGET}/366d'", count=3):
    replicas = [
        fleet.replica(url, f"[keys.k]\nsecrets = ['env:K']\n{limits}", K="word") for _ in range(count)
    ]
    eventually(lambda: not any("limits_unshared" in one.findings() for one in replicas))
    return replicas


def complete(gateway):
    """Returns the tokens that the engine counted, or the refusal's code."""
    with reply(f"{gateway.url}/v1/completions", HEADERS, json.dumps(BODY).encode()) as answer:
        body = json.load(answer)
    return body["usage"]["total_tokens"] if answer.status == 200 else body["error"]["code"]


def flood(replicas, most=1000):
    """Each client keeps to one replica until it is refused. Returns the tokens of each request served."""

    def client(gateway):
        served = []
        for _ in range(most):
            result = complete(gateway)
            if isinstance(result, str):
                assert result in ("key_tokens", "key_rate")
                break
            served.append(result)
        return served

    with ThreadPoolExecutor(CLIENTS) as pool:
        gateways = itertools.islice(itertools.cycle(replicas), CLIENTS)
        return [tokens for served in pool.map(client, gateways) for tokens in served]


def budget(gateway):
    [balance] = gateway.state()["keys"][0]["tokens"]
    return balance["used"], balance["reserved"]


def agree(replicas, served):
    eventually(lambda: all(budget(one) == (sum(served), 0) for one in replicas))


def split(replicas):
    for one in replicas:
        assert "1/3" in eventually(lambda one=one: one.findings().get("limits_unshared"))["message"]


def rejoined(replicas):
    eventually(lambda: not any("limits_unshared" in one.findings() for one in replicas))


def check_spent(case, served):
    print(f"\n{case}: {sum(served)} of {BUDGET} tokens, in {len(served)} requests of {served[0]}")
    assert abs(sum(served) - BUDGET) <= CLIENTS * served[0]


def test_three_replicas_overshoot_a_budget_by_no_more_than_their_open_requests(fleet):
    fleet.start(2)
    url = fleet.valkey().url
    replicas = start(fleet, url)
    served = flood(replicas)
    check_spent("Valkey up", served)
    agree(replicas, served)
    for one in replicas:
        one.kill()
    [late] = start(fleet, url, count=1)
    agree([late], served)


def test_without_valkey_each_takes_its_part_and_an_empty_one_learns_all_use(fleet):
    fleet.start(2)
    first = fleet.valkey()
    replicas = start(fleet, first.url)
    served = flood(replicas, most=5)
    agree(replicas, served)
    first.kill()
    split(replicas)
    part = (BUDGET - sum(served)) / 3
    alone = flood(replicas[:1])
    assert abs(sum(alone) - part) <= CLIENTS * alone[0]
    served += alone + flood(replicas[1:], most=3)

    fleet.valkey(port=first.port)
    rejoined(replicas)
    agree(replicas, served)
    served += flood(replicas)
    check_spent("Valkey killed, and restarted empty", served)


def test_a_valkey_that_dies_under_load_lets_no_more_through(fleet):
    fleet.start(2, "--token-ms", "1")
    server = fleet.valkey()
    replicas = start(fleet, server.url)
    with ThreadPoolExecutor(1) as pool:
        flooding = pool.submit(flood, replicas)
        eventually(lambda: budget(replicas[0])[0] > BUDGET / 4)
        server.kill()
        check_spent("Valkey killed under load", flooding.result())


def test_a_frozen_valkey_stalls_no_request(fleet):
    fleet.start(2)
    server = fleet.valkey()
    replicas = start(fleet, server.url)
    served = flood(replicas, most=1)
    agree(replicas, served)
    server.process.send_signal(signal.SIGSTOP)
    try:
        served += flood(replicas)
        split(replicas)
    finally:
        server.process.send_signal(signal.SIGCONT)
    check_spent("Valkey frozen", served)
    rejoined(replicas)
    agree(replicas, served)


def test_three_replicas_have_one_rate(fleet):
    fleet.start(1)
    replicas = start(fleet, fleet.valkey().url, "rate = '1/day'\nburst = 100")
    served = len(flood(replicas))
    print(f"\n{served} requests of a burst of 100")
    assert abs(served - 100) <= CLIENTS


def test_a_dead_replicas_reservation_expires(fleet):
    fleet.start(1, "--token-ms", "1000")
    doomed, other = start(fleet, fleet.valkey().url, count=2)
    hear([doomed, other], 1)
    body = json.dumps({**BODY, "n": 10, "max_tokens": BUDGET // 10 - 10, "stream": True})
    head = (
        f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: word\r\ncontent-length: {len(body)}"
    )
    with socket.create_connection(("127.0.0.1", doomed.port)) as client:
        client.sendall(f"{head}\r\ncontent-type: application/json\r\n\r\n{body}".encode())
        eventually(lambda: budget(other)[1] >= BUDGET - 100)
        assert complete(other) == "key_tokens"
        doomed.kill()
        agree([other], [])


def test_a_replica_that_has_stopped_keeps_no_part_from_its_successor(fleet):
    fleet.start(1)
    valkey = fleet.valkey()
    [old] = start(fleet, valkey.url, count=1)
    complete(old)
    old.process.terminate()
    old.process.wait()
    [new] = start(fleet, valkey.url, count=1)
    valkey.kill()
    assert "1/1" in eventually(lambda: new.findings().get("limits_unshared"))["message"]
