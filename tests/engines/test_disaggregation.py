"""Two real vLLMs that move their KV cache with NIXL, over TCP on loopback."""

import contextlib
import json
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import NIXL_ON_LOOPBACK, free_port, running
from gateway import counter, eventually, gateway, get
from test_differential import routes_of, run_differential

CHAT = "/v1/chat/completions"
PAIR = "prefill = 'pre'\nprefill_min_tokens = 16\n[pools.pre]\nbackends = ['{}']\n"


def worker(role, folder):
    connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    args = [
        "--kv-transfer-config",
        json.dumps(connector),
        "--enable-prompt-tokens-details",
        "--enable-scale-out",
    ]
    channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return running("vllm", folder, args, NIXL_ON_LOOPBACK | channel | {"VLLM_SERVER_DEV_MODE": "1"})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(worker(role, folder)) for role in ("kv_producer", "kv_consumer")]
        for it in workers:
            # Its first answer takes so long that the gateway would suspect a restart, and state no defaults.
            get(f"{it.url}/server_info?config_format=json")
        yield workers


def text(number):
    """It is short, because the gateway gives up on a worker that one step keeps silent for 6 s."""
    return f"Chapter {number}. " + "The river rose in spring and the weir held it back. " * 2 + "Then"


def asking(number, **fields):
    return {"model": "smollm2", "messages": [{"role": "user", "content": text(number)}], **fields}


def moved(decode):
    return counter(decode.url, "vllm:nixl_bytes_transferred_sum")


def test_the_cache_moves_on_each_route_and_the_record_has_the_decode_workers_values(tokenweir, pair):
    prefill, decode = pair
    rules = "[models.smollm2]\nforce.temperature = 0.4"
    with gateway(tokenweir, [decode], PAIR.format(prefill.url) + rules) as weir:
        prefill.sampled()
        theirs = [counter(prefill.url, f"vllm:prefix_cache_{name}_total") for name in ("queries", "hits")]
        for stream in (False, True):
            n = 10 * stream
            for path, body in [
                (CHAT, asking(n, max_completion_tokens=5, min_tokens=3)),
                ("/v1/messages", asking(n + 1, max_tokens=5)),
                ("/v1/completions", {"model": "smollm2", "prompt": text(n + 2), "max_tokens": 5}),
                ("/v1/responses", {"model": "smollm2", "input": text(n + 3), "max_output_tokens": 5}),
                (
                    "/inference/v1/generate",
                    {"token_ids": [500 + n] * 50, "sampling_params": {"max_tokens": 5}},
                ),
            ]:
                before = moved(decode)
                _, record = weir.post(path, body | {"stream": stream})
                assert (record["outcome"], record["prefill"].get("backend")) == ("ok", prefill.url), record[
                    "prefill"
                ]
                [first], [second] = prefill.sampled(), decode.sampled()
                assert (first["params"]["max_tokens"], second["params"]["max_tokens"]) == (1, 5)
                assert second["cached_tokens"] == second["prompt_tokens"] - 1
                for name in (
                    "temperature",
                    "top_p",
                    "min_p",
                    "repetition_penalty",
                    "max_tokens",
                    "n",
                    "seed",
                ):
                    assert record["params"][name]["effective"] == pytest.approx(second["params"][name]), name
                eventually(lambda before=before: moved(decode) > before)
        print(f"\n{moved(decode) / 1e6:.1f} MB moved")
        for name, before in zip(("queries", "hits"), theirs, strict=True):
            ours = counter(weir.admin, f"tokenweir_prefix_cache_{name}_total")
            print(name, ours)
            assert 0 < ours == counter(prefill.url, f"vllm:prefix_cache_{name}_total") - before
        assert weir.findings() == set()
        eventually(lambda: counter(prefill.url, "vllm:kv_cache_usage_perc") == 0)


def test_greedy_answers_equal_the_undivided_ones(tokenweir, pair):
    prefill, decode = pair
    with gateway(tokenweir, [decode], PAIR.format(prefill.url)) as weir:
        for number in range(20, 24):
            body = asking(number, temperature=0, max_tokens=10)
            reply, record = weir.post(CHAT, body | {"cache_salt": f"divided {number}"})
            assert record["prefill"]["backend"] == prefill.url
            alone = json.dumps(body | {"cache_salt": f"alone {number}"}).encode()
            request = urllib.request.Request(decode.url + CHAT, alone, {"content-type": "application/json"})
            with urllib.request.urlopen(request, timeout=600) as undivided:
                assert (
                    json.loads(reply)["choices"][0]["message"]
                    == json.load(undivided)["choices"][0]["message"]
                )


def test_the_record_says_what_reached_the_decode_workers_sampler(tokenweir, pair):
    prefill, decode = pair
    before = len(prefill.sampled())
    pool = PAIR.format(prefill.url).replace("= 16", "= 1")
    tally = run_differential(tokenweir, decode, pool, routes_of("vllm"), requests=10, fresh_prompts=True)
    assert len(prefill.sampled()) - before >= tally["ok"] / 2


def test_init_pairs_the_roles_and_check_tries_the_pair(tokenweir, pair, tmp_path):
    def run(*args):
        return subprocess.run([tokenweir, *args], cwd=tmp_path, capture_output=True, text=True, timeout=300)

    run("init", "--backend", *[worker.url for worker in pair])
    assert 'prefill = "smollm2-prefill"' in (tmp_path / "gateway.toml").read_text()
    before, checked = moved(pair[1]), run("check", "--config", "gateway.toml", "--live")
    assert checked.returncode == 0 and "was answered" in checked.stdout, checked.stdout
    eventually(lambda: moved(pair[1]) > before)


def test_killing_either_worker_hangs_nobody(tokenweir, pair):
    """It ends the pair, and so comes last."""
    prefill, decode = pair

    def outcomes(victim, pool, numbers, tokens):
        def is_at_work():
            lines = get(f"{weir.admin}/metrics").splitlines()
            return any(
                "requests_in_flight" in it and f'pool="{pool}"' in it and it[-2:] != " 0" for it in lines
            )

        with ThreadPoolExecutor() as clients:
            bodies = [asking(n, max_tokens=tokens, ignore_eos=True, stream=n % 2 == 1) for n in numbers]
            replies = [clients.submit(weir.post, CHAT, body) for body in bodies]
            eventually(is_at_work)
            victim.kill()
            for reply in replies:
                reply.exception(timeout=120)
        records = eventually(lambda: len(all := weir.entries("request")) == numbers.stop - 30 and all)
        return [record["outcome"] for record in records[numbers.start - 30 :]]

    with gateway(tokenweir, [decode], PAIR.format(prefill.url)) as weir:
        without_prefill = outcomes(prefill, "pre", range(30, 34), tokens=12)
        # These replies are too long to end before the kill.
        without_decode = outcomes(decode, "p", range(34, 38), tokens=400)
    print(f"\nprefill worker killed: {without_prefill}; decode worker killed: {without_decode}")
    assert "ok" in without_prefill
    assert "ok" not in without_decode
