"""What a trainer does to a running engine: sleep, pause, and adapters that are loaded between steps.

vLLM on a CPU frees no memory when it sleeps, but it stops its scheduler and says so as it does on a GPU.
"""

import contextlib
import json
import subprocess
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine import CACHE, MODEL, Engine, running
from gateway import PATIENCE_SECONDS, Gateway, Json, eventually, gateway, get

KEY = "made-up-key-for-this-test"
MESSAGES = [{"role": "user", "content": "Hi"}]
CHAT = {"model": MODEL, "messages": MESSAGES, "max_tokens": 2}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"model": MODEL, "prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"model": MODEL, "input": "Hi", "max_output_tokens": 2},
    "/v1/messages": CHAT,
}
# The gateway then learns of a change only through a request.
NEVER_BY_ITSELF = "check_every = '1h'\n"
KEEP_ALIVE = "[queue]\nkeep_alive = '10ms'\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    """A vLLM with an API key, and the routes that a trainer needs."""
    args = ["--api-key", KEY, "--enable-lora", "--max-lora-rank", "8"]
    env = {"ENGINE_FAST": "1", "VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with running("vllm", tmp_path_factory.mktemp("vllm"), args, env) as engine:
        yield engine


@pytest.fixture(scope="module")
def trained_sglang(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    """SGLang can be paused only with an admin key, and that closes routes which other tests use."""
    with running("sglang", tmp_path_factory.mktemp("sglang"), ["--admin-api-key", KEY]) as engine:
        yield engine


@pytest.fixture
def with_key(tmp_path: Path) -> str:
    (tmp_path / "engine.key").write_text(KEY)
    return f"api_key = 'file:{tmp_path}/engine.key'\n"


def tell(engine: Engine, path: str, body: Json | None = None, key: str | None = KEY) -> str:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(engine.url + path, json.dumps(body or {}).encode(), headers)
    with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as reply:
        text: str = reply.read().decode()
        return text


@contextlib.contextmanager
def paused(engine: Engine, pause: str, resume: str, body: Json | None = None) -> Iterator[None]:
    tell(engine, pause, body)
    try:
        yield
    finally:
        tell(engine, resume)


def queued(weir: Gateway) -> int:
    lines = get(f"{weir.admin}/metrics").splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("tokenweir_queue_requests "))


def assert_a_request_waits_out_the_pause(
    weir: Gateway, engine: Engine, pause: contextlib.AbstractContextManager[None]
) -> None:
    with ThreadPoolExecutor() as clients:
        with pause:
            eventually(lambda: "backend_paused" in weir.findings())
            [state] = json.loads(get(f"{weir.admin}/api/state"))["backends"]
            assert (state["up"], state["paused"], get(f"{weir.admin}/readyz")) == (True, True, "ready\n")
            waiting = clients.submit(weir.post, "/v1/chat/completions", CHAT | {"stream": True})
            eventually(lambda: queued(weir) == 1)
            assert engine.sampled() == []
        text, record = waiting.result()
    assert text.startswith(": keep-alive") and text.endswith("data: [DONE]\n\n"), text
    assert (record["outcome"], record["route"]["attempts"]) == ("ok", 1)
    assert not {"backend_paused", "backend_down"} & weir.findings()
    assert "backend_down" not in {finding["code"] for finding in weir.entries("finding")}


@pytest.mark.parametrize(
    ("pause", "resume"),
    [
        ("/sleep?level=0", "/wake_up"),
        ("/sleep?level=1", "/wake_up"),
        ("/pause?mode=abort", "/resume"),
        ("/pause?mode=wait", "/resume"),
        ("/pause?mode=keep", "/resume"),
    ],
)
def test_requests_wait_for_a_vllm_that_sleeps_or_is_paused(
    tokenweir: Path, trained: Engine, with_key: str, pause: str, resume: str
) -> None:
    with gateway(tokenweir, [trained], with_key + KEEP_ALIVE) as weir:
        assert_a_request_waits_out_the_pause(weir, trained, paused(trained, pause, resume))


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_requests_wait_for_a_paused_sglang(tokenweir: Path, trained_sglang: Engine, mode: str) -> None:
    with gateway(tokenweir, [trained_sglang], KEEP_ALIVE) as weir:
        pause = paused(trained_sglang, "/pause_generation", "/continue_generation", {"mode": mode})
        assert_a_request_waits_out_the_pause(weir, trained_sglang, pause)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_request_that_vllm_refuses_in_a_pause_is_served_after_it(
    tokenweir: Path, trained: Engine, with_key: str, path: str, stream: bool
) -> None:
    with gateway(tokenweir, [trained], with_key + NEVER_BY_ITSELF) as weir, ThreadPoolExecutor() as clients:
        with paused(trained, "/pause", "/resume"):
            waiting = clients.submit(weir.post, path, BODIES[path] | {"stream": stream})
            eventually(lambda: queued(weir) == 1 or waiting.done())
        text, record = waiting.result()
    assert [attempt.get("error") for attempt in record["attempts"]] == ["paused", None], text
    assert record["outcome"] == "ok" and "paused" not in text


def test_a_gateway_that_starts_in_a_pause_learns_the_defaults_after_it(
    tokenweir: Path, trained: Engine, with_key: str
) -> None:
    with contextlib.ExitStack() as stack:
        with paused(trained, "/sleep", "/wake_up"):
            weir = stack.enter_context(gateway(tokenweir, [trained], with_key + NEVER_BY_ITSELF))
            assert "backend_paused" in weir.findings()
        _, record = weir.post("/v1/chat/completions", CHAT)
    assert (record["outcome"], record["params"]["temperature"]["evidence"]) == ("ok", "probed")


def test_an_adapter_is_served_as_soon_as_vllm_has_loaded_it(
    tokenweir: Path, trained: Engine, with_key: str, tmp_path: Path
) -> None:
    make = [CACHE / "vllm/venv/bin/python", Path(__file__).with_name("tiny_lora.py"), tmp_path / "lora", "1"]
    subprocess.run(make, check=True, timeout=PATIENCE_SECONDS)
    greedy = CHAT | {"temperature": 0, "logprobs": True}
    with gateway(tokenweir, [trained], with_key + NEVER_BY_ITSELF) as weir:
        base, _ = weir.post("/v1/chat/completions", greedy)
        for name in ["step-1", "step-2", "step-3"]:
            assert weir.post("/v1/chat/completions", greedy | {"model": name})[1]["status"] == 404
            tell(trained, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(tmp_path / "lora")})
            text, record = weir.post("/v1/chat/completions", greedy | {"model": name})
            assert (record["outcome"], record["served_model"]) == ("ok", name), text
            assert json.loads(text)["choices"][0]["logprobs"] != json.loads(base)["choices"][0]["logprobs"]


def test_invocations_generates_without_the_key_and_check_says_so(
    tokenweir: Path, trained: Engine, with_key: str, tmp_path: Path
) -> None:
    assert json.loads(tell(trained, "/invocations", CHAT, key=None))["usage"]["completion_tokens"] > 0
    (tmp_path / "gateway.toml").write_text(f"[pools.p]\nbackends = ['{trained.url}']\n{with_key}")
    check = [tokenweir, "check", "--config", tmp_path / "gateway.toml", "--live", "--json"]
    notes = json.loads(subprocess.run(check, capture_output=True, timeout=PATIENCE_SECONDS).stdout)["notes"]
    assert [note["about"] for note in notes if note["code"] == "side_door"] == [trained.url]
