"""The gateway's own measurements, of real engines behind a hop that passes the info routes untouched."""

import dataclasses
import json
import subprocess

import pytest

from dropping_proxy import multiplying, rewriting
from engine import running
from gateway import eventually, gateway

# This switches off the defaults of the engines' tuned models.
MEASURED = """measure = true

[models.smollm2]
default = { temperature = 0.7, top_p = 1, top_k = 0, min_p = 0, repetition_penalty = 1 }
"""
EXPERIMENT = """
[experiments.nucleus]
unit = ["header:x-user-id"]
arms.narrow.force = { top_p = 0.8 }
arms.wide.force = { top_p = 1 }
"""
ASK = {"model": "smollm2", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}

each_engine = pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])


def first_measurement(weir, arm=None):
    def measurements():
        lines = [line for line in weir.entries("measurement") if "sampler" in line]
        return [line for line in lines if arm is None or arm in [it["arm"] for it in line.get("arms", [])]]

    sampler = eventually(measurements)[0]["sampler"]
    print(json.dumps(sampler))
    return sampler


@each_engine
def test_a_multiplied_temperature_is_found(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    with (
        multiplying(engine.url, "temperature", 1.4) as hop,
        gateway(tokenweir, [dataclasses.replace(engine, url=hop.url)], MEASURED) as weir,
    ):
        sampler = first_measurement(weir)
        assert sampler["verdict"] == "differs" and "temperature" in sampler["differing"]
        # It takes about 175 on average, and the draws are random. sampler_figures.py gives the spread.
        assert sampler["found_after"] <= 800
        assert sampler["temperature"]["low"] > 0.7
        assert sampler["logprobs"] == ("after_temperature" if name == "sglang" else "raw")
        eventually(lambda: "sampler_differs" in weir.findings())
        assert "bypass" not in weir.findings()
        assert weir.entries("request") == []
    assert 0.98 in [pytest.approx(entry["params"]["temperature"]) for entry in engine.sampled()]


@each_engine
def test_an_arms_lost_top_p_is_found_and_invalidates_its_report(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    with (
        # Without the field, these models' own top_p would run.
        rewriting(engine.url, lambda body: body | {"top_p": 1}) as hop,
        gateway(tokenweir, [dataclasses.replace(engine, url=hop.url)], MEASURED + EXPERIMENT) as weir,
    ):
        for unit in range(12):
            weir.post("/v1/chat/completions", ASK, {"x-user-id": f"u{unit}"})
        sampler = first_measurement(weir, "narrow")
        assert sampler["verdict"] == "differs" and "top_p" in sampler["differing"]
        # It takes about 25 on average, and the draws are random.
        assert sampler["found_after"] <= 200

        command = [tokenweir, "report", "nucleus", "--dir", weir.audit, "--json"]
        validity = json.loads(subprocess.run(command, capture_output=True, timeout=60).stdout)["validity"]
        assert validity["verdict"] == "invalid"
        assert "sampler_differs" in json.dumps(validity["problems"])
    engine.sampled()


def test_llamacpp_with_the_temperature_before_its_filters_raises_no_alarm(tokenweir, tmp_path):
    with (
        running("llamacpp", tmp_path, ["--samplers", "penalties;temperature;top_k;top_p;min_p"]) as engine,
        gateway(tokenweir, [engine], MEASURED.replace("top_p = 1", "top_p = 0.9")) as weir,
    ):
        sampler = first_measurement(weir)
        assert sampler["verdict"] != "differs" and sampler["tokens"] >= 400
