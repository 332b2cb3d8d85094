"""An experiment from the clients' requests to its report, with the engines' samplers as witnesses."""

import itertools
import json
import subprocess
from collections import Counter

import pytest

from gateway import gateway

UNITS = 80
TEMPERATURES = {"cold": 0, "hot": 1.2}
EXPERIMENT = """
[models.smollm2]

[experiments.heat]
unit = ["header:x-user-id"]
arms.cold.force = { temperature = 0 }
arms.hot.force = { temperature = 1.2 }
"""
ASK = {"model": "smollm2", "prompt": "Yesterday my", "temperature": 1.0, "max_tokens": 4}


def temperature_of(engine, params):
    # SGLang's scheduler holds temperature 0 as temperature 1 with top_k 1.
    if engine.name == "sglang" and (params["temperature"], params["top_k"]) == (1, 1):
        return 0
    return params["temperature"]


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_arms_beat_the_clients_and_the_cold_one_repeats_itself(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    declared = f"generation_config = '{engine.generation_config}'" if engine.generation_config else ""
    answers = {arm: [] for arm in TEMPERATURES}
    with gateway(tokenweir, [engine], declared + EXPERIMENT) as weir:
        for unit in range(UNITS):
            stream = unit % 2 == 1
            text, record = weir.post("/v1/completions", ASK | {"stream": stream}, {"x-user-id": f"u{unit}"})
            arm, temperature = record["experiments"]["heat"]["arm"], record["params"]["temperature"]
            [ran] = engine.sampled()
            assert temperature_of(engine, ran["params"]) == pytest.approx(TEMPERATURES[arm])
            assert (temperature["requested"], temperature["effective"]) == (1.0, TEMPERATURES[arm])
            parts = [line.removeprefix("data: ") for line in text.splitlines() if "{" in line]
            answers[arm].append("".join(json.loads(part)["choices"][0]["text"] for part in parts))

        def report(*args):
            command = [tokenweir, "report", "heat", "--dir", weir.audit, "--baseline", "hot", *args]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert (done.returncode, done.stderr) == (0, ""), done.stdout
            return done.stdout

        print(report(), {arm: Counter(texts).most_common(3) for arm, texts in answers.items()})
        result = json.loads(report("--json"))
        # The tuned model has defaults that SGLang does not use on chat.
        assert weir.findings() == ({"dead_setting"} if name == "sglang" else set())

    assert (result["validity"]["verdict"], result["validity"]["problems"]) == ("valid", [])
    [same] = [metric for metric in result["metrics"] if metric["name"] == "same_answer"]
    arms = {arm["arm"]: arm for arm in same["arms"]}
    assert arms["cold"]["difference"]["finding"] == "higher"
    for arm, texts in answers.items():
        repeats = [this == last for last, this in itertools.pairwise(texts)]
        assert arms[arm]["units"] == len(repeats) >= 30
        assert arms[arm]["mean"] == pytest.approx(sum(repeats) / len(repeats))
