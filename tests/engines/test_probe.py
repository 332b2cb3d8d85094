"""`tokenweir probe` against engines whose behaviour is known.

PROBE_RUNS=20 repeats each full probe; with -s, every run prints a line with its counts.
"""

import json
import os
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import pytest

from dropping_proxy import dropping
from engine import Engine

CORE = {"temperature", "top_p", "top_k", "min_p", "seed", "n", "max_tokens"}
CORE |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}
# Accepted under vLLM's names and never sampled with.
LLAMACPP_IGNORES = {"repetition_penalty", "min_tokens", "bad_words", "structured_outputs"}
SGLANG_IGNORES = {"bad_words", "structured_outputs"}

repeated = pytest.mark.parametrize("run", range(int(os.environ.get("PROBE_RUNS", "1"))))


def probe(tokenweir: Path, *args: str, **env: str) -> subprocess.CompletedProcess[str]:
    command = [str(tokenweir), "probe", *args]
    for _ in range(6):
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=900)
        # By chance llama.cpp samples half a character, and then fails on its own output with a 500.
        if "Failed to parse input at pos" not in done.stdout + done.stderr:
            break
        print("llama.cpp failed on its own output, so the probe runs again")
    return done


def check_verdicts(tokenweir: Path, url: str, ignored: Collection[str], decided: Collection[str]) -> None:
    """Just the parameters in `ignored` are ignored. Those not in `decided` may be inconclusive."""
    start = time.monotonic()
    done = probe(tokenweir, url, "--json", "--tokens", "0")
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    verdicts = {finding["parameter"]: finding["verdict"] for finding in report["findings"]}
    truth = {name: "ignored" if name in ignored else "honoured" for name in verdicts}
    undecided = {name for name, verdict in verdicts.items() if verdict == "inconclusive"}
    false = {name for name in verdicts.keys() - undecided if verdicts[name] != truth[name]}
    counts = {"verdicts": Counter(verdicts.values()), "false": sorted(false), "undecided": sorted(undecided)}
    print(json.dumps(counts | report["usage"] | {"seconds": round(time.monotonic() - start)}))

    assert not false, done.stdout
    assert set(decided) <= verdicts.keys() - undecided, done.stdout
    assert done.returncode == (1 if ignored else 0)


@repeated
def test_vllm_honours_every_core_parameter(tokenweir: Path, vllm: Engine, run: int) -> None:
    check_verdicts(tokenweir, vllm.url, ignored=(), decided=CORE)


@repeated
def test_sglang_honours_every_core_parameter(tokenweir: Path, sglang: Engine, run: int) -> None:
    check_verdicts(tokenweir, sglang.url, ignored=SGLANG_IGNORES, decided=CORE)


@repeated
def test_llamacpp_ignores_repetition_penalty(tokenweir: Path, llamacpp: Engine, run: int) -> None:
    check_verdicts(tokenweir, llamacpp.url, ignored=LLAMACPP_IGNORES, decided=CORE)


@repeated
def test_a_proxy_that_drops_temperature_is_caught(tokenweir: Path, llamacpp: Engine, run: int) -> None:
    llamacpp.sampled()
    with dropping(llamacpp.url, "temperature") as proxy:
        check_verdicts(
            tokenweir, proxy.url, ignored={"temperature", *LLAMACPP_IGNORES}, decided={"temperature"}
        )
    assert {round(entry["params"]["temperature"], 3) for entry in llamacpp.sampled()} == {0.6}


@repeated
@pytest.mark.parametrize(("dropped", "verdict"), [((), "consistent"), (("temperature",), "differs")])
def test_the_temperature_that_ran_is_measured(tokenweir, llamacpp, dropped, verdict, run):
    with dropping(llamacpp.url, *dropped) as proxy:
        done = probe(tokenweir, proxy.url, "--only", "sampler", "--temperature", "1", "--json")
    report = json.loads(done.stdout)
    print(json.dumps(report))
    assert (done.returncode, report["sampler"]["verdict"]) == (len(dropped), verdict)
    # The model's default is 0.6.
    assert report["sampler"]["temperature"]["measured"] == pytest.approx(0.6 if dropped else 1, abs=0.2)


def test_a_key_is_sent_only_when_it_is_named(tokenweir: Path, llamacpp: Engine) -> None:
    for args, sent in [((), None), (("--api-key-env", "OPENAI_API_KEY"), "Bearer hunter2")]:
        with dropping(llamacpp.url) as proxy:
            done = probe(tokenweir, proxy.url, "--only", "n", *args, OPENAI_API_KEY="hunter2")
        assert set(proxy.authorizations) == {sent}
        assert (done.returncode, done.stdout.split()[:2]) == (0, ["n", "honoured"])
        assert "[ 1/1] n: honoured" in done.stderr
        assert "prompt tokens in" in done.stdout


def test_a_probe_that_cannot_run_names_the_cause(tokenweir: Path) -> None:
    # Bound but not listening, so the port is ours and refuses connections.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for args, cause in [
            ([address], "cannot connect"),
            ([address, "--model", "m"], "cannot connect"),
            ([address, "--api-key-env", "hunter2"], "not set"),
            ([address, "--only", "topk"], "top_k"),
            ([f"http://user:hunter2@{address}"], "password"),
        ]:
            done = probe(tokenweir, *args)
            assert (done.returncode, done.stdout) == (2, ""), args
            assert cause in done.stderr
            assert "hunter2" not in done.stderr
