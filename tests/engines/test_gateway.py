"""The gateway's main job, with the official clients, real engines and a real Prometheus."""

import json
import random
import urllib.parse
import urllib.request
from collections import Counter

import anthropic
import openai
import pytest

from engine import running
from gateway import counter, eventually, gateway
from prometheus import prometheus
from test_probe import CORE, LLAMACPP_IGNORES, check_verdicts, repeated

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "What is the capital of France?"}]
FORCE = "[models.chat]\nserved_as = 'smollm2'\nforce = { temperature = 0.2 }"
FORCED = {
    "requested": 0.9,
    "sent": 0.2,
    "effective": 0.2,
    "source": "model",
    "action": "forced",
    "evidence": "sent",
}
HIT_RATIO = (
    "sum(rate(tokenweir_prefix_cache_hits_total[5m])) / sum(rate(tokenweir_prefix_cache_queries_total[5m]))"
)


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
def test_a_forced_temperature_beats_the_openai_clients(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    with gateway(tokenweir, [engine], FORCE) as weir:
        client = openai.OpenAI(base_url=f"{weir.url}/v1", api_key="none", max_retries=0)
        assert [model.id for model in client.models.list()] == ["chat"]
        routes = [(client.chat.completions, {"messages": ASK}), (client.completions, {"prompt": "Paris is"})]
        for (route, prompt), stream in [(route, stream) for route in routes for stream in (False, True)]:
            raw = route.with_raw_response.create(
                model="chat", temperature=0.9, max_tokens=3, stream=stream, **prompt
            )
            # A usage event that the client did not ask for would have no choice.
            assert all(part.choices for part in (list(raw.parse()) if stream else [raw.parse()]))
            record = weir.record(raw.headers["x-tokenweir-id"])
            [ran] = engine.sampled()
            assert ran["params"]["temperature"] == pytest.approx(0.2)
            assert (record["params"]["temperature"], record["outcome"]) == (FORCED, "ok")
            assert record["usage"]["completion_tokens"] == 3 and "cached_tokens" in record["usage"]
        with pytest.raises(openai.BadRequestError, match="model must be a string"):
            client.chat.completions.create(model=7, messages=ASK)
        assert engine.sampled() == []


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
def test_the_anthropic_client_works_through_messages(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    with gateway(tokenweir, [engine], FORCE) as weir:
        messages = anthropic.Anthropic(base_url=weir.url, api_key="none", max_retries=0).messages
        ask = {"model": "chat", "messages": ASK, "max_tokens": 4, "extra_body": {"temperature": 0.9}}
        whole = messages.create(**ask)
        assert [entry["params"]["temperature"] for entry in engine.sampled()] == [pytest.approx(0.2)]
        with messages.stream(**ask) as stream:
            streamed = stream.get_final_message()
            record = weir.record(stream.response.headers["x-tokenweir-id"])
        assert [entry["params"]["temperature"] for entry in engine.sampled()] == [pytest.approx(0.2)]
        assert whole.content[0].text and streamed.content[0].text
        assert (record["params"]["temperature"], record["outcome"]) == (FORCED, "ok")
        assert (
            record["usage"]["prompt_tokens"] == messages.count_tokens(model="chat", messages=ASK).input_tokens
        )
        with pytest.raises(anthropic.NotFoundError, match="use chat"):
            messages.create(**ask | {"model": "other"})


def test_the_hit_ratio_comes_out_of_prometheus(tokenweir, vllm, tmp_path):
    with (
        gateway(tokenweir, [vllm]) as weir,
        prometheus([weir.admin], tmp_path) as server,
    ):

        def counters():
            sources = [(weir.admin, "tokenweir_"), (vllm.url, "vllm:")]
            return [
                counter(url, f"{prefix}prefix_cache_{name}_total")
                for url, prefix in sources
                for name in ("queries", "hits")
            ]

        eventually(lambda: server.value("sum(tokenweir_prefix_cache_queries_total)") == 0)
        before = counters()
        for last in range(5):
            prompt = [*range(3000, 3160), 100 + last]
            body = {"prompt": prompt, "max_tokens": 16, "ignore_eos": True, "stream": last % 2 == 1}
            assert weir.post("/v1/completions", body)[1]["usage"]["completion_tokens"] == 16
        assert [now - then for now, then in zip(counters(), before, strict=True)] == [805, 640, 805, 640]
        eventually(lambda: server.value("sum(tokenweir_prefix_cache_queries_total)") == 805)
        assert round(server.value(HIT_RATIO), 3) == 0.795


def test_forty_conversations_spread_and_return_to_their_caches(tokenweir, vllm, sglang):
    system = {
        "role": "system",
        "content": "You keep the sluices of an old weir, and answer in few words. " * 24,
    }
    chats = [
        [system, {"role": "user", "content": f"{n}: tell me about gate {n} of the weir."}] for n in range(40)
    ]
    with gateway(tokenweir, [vllm, sglang]) as weir:
        firsts = []
        for chat in chats:
            text, record = weir.post(CHAT, {"model": "smollm2", "messages": chat, "max_tokens": 1})
            firsts.append(record)
            chat += [
                {"role": "assistant", "content": json.loads(text)["choices"][0]["message"]["content"]},
                *ASK,
            ]
        spread = Counter(record["backend"] for record in firsts)
        print(spread)
        assert min(spread[vllm.url], spread[sglang.url]) >= 18
        for chat, first in random.Random(1).sample(list(zip(chats, firsts, strict=True)), len(chats)):
            _, second = weir.post(CHAT, {"model": "smollm2", "messages": chat, "max_tokens": 1})
            assert second["backend"] == first["backend"]
            # vLLM caches whole blocks of 16.
            assert second["usage"]["cached_tokens"] > first["usage"]["prompt_tokens"] - 16


def test_a_reply_is_the_same_through_the_gateway(tokenweir, sglang):
    body = {"rid": "same", "prompt": "Paris is", "max_tokens": 3, "temperature": 0, "model": "smollm2"}
    request = urllib.request.Request(
        f"{sglang.url}/v1/completions", json.dumps(body).encode(), {"content-type": "application/json"}
    )
    with gateway(tokenweir, [sglang]) as weir:
        weir.post("/v1/completions", body)
        with urllib.request.urlopen(request, timeout=60) as reply:
            direct = reply.read().decode()
        through, _ = weir.post("/v1/completions", body)
    assert through.replace(str(json.loads(through)["created"]), str(json.loads(direct)["created"])) == direct


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_limit_of_ours_is_made_to_fit(tokenweir, request, name):
    engine = request.getfixturevalue(name)
    stops = [" ", "e", "a", "i"]
    asks = {CHAT: {"messages": ASK, "stop": stops}, "/v1/completions": {"prompt": "Paris is", "stop": stops}}
    asks |= {
        "/v1/responses": {"input": "Hi", "stop": stops},
        "/v1/messages": {"messages": ASK, "stop_sequences": stops},
    }
    with gateway(tokenweir, [engine], "[models.smollm2]\ndefault = { max_tokens = 50000 }") as weir:
        for path, stream in [(path, stream) for path in asks for stream in (False, True)]:
            text, record = weir.post(path, {"model": "smollm2", "stream": stream, **asks[path]})
            assert (record["outcome"], record["route"]["attempts"]) == ("ok", 1 if name == "vllm" else 2), (
                text
            )
            assert [warning["code"] for warning in record["warnings"]] == ["limit_lowered"]
            [ran] = [entry["params"] for entry in engine.sampled()]
            assert record["params"]["max_tokens"]["effective"] == ran.get(
                "max_tokens", ran.get("max_new_tokens")
            )


def test_the_thinking_switch_reaches_the_template(tokenweir, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[-1].content }} thinking={{ enable_thinking | default('unset') }}")
    args = ["--jinja", "--chat-template-file", str(template)]
    with (
        running("llamacpp", tmp_path, args) as engine,
        gateway(tokenweir, [engine], "[models.smollm2]\npreset = 'qwen3'") as weir,
    ):
        for text, effort, thinks, temperature in [
            ("Hi", None, True, 0.6),
            ("Hi", "none", False, 0.7),
            ("Hi /no_think", None, False, 0.7),
        ]:
            weir.post(
                CHAT,
                {
                    "messages": [{"role": "user", "content": text}],
                    "reasoning_effort": effort,
                    "max_tokens": 1,
                },
            )
            [ran] = engine.sampled()
            assert ran["prompt"].lower().endswith(f"thinking={thinks}".lower())
            assert ran["params"]["temperature"] == pytest.approx(temperature)


@repeated
def test_llamacpp_honours_repetition_penalty_through_the_gateway(tokenweir, llamacpp, run):
    with gateway(tokenweir, [llamacpp]) as weir:
        check_verdicts(tokenweir, weir.url, ignored=LLAMACPP_IGNORES - {"repetition_penalty"}, decided=CORE)
