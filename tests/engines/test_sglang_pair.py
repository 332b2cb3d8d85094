"""Two real SGLangs that move their KV cache with NIXL, and differ only in their sampling defaults."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from engine import NIXL_ON_LOOPBACK, free_port, running
from gateway import counter, eventually, gateway, get
from test_differential import routes_of, run_differential

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Name a river, and say where it rises."}]
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def worker(role, model, folder):
    args = [
        "--disaggregation-mode",
        role,
        "--disaggregation-transfer-backend",
        "nixl",
        "--enable-cache-report",
    ]
    args += ["--disaggregation-bootstrap-port", str(free_port())]
    # The default keeps retracted requests in pinned memory, which needs a GPU.
    args += ["--disaggregation-decode-retraction-backup", "cpu_tensor"] * (role == "decode")
    return running("sglang", folder, args, NIXL_ON_LOOPBACK | {"SGLANG_MODEL": model})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    workers = [worker("prefill", "plain", folder), worker("decode", "tuned", folder)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as starters:
        yield list(starters.map(stack.enter_context, workers))


def pools(pair):
    prefill, decode = pair
    own = f"generation_config = '{decode.generation_config}'\nprefill = 'pre'\n"
    return f"{own}[pools.pre]\nbackends = ['{prefill.url}']\n"


def test_both_workers_sample_with_the_recorded_values_on_each_route(tokenweir, pair):
    prefill, decode = pair
    with gateway(tokenweir, [decode], pools(pair)) as weir:
        prefill.sampled()
        names = ("sglang:prompt_tokens_total", "sglang:cached_tokens_total")
        before = [
            counter(prefill.url, name) if name + "{" in get(f"{prefill.url}/metrics") else 0 for name in names
        ]
        for stream in (False, True):
            for path, body in [
                (CHAT, {"messages": ASK, "max_tokens": 3, "min_tokens": 3}),
                (CHAT, {"messages": ASK, "max_tokens": 1}),
                ("/v1/messages", {"messages": ASK, "max_tokens": 3}),
                ("/v1/completions", {"prompt": "The river rose in", "max_tokens": 3}),
                ("/v1/responses", {"input": "Name a river.", "max_output_tokens": 3}),
                ("/generate", {"text": "The weir held it", "sampling_params": {"max_new_tokens": 3}}),
            ]:
                _, record = weir.post(path, body | {"model": "smollm2", "stream": stream})
                assert (record["outcome"], record["prefill"].get("backend")) == ("ok", prefill.url), record
                assert record["usage"]["completion_tokens"] <= record["params"]["max_tokens"]["effective"]
                [first], [second] = prefill.sampled(), decode.sampled()
                stated = [name for name in SAMPLING if "effective" in record["params"][name]]
                # This route cannot be sent the other two.
                assert len(stated) == (3 if path == "/v1/messages" else 5), record["params"]
                for name in stated:
                    assert first["params"][name] == second["params"][name], (path, name)
                assert record["params"]["temperature"]["effective"] == pytest.approx(
                    first["params"]["temperature"]
                )
        ours = [counter(weir.admin, f"tokenweir_prefix_cache_{name}_total") for name in ("queries", "hits")]
        assert ours == [counter(prefill.url, name) - was for name, was in zip(names, before, strict=True)]
        moved = counter(prefill.url, "sglang:kv_transfer_total_mb_sum")
        print(f"\n{moved:.1f} MB moved; queries and hits {ours}")
        # The tuned model's file has values that SGLang never reads.
        assert moved > 1 and ours[1] > 0 and weir.findings() == {"dead_setting"}


def test_greedy_answers_and_the_prompts_logprobs_equal_the_undivided_ones(tokenweir, pair, sglang):
    greedy = {"temperature": 0, "repetition_penalty": 1}
    scored = {"max_tokens": 2, "echo": True, "logprobs": 1} | greedy
    generate = {"text": "One two three", "return_logprob": True, "logprob_start_len": 0}
    with gateway(tokenweir, pair[1:], pools(pair)) as weir, gateway(tokenweir, [sglang]) as whole:

        def both(path, body):
            return [json.loads(it.post(path, body | {"model": "smollm2"})[0]) for it in (weir, whole)]

        for river in ("Nile", "Rhine", "Amazon"):
            ours, theirs = both("/v1/completions", {"prompt": f"The {river} is", "max_tokens": 6} | greedy)
            assert ours["choices"][0]["text"] == theirs["choices"][0]["text"]
        ours, theirs = both("/v1/completions", {"prompt": ["a b c", "one, two,"]} | scored)
        for own, other in zip(ours["choices"], theirs["choices"], strict=True):
            assert own["logprobs"]["tokens"] == other["logprobs"]["tokens"]
        ours, theirs = both("/generate", generate | {"sampling_params": {"max_new_tokens": 2} | greedy})
        assert ours["meta_info"]["input_token_logprobs"] == theirs["meta_info"]["input_token_logprobs"] != []
        events, _ = weir.post(
            "/v1/completions", {"model": "smollm2", "prompt": "a b c", "stream": True} | scored
        )
        chunks = [json.loads(line[6:]) for line in events.splitlines() if line.startswith("data: {")]
        tokens = [token for it in chunks for token in (it["choices"][0]["logprobs"] or {}).get("tokens", [])]
        assert tokens[:3] == ["a", " b", " c"] and len(tokens) == 5, events


def test_the_record_says_what_reached_the_decode_workers_sampler(tokenweir, pair):
    run_differential(tokenweir, pair[1], pools(pair), routes_of("sglang"), requests=12)


def test_the_record_says_what_reached_the_prefill_workers_sampler(tokenweir, pair):
    prefill, decode = pair
    prefill.sampled()
    # It cuts its own limit, and with that the least length.
    unseen = ("max_tokens", "min_tokens")
    engine = replace(decode, sampled=prefill.sampled)
    run_differential(tokenweir, engine, pools(pair), routes_of("sglang"), unseen, requests=12)


def test_init_pairs_the_roles_and_check_tries_the_pair(tokenweir, pair, tmp_path):
    def run(*args):
        return subprocess.run([tokenweir, *args], cwd=tmp_path, capture_output=True, text=True, timeout=300)

    run("init", "--backend", *[worker.url for worker in pair])
    assert 'prefill = "smollm2-prefill"' in (tmp_path / "gateway.toml").read_text()
    checked = run("check", "--config", "gateway.toml", "--live").stdout
    assert "was answered" in checked and "set the pool's generation_config" in checked, checked


def test_killing_either_worker_hangs_nobody(tokenweir, pair):
    """It ends the pair, and so comes last. The first answer is under way when its prefill worker dies."""
    prefill, decode = pair
    long = {"model": "smollm2", "messages": ASK, "max_tokens": 2000, "ignore_eos": True}
    with gateway(tokenweir, [decode], pools(pair)) as weir, ThreadPoolExecutor() as clients:

        def in_flight(pool):
            lines = get(f"{weir.admin}/metrics").splitlines()
            return next(
                float(it.split()[-1])
                for it in lines
                if "requests_in_flight{" in it and f'pool="{pool}"' in it
            )

        running = clients.submit(weir.post, CHAT, long)
        eventually(lambda: in_flight("p") == 1 and prefill.sampled())
        eventually(lambda: in_flight("pre") == 0)
        slow = long | {"messages": [{"role": "user", "content": "river " * 1500}]}
        cut = [clients.submit(weir.post, CHAT, slow | {"stream": stream}) for stream in (False, True)]
        eventually(lambda: in_flight("pre") > 0)
        prefill.kill()
        assert {reply.result(timeout=60)[1]["status"] for reply in cut} <= {502, 503}
        assert not running.done()
        decode.kill()
        assert running.result(timeout=60)[1]["status"] in (502, 503)
