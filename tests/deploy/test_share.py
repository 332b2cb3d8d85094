"""Replicas that share their routing state through a real Valkey."""

import contextlib
import json
import re
import socket
import tempfile
import time
from pathlib import Path

import pytest

from gateway import eventually
from programs import output, tool
from servers import free_ports, mock, replica, reply, valkey

EXPERIMENT = """
[experiments.cooler]
unit = ["body:user"]
arms.control.force.temperature = 1.0
arms.cool.force.temperature = 0.2
"""


class Fleet:
    """Mock engines, and replicas that each have a folder of their own."""

    def __init__(self, tokenweir, folder, stack):
        self.tokenweir, self.folder, self.stack = tokenweir, folder, stack
        self.engines = []

    def start(self, count, *args):
        self.engines = [
            self.stack.enter_context(mock(self.tokenweir, self.folder, *args)) for _ in range(count)
        ]

    def valkey(self, *args, port=None):
        return self.stack.enter_context(valkey(self.folder, *args, port=port))

    def replica(self, url, more="", **env):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        pool = f"[pools.p]\nbackends = {[engine.url for engine in self.engines]}\ncheck_every = '200ms'"
        (folder / "a.toml").write_text(f"audit.secret = 'env:AUDIT'\n{pool}\n[share]\nurl = '{url}'\n{more}")
        command = [self.tokenweir, "serve", "--config", "a.toml", "--listen", "0", "--admin", "0"]
        return self.stack.enter_context(replica(command, folder, {"AUDIT": "one for all", **env}))


@pytest.fixture
def fleet(tokenweir, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Fleet(tokenweir, tmp_path, stack)


def hear(replicas, others):
    eventually(lambda: all(one.state()["other_replicas"] == others for one in replicas))


def events(gateway, result):
    found = re.search(rf'share_events_total{{result="{result}"}} (\d+)', gateway.ask("/metrics")[1])
    return int(found[1]) if found else 0


def ask(gateway, prompt, **fields):
    """Returns the request's record."""
    with gateway.chat(prompt, **fields) as answer:
        assert answer.status == 200, answer.read()
        name = answer.headers["x-tokenweir-id"]

    def lines():
        texts = [file.read_text().rpartition("\n")[0] for file in gateway.log.parent.glob("audit/*.jsonl")]
        return [json.loads(line) for text in texts for line in text.splitlines()]

    return eventually(lambda: next((r for r in lines() if r["type"] == "request" and r["id"] == name), None))


def document(number):
    return f"{number} is what this is about. " * 200


def test_a_conversation_follows_its_cache_to_any_replica_and_to_one_that_starts_later(fleet):
    fleet.start(4)
    url = fleet.valkey().url
    first, second = fleet.replica(url, EXPERIMENT), fleet.replica(url, EXPERIMENT)
    hear([first, second], 1)
    begun = [ask(first, document(n), user=f"u{n}") for n in range(12)]
    eventually(lambda: events(second, "received") >= 2 * len(begun))
    late = fleet.replica(url, EXPERIMENT)
    hear([late], 2)
    for other in (second, late):
        for n, before in enumerate(begun):
            record = ask(other, document(n), user=f"u{n}")
            assert (record["backend"], record["route"]["reason"]) == (before["backend"], "prefix")
            assert record["route"]["predicted_cached_tokens"] > 1000 < record["usage"]["cached_tokens"]
            assert [record[key] for key in ("prompt_digest", "experiments")] == [
                before[key] for key in ("prompt_digest", "experiments")
            ]
    assert {record["experiments"]["cooler"]["arm"] for record in begun} == {"control", "cool"}
    assert [set(one.findings()) for one in (first, second, late)] == [set()] * 3


def test_a_replicas_load_shows_on_the_others_and_expires_when_it_dies(fleet):
    fleet.start(1, "--prefill-rate", "10")
    url = fleet.valkey().url
    doomed, other = fleet.replica(url), fleet.replica(url)
    hear([doomed, other], 1)
    body = json.dumps({"model": "mock", "prompt": document(0), "stream": True}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", doomed.port)) as client:
        client.sendall(head.encode() + body)
        eventually(lambda: other.state()["backends"][0]["pending_tokens"] > 1000)
        doomed.kill()
        hear([other], 0)
    [backend] = other.state()["backends"]
    assert (backend["pending_tokens"], backend["bypass"]) == (0, "not observable")


def test_a_replica_that_stops_in_good_order_leaves_a_bypass_observable(fleet):
    fleet.start(1)
    url = fleet.valkey().url
    leaving, other = fleet.replica(url), fleet.replica(url)
    hear([leaving, other], 1)
    leaving.process.terminate()
    hear([other], 0)
    assert other.state()["backends"][0]["bypass"] == "watched"


def test_without_valkey_all_serve_and_place_new_prompts_alike_and_with_a_new_one_they_share_again(fleet):
    fleet.start(4)
    first = fleet.valkey()
    replicas = [fleet.replica(first.url) for _ in range(2)]
    hear(replicas, 1)
    first.kill()
    eventually(lambda: all("share_down" in one.findings() for one in replicas))
    placed = [[ask(one, document(n))["backend"] for n in range(12)] for one in replicas]
    assert placed[0] == placed[1]
    assert len(set(placed[0])) > 1

    fleet.valkey(port=first.port)
    hear(replicas, 1)
    received = events(replicas[1], "received")
    ask(replicas[0], document(99))
    eventually(lambda: events(replicas[1], "received") > received)
    assert ask(replicas[1], document(99))["route"]["reason"] == "prefix"
    for one in replicas:
        assert re.findall(r"(\w+) share_down", one.log.read_text()) == ["finding", "cleared"]


def test_another_replica_is_no_stranger_and_a_client_that_goes_round_the_gateways_is(fleet):
    fleet.start(2)
    url = fleet.valkey().url
    replicas = [fleet.replica(url) for _ in range(2)]
    hear(replicas, 1)
    time.sleep(1)
    used = {ask(replicas[n % 2], document(n))["backend"] for n in range(20)}
    assert len(used) == 2
    body = json.dumps({"model": "mock", "prompt": "Hi", "max_tokens": 1}).encode()
    reply(f"{fleet.engines[0].url}/v1/completions", {"content-type": "application/json"}, body).close()
    for one in replicas:
        eventually(lambda one=one: "bypass" in one.findings())
        findings = json.loads(one.ask("/api/findings")[1])
        assert [(f["code"], f["backend"]) for f in findings] == [("bypass", fleet.engines[0].url)]
        assert "at least 1 requests" in findings[0]["message"]


def test_a_check_that_tells_one_replica_of_its_prompts_is_no_bypass_for_the_other(fleet):
    fleet.start(2)
    url = fleet.valkey().url
    replicas = [fleet.replica(url) for _ in range(2)]
    hear(replicas, 1)
    for one in replicas:
        eventually(lambda one=one: all(it["bypass"] == "watched" for it in one.state()["backends"]))
    time.sleep(1)
    config = replicas[0].log.with_name("a.toml")
    check = ["check", "--live", "--config", config, "--gateway", replicas[0].admin]
    said = output(fleet.tokenweir, *check, env={"AUDIT": "one for all", "TOKENWEIR_MEASURE": "true"})
    assert "is consistent over" in said

    # Once a later bypass of one engine shows, the check's prompts to the other would have shown too.
    bypassed, other = fleet.engines
    body = json.dumps({"model": "mock", "prompt": "Hi", "max_tokens": 1}).encode()

    def both_see_a_bypass():
        reply(f"{bypassed.url}/v1/completions", {"content-type": "application/json"}, body).close()
        return all("bypass" in one.findings() for one in replicas)

    eventually(both_see_a_bypass)
    for one in replicas:
        assert other.url not in one.ask("/api/findings")[1]


def test_an_entry_of_another_release_or_of_none_is_skipped_and_counted(fleet):
    fleet.start(1)
    server = fleet.valkey()
    gateway = fleet.replica(server.url)
    hear([gateway], 0)
    for fields in (["v", "0", "batch", "x"], ["v", "2", "new", "x"], ["v", "1", "batch", "x"], ["a", "b"]):
        output(tool("valkey-cli"), "-p", str(server.port), "XADD", "tokenweir", "*", *fields)
    eventually(lambda: (events(gateway, "other_version"), events(gateway, "unreadable")) == (2, 2))
    assert (ask(gateway, "Hi")["outcome"], gateway.state()["other_replicas"]) == ("ok", 0)
    output(
        fleet.tokenweir, "check", "--live", "--config", gateway.log.with_name("a.toml"), env={"AUDIT": "a"}
    )


def test_a_wrong_password_and_another_audit_secret_are_findings(fleet):
    fleet.start(1)
    url, password = fleet.valkey("--requirepass", "right-word").url, "password = 'env:WORD'"
    wrong = fleet.replica(url, password, WORD="wrong-word")
    message = eventually(lambda: wrong.findings().get("share_down"))["message"]
    assert "invalid username-password" in message
    assert "wrong-word" not in wrong.log.read_text()
    for one in [fleet.replica(url, password, WORD="right-word", AUDIT=secret) for secret in ("a", "b")]:
        assert "audit.secret" in eventually(lambda one=one: one.findings().get("replica_differs"))["message"]


def test_over_tls_the_servers_certificate_is_checked(fleet, tmp_path):
    fleet.start(1)
    make = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=a"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    output(tool("openssl"), *make.split(), *extensions.split(), cwd=tmp_path)
    port, plain = free_ports(2)
    files = ["--tls-cert-file", "cert.pem", "--tls-key-file", "key.pem", "--tls-auth-clients", "no"]
    fleet.valkey("--tls-port", str(port), *files, port=plain)
    url = f"rediss://127.0.0.1:{port}"
    hear([fleet.replica(url, SSL_CERT_FILE=str(tmp_path / "cert.pem"))], 0)
    distrustful = fleet.replica(url)
    assert "certificate" in eventually(lambda: distrustful.findings().get("share_down"))["message"]
