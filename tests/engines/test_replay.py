"""Random seeds and replays on each real engine, and a mirror from vLLM onto a vLLM with other weights."""

import json
import subprocess
import urllib.request

import pytest

from engine import running
from gateway import eventually, gateway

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
    # A cached prompt gives slightly other logits than a fresh one, so all runs must find it cached.
    warm_up = urllib.request.Request(
        engine.url + CHAT, json.dumps(STORY).encode(), {"content-type": "application/json"}
    )
    urllib.request.urlopen(warm_up, timeout=600).close()
    declared = f"generation_config = '{engine.generation_config}'\n" if engine.generation_config else ""
    with gateway(tokenweir, [engine], declared + SEEDED) as weir:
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
    # The fast engine has random weights, under the same name.
    with running("vllm", tmp_path, env={"ENGINE_FAST": "1"}) as other:
        mirrors = f"""
[pools.q]
backends = ["{other.url}"]
[models.smollm2]
pool = "p"
[mirrors.swapped]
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
            print(command(tokenweir, weir, "report", "swapped"))
            swapped, same = (
                json.loads(command(tokenweir, weir, "report", name, "--json")) for name in ("swapped", "same")
            )
    vllm.sampled()
    print(swapped["greedy"], same["greedy"])
    assert swapped["greedy"]["pairs"] == same["greedy"]["pairs"] == len(SUBJECTS)
    assert swapped["greedy"]["same_answer"] <= len(SUBJECTS) / 2 < same["greedy"]["same_answer"]
