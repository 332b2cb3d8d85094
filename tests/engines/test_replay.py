"""Random seeds and replays on each real engine, and a mirror from vLLM onto a vLLM with other weights."""

import json
import subprocess

import pytest

from engine import running
from gateway import eventually, gateway
from test_weights import load_with

CHAT = "/v1/chat/completions"
SEEDED = "[models.smollm2]\ndefault.seed = 'random'\n[audit.content]"
STORY = {"model": "smollm2", "messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 12}
SUBJECTS = ["a weir", "a cat", "the moon", "a train", "rain", "a king"]


def command(tokenweir, weir, *args):
    done = subprocess.run(
        [tokenweir, *args, "--dir", "audit"],
        cwd=weir.audit.parent,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()] if args[0] == "replay" else done.stdout


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
def test_an_unseeded_request_replays_to_the_same_answer(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    with gateway(tokenweir, [engine], SEEDED) as weir:
        seeds = set()
        for stream in [False, True] * 2:
            _, record = weir.post(CHAT, STORY | {"temperature": 1.3, "stream": stream})
            [ran] = engine.sampled()
            seed = ran["params"]["sampling_seed" if name == "sglang" else "seed"]
            assert (record["sampling"], record["params"]["seed"]["effective"]) == ("seeded", seed)
            seeds.add(seed)
        eventually(lambda: len(weir.entries("content")) == 4)
        replays = command(tokenweir, weir, "replay", record["id"], "--json")
        replays += command(tokenweir, weir, "replay", "--against", engine.url, "--json")
        engine.sampled()
    assert [replay["verdict"] for replay in replays] == ["same"] * 5
    # Equal answers would prove nothing if every seed gave the same one.
    assert len(seeds) == 4 and len({replay["replayed"] for replay in replays}) > 1


def test_a_mirror_onto_other_weights_shows_in_the_report(tokenweir, vllm, tmp_path):
    env = load_with("vllm", "4", tmp_path) | {"ENGINE_FAST": "1"}
    with running("vllm", tmp_path, env=env) as other:
        mirrors = f"""
[pools.q]
backends = ["{other.url}"]
[models.smollm2]
pool = "p"
[mirrors.quantized]
pool = "q"
[mirrors.same]
force.max_tokens = 25
"""
        with gateway(tokenweir, [vllm], mirrors) as weir:
            for number, subject in enumerate(SUBJECTS, 1):
                messages = [{"role": "user", "content": f"Say one short sentence about {subject}."}]
                asked = {"messages": messages, "temperature": 0, "max_tokens": 24, "stop": [".", ","]}
                weir.post(CHAT, STORY | asked)
                eventually(lambda number=number: len(weir.entries("request")) == 3 * number)
            print(command(tokenweir, weir, "report", "quantized"))
            quantized, same = (
                json.loads(command(tokenweir, weir, "report", name, "--json"))
                for name in ("quantized", "same")
            )
        assert len(other.sampled()) == len(SUBJECTS)
    vllm.sampled()
    print(quantized["greedy"], same["greedy"])
    assert quantized["greedy"]["pairs"] == same["greedy"]["pairs"] == len(SUBJECTS)
    assert quantized["greedy"]["same_answer"] <= len(SUBJECTS) / 2 < same["greedy"]["same_answer"]
