"""Real engines that come back with other weights under the same name.

Each engine is started up to five times, so only llama.cpp is by default. For all of them:

    WEIGHTS_ENGINES="llamacpp vllm sglang" tests/engines/run tests/engines/test_weights.py -s
"""

import contextlib
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine import CACHE, free_port, running
from gateway import eventually, gateway, get

CHAT = "/v1/chat/completions"
ASK = {"model": "smollm2", "messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 1}
SCRIPT = Path(__file__).with_name("other_weights.py")
MEASURING = {**os.environ, "TOKENWEIR_MEASURE": "true"}


def load_with(name, kind, folder):
    """Returns the environment under which the engine loads weights of this kind."""
    home, out = CACHE / name, folder / f"weights-{kind}"
    if name == "llamacpp":
        files = [home / "plain.gguf", f"{out}.gguf"]
        if kind == "4":
            make = [home / "env/bin/llama-quantize", "--allow-requantize", *files, "Q4_0", "1"]
        else:
            make = [home / "env/bin/python", SCRIPT, kind, *files]
        env = {"LLAMACPP_MODEL": str(out)}
    else:
        make = [CACHE / "vllm/venv/bin/python", SCRIPT, kind, CACHE / "sglang/plain", out]
        env = {"ENGINE_MODEL": str(out), "SGLANG_MODEL": os.path.relpath(out, home.resolve())}
    subprocess.run(make, check=True, capture_output=True, timeout=300)
    return env


def fingerprints(weir):
    return [line["weights"] for line in weir.entries("measurement") if "weights" in line]


def next_fingerprint(weir, known, label):
    """Waits for the first one after the `known` ones, and prints it."""
    began = time.monotonic()
    found = eventually(lambda: fingerprints(weir)[known:])[0]
    print(f"\n{label}: {found['verdict']} after {time.monotonic() - began:.1f} s:", json.dumps(found))
    assert found["requests"] <= 32
    return found


def under_load(weir, work):
    """Runs `work` while two clients generate, with a temperature and a filter that must not leak into it."""
    done = threading.Event()

    def generate():
        while not done.is_set():
            weir.post(CHAT, {**ASK, "max_tokens": 8, "temperature": 0.6, "top_p": 0.8})

    with ThreadPoolExecutor() as clients:
        open_clients = [clients.submit(generate) for _ in range(2)]
        try:
            return work()
        finally:
            done.set()
            for client in open_clients:
                client.result()


@pytest.mark.parametrize("name", os.environ.get("WEIGHTS_ENGINES", "llamacpp").split())
def test_other_weights_are_found_and_a_restart_or_load_is_not(name, tokenweir, tmp_path):
    port = free_port()

    def command(*args):
        return subprocess.run([tokenweir, *args], cwd=tmp_path, env=MEASURING, capture_output=True, text=True)

    def check():
        lines = json.loads(command("check", "--config", "gateway.toml", "--live", "--json").stdout)
        return [line["message"] for line in lines["findings"] if line["code"] == "weights_differ"]

    with contextlib.ExitStack() as outlives_the_engine:
        with running(name, tmp_path, port=port) as engine:
            command("init", "--backend", engine.url)
            [reference] = [json.loads(path.read_text()) for path in tmp_path.glob("*.weights.json")]
            weir = outlives_the_engine.enter_context(gateway(tokenweir, [engine], "measure = true"))
            first = next_fingerprint(weir, 0, f"{name} at first")
            print("init saved", reference["id"])

        def restarted(env):
            eventually(lambda: not json.loads(get(f"{weir.admin}/api/state"))["backends"][0]["up"])
            return len(fingerprints(weir)), running(name, tmp_path, env=env, port=port)

        known, engine = restarted({})
        with engine:
            eventually(lambda: json.loads(get(f"{weir.admin}/api/state"))["backends"][0]["up"])
            again = under_load(weir, lambda: next_fingerprint(weir, known, f"{name} unchanged, under load"))
            assert (again["verdict"], again["id"]) == ("consistent", first["id"])
            assert weir.post(CHAT, ASK)[1]["weights"] == first["id"]
        assert "weights_differ" not in {line["code"] for line in weir.entries("finding")}

        # llama.cpp's own file has 8 bits already.
        for kind in ["4", "random"] if name == "llamacpp" else ["8", "4", "random"]:
            known, engine = restarted(load_with(name, kind, tmp_path))
            with engine:
                found = next_fingerprint(weir, known, f"{name} with {kind} weights")
                assert found["compared"][0]["id"] == first["id"]
                if kind != "8":
                    assert found["verdict"] == "differs"
                    eventually(lambda: "weights_differ" in weir.findings())
                if kind == "4":
                    assert "from those in expect.weights" in check()[0]
