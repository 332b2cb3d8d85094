"""The drift watch against real vLLM: a restart with other defaults, and traffic around the gateway."""

import contextlib
import http.client
import json
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import free_port, running
from gateway import PATIENCE_SECONDS, counter, eventually, gateway, get

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASK = {"model": "smollm2", "messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 2}
JSON = {"content-type": "application/json"}
NOTICE_SECONDS = 15
# A request that was hung up on may yet be counted by the engine, and can hide a stranger this long.
LAPSE_SECONDS = 20


def finding(weir, code):
    return next((f for f in json.loads(get(f"{weir.admin}/api/findings")) if f["code"] == code), None)


def check_defaults(weir, engine, defaults):
    engine.sampled()
    _, record = weir.post(CHAT, ASK)
    [ran] = engine.sampled()
    for name, value in defaults.items():
        assert record["params"][name] == {"effective": value, "source": "engine", "evidence": "probed"}
        assert ran["params"][name] == pytest.approx(value)


def test_a_restart_with_other_defaults_is_found(tokenweir, tmp_path_factory):
    port = free_port()
    before, after = {"temperature": 0.6, "top_k": 20}, {"temperature": 0.9, "top_k": 40}

    def vllm_with(defaults):
        args = ["--enable-prompt-tokens-details", "--enable-scale-out"]
        args += ["--override-generation-config", json.dumps(defaults)]
        return running("vllm", tmp_path_factory.mktemp("vllm"), args, {"ENGINE_FAST": "1"}, port)

    with contextlib.ExitStack() as outlives_the_engine:
        with vllm_with(before) as engine:
            # top_k is left out, so that only its earlier value can give it away.
            expect = "[pools.p.expect]\nversion = '0.36'\ndefaults = { temperature = 0.6 }"
            weir = outlives_the_engine.enter_context(gateway(tokenweir, [engine], expect))
            check_defaults(weir, engine, before)
            assert weir.findings() == set()
        eventually(lambda: finding(weir, "backend_down"))

        with vllm_with(after) as engine:
            returned = time.monotonic()
            drift = eventually(lambda: finding(weir, "drift"))
            changed = eventually(lambda: finding(weir, "changed_at_restart"))
            seconds = time.monotonic() - returned
            print(f"found {seconds:.2f} s after the engine's return:", drift, changed, sep="\n")
            assert seconds < NOTICE_SECONDS
            assert drift["backend"] == changed["backend"] == engine.url
            assert "temperature is meant to be 0.6 and runs as 0.9" in drift["message"]
            assert "top_k was 20 and now runs as 40" in changed["message"]
            assert "--override-generation-config" in drift["message"]
            check_defaults(weir, engine, after)
            assert weir.findings() == {"drift", "changed_at_restart"}
            assert counter(weir.admin, "tokenweir_findings") == 2


def hang_up(weir, engine, stream, n):
    """Leaves while the engine generates."""
    engine.sampled()
    body = ASK | {"max_tokens": 1500, "ignore_eos": True, "stream": stream, "n": n}
    address = weir.url.removeprefix("http://")
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("POST", CHAT, json.dumps(body), JSON)
        eventually(engine.sampled)
        if stream:
            with connection.getresponse() as reply:
                assert reply.readline().startswith(b"data:")


def test_only_traffic_around_the_gateway_is_a_bypass(tokenweir, vllm):
    whole = [
        (CHAT, ASK),
        (CHAT, ASK | {"n": 4}),
        (CHAT, ASK | {"n": 3, "stream": True}),
        (COMPLETIONS, {"prompt": ["The Rhine", "The Nile", "The Po"], "n": 2, "max_tokens": 2}),
        ("/v1/responses", {"model": "smollm2", "input": "Hi", "max_output_tokens": 2}),
        ("/v1/messages", ASK),
    ]
    with gateway(tokenweir, [vllm], "check_every = '1s'\nconfirm = 1") as weir:
        # These come first: what a hang-up leaves unused would cover for a miscount.
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(lambda request: weir.post(*request), whole * 2))
        eventually(
            lambda: (
                counter(weir.admin, "tokenweir_engine_prefix_cache_queries_total")
                == counter(vllm.url, "vllm:prefix_cache_queries_total")
            )
        )
        for stream, n in [(True, 1), (True, 3), (False, 1), (False, 2)]:
            hang_up(weir, vllm, stream, n)
            weir.post(CHAT, ASK | {"n": 2})
        time.sleep(LAPSE_SECONDS)
        assert Counter(r["outcome"] for r in weir.entries("request")) == {"ok": 16, "client_closed": 4}
        assert weir.entries("finding") == []

        for _ in range(3):
            request = urllib.request.Request(vllm.url + CHAT, json.dumps(ASK).encode(), JSON)
            urllib.request.urlopen(request, timeout=PATIENCE_SECONDS).close()
        sent = time.monotonic()
        eventually(lambda: "at least 3 requests" in (finding(weir, "bypass") or {}).get("message", ""))
        print(f"found {time.monotonic() - sent:.2f} s after the last request:", finding(weir, "bypass"))
        assert finding(weir, "bypass")["backend"] == vllm.url
        assert weir.findings() == {"bypass"}
    vllm.sampled()
