"""Measures real engines' samplers many times with `probe`, for the table in docs/measuring.md.

It takes a quarter of an hour or more for each engine, so it runs only when it is named:

    tests/engines/run tests/engines/sampler_figures.py -s

ENGINE_ARGS adds arguments to each engine, such as "--dtype float32".
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from dropping_proxy import dropping, multiplying
from engine import running

HONEST = [
    "--temperature 0.7",
    "--temperature 1",
    "--temperature 0.7 --top-p 0.8 --top-k 20",
    "--temperature 0.6 --top-p 0.9 --top-k 20 --min-p 0.02 --repetition-penalty 1.05",
    "--temperature 1 --top-p 0.95 --presence-penalty 1.5",
]
HONEST_RUNS = 20
FAULTY_RUNS = 5


@pytest.fixture(scope="module", params=["vllm", "sglang", "llamacpp"])
def engine(request, tmp_path_factory):
    args = os.environ.get("ENGINE_ARGS", "").split()
    with running(request.param, tmp_path_factory.mktemp(request.param), args) as started:
        yield started


def measure(tokenweir, runs):
    """Takes each run's URL and flags. The runs share the engine's batches."""

    def run(url, flags):
        command = [tokenweir, "probe", url, "--only", "sampler", "--json", "--timeout", "600", *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stderr
        result = json.loads(done.stdout)["sampler"]
        print(f"\n{flags}: {result['verdict']}, {result['tokens']} tokens,", end=" ")
        print(f"found after {result.get('found_after')}: {result['message']}", end="", flush=True)
        return result

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(run, *zip(*runs, strict=True)))


def test_faults_are_found_soon_and_sized(tokenweir, engine):
    with (
        multiplying(engine.url, "temperature", 1.4) as hotter,
        dropping(engine.url, "top_p", "presence_penalty", "repetition_penalty", "repeat_penalty") as bare,
    ):
        runs = [(hotter.url, "--temperature 0.7 --tokens 500")] * FAULTY_RUNS
        runs += [(bare.url, "--temperature 0.7 --top-p 0.8 --tokens 100")] * FAULTY_RUNS
        runs += [
            (bare.url, f"--tokens 100 --{it}") for it in ["presence-penalty 1.5", "repetition-penalty 1.1"]
        ]
        results = measure(tokenweir, runs)
    assert [result["verdict"] for result in results] == ["differs"] * len(runs)


def test_honest_runs_raise_no_alarm_and_3000_tokens_give_the_temperature(tokenweir, engine):
    with multiplying(engine.url, "temperature", 1.4) as hotter:
        runs = [(hotter.url, "--temperature 0.7 --tokens 3000")]
        runs += [(engine.url, HONEST[run % len(HONEST)]) for run in range(HONEST_RUNS)]
        long, *honest = measure(tokenweir, runs)
    assert "differs" not in [result["verdict"] for result in honest]
    assert long["temperature"]["measured"] == pytest.approx(0.98, abs=0.05)
