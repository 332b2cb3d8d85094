"""llama.cpp's own ways round a rule: server flags, adapters, nulls and the chat route's inner fields."""

import json
import subprocess
from pathlib import Path

import pytest

from engine import CACHE, running
from gateway import gateway

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
CHAIN = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
STORY = {"prompt": "Once upon", "n_predict": 5}


def models(**rules):
    return "".join(f"[models.{name}]\nserved_as = 'smollm2'\n{text}\n" for name, text in rules.items())


def refusal(reply, record):
    assert record["outcome"] == "refused", reply
    return reply


def answer(weir, path, body):
    reply, record = weir.post(path, body)
    assert record["outcome"] == "ok", reply
    return json.loads(reply), record


@pytest.mark.parametrize(
    ("flags", "param", "value", "remedy"),
    [
        (["--mirostat", "2"], "top_k", 1, {"mirostat": 0}),
        (["--samplers", "top_p;temperature"], "top_k", 1, {"samplers": CHAIN}),
        (["--samplers", "top_k"], "temperature", 0, {"samplers": CHAIN}),
        (["--dynatemp-range", "3"], "temperature", 0, {"dynatemp_range": 0}),
        (["--xtc-probability", "0.5", "--xtc-threshold", "0.02"], "temperature", 0, {"xtc_probability": 0}),
    ],
    ids=["mirostat", "no-top-k", "no-temperature", "dynatemp", "xtc"],
)
def test_a_flag_that_makes_a_greedy_request_random(tokenweir, tmp_path, flags, param, value, remedy):
    config = models(free="", ruled=f"force = {{ {param} = {value} }}")
    with running("llamacpp", tmp_path, flags) as engine, gateway(tokenweir, [engine], config) as weir:

        def stories(fields):
            body = {"prompt": "My friend", "n_predict": 6, "temperature": 2, "cache_prompt": False} | fields
            answers = [answer(weir, "/completion", body | {"seed": seed}) for seed in range(3)]
            return {reply["content"] for reply, _ in answers}, answers[0][1]["params"][param]

        texts, stated = stories({"model": "free", param: value})
        assert len(texts) > 1 and "effective" not in stated

        message = refusal(*weir.post("/completion", STORY | {"model": "ruled"}))
        assert flags[0] in message and param in message

        texts, stated = stories({"model": "ruled", **remedy})
        assert len(texts) == 1 and stated["action"] == "forced"


def test_a_server_without_a_window_for_penalties(tokenweir, tmp_path):
    config = models(free="", ruled="force = { presence_penalty = 1 }", off="force = { presence_penalty = 0 }")
    with (
        running("llamacpp", tmp_path, ["--repeat-last-n", "0"]) as engine,
        gateway(tokenweir, [engine], config) as weir,
    ):
        body = {"prompt": "a a a a a a a a", "n_predict": 3, "temperature": 0}
        plain, _ = answer(weir, "/completion", body | {"model": "off"})
        body |= {"model": "free", "repeat_penalty": 9}
        idle, record = answer(weir, "/completion", body)
        assert idle["content"] == plain["content"]
        assert "effective" not in record["params"]["repetition_penalty"]
        acting, record = answer(weir, "/completion", body | {"repeat_last_n": 64})
        assert acting["content"] != plain["content"]
        assert record["params"]["repetition_penalty"]["effective"] == 9

        assert "--repeat-last-n" in refusal(*weir.post("/completion", body | {"model": "ruled"}))
        # The messages route does not copy the field that would put the window back.
        ask = {"model": "ruled", "messages": ASK, "max_tokens": 1, "repeat_last_n": 64}
        refusal(*weir.post("/v1/messages", ask))


def test_an_adapter_is_a_model_by_its_number_or_by_its_name(tokenweir, tmp_path):
    folder, adapter = CACHE / "llamacpp", tmp_path / "adapter.gguf"
    maker = Path(__file__).parent / "llamacpp/to_lora.py"
    subprocess.run([folder / "env/bin/python", maker, folder / "plain.gguf", adapter], check=True)
    config = '[models.smollm2]\n[models."smollm2:0"]\nclamp = { max_tokens = { max = 3 } }'
    lora = [{"id": 0, "scale": 1}]
    with (
        running("llamacpp", tmp_path, ["--lora-scaled", f"{adapter}:0"]) as engine,
        gateway(tokenweir, [engine], config) as weir,
    ):

        def run(path, body):
            _, record = answer(weir, path, {"temperature": 0, "max_tokens": 5, "cache_prompt": False} | body)
            [slot] = engine.sampled()
            applied = [entry for entry in slot["params"]["lora"] if entry["scale"]]
            return record["model"], applied, slot["params"]["max_tokens"], slot["generated"]

        for path, prompt in [
            ("/completion", {"prompt": "Once upon"}),
            ("/v1/completions", {"prompt": "Once upon"}),
            (CHAT, {"messages": ASK}),
            ("/v1/responses", {"input": "Hi"}),
        ]:
            *base, base_text = run(path, prompt | {"model": "smollm2"})
            by_number = run(path, prompt | {"model": "smollm2", "lora": lora})
            assert base == ["smollm2", [], 5]
            assert by_number[:3] == ("smollm2:0", lora, 3) and not base_text.startswith(by_number[3])
            assert run(path, prompt | {"model": "smollm2:0"}) == by_number

        # In each of these, the engine would run the base.
        refusal(*weir.post("/v1/messages", {"model": "smollm2:0", "messages": ASK, "max_tokens": 1}))
        refusal(*weir.post("/completion", STORY | {"model": "smollm2", "lora": [{"id": 7, "scale": 1}]}))
        assert engine.sampled() == []


def test_a_null_changes_nothing(tokenweir, llamacpp):
    with gateway(
        tokenweir, [llamacpp], models(free="", short="clamp = { max_tokens = { max = 3 } }")
    ) as weir:
        body = {"model": "short", "input": "Hi", "max_tokens": 2, "max_output_tokens": None}
        _, record = answer(weir, "/v1/responses", body)
        [slot] = llamacpp.sampled()
        assert slot["params"]["max_tokens"] == record["params"]["max_tokens"]["effective"] == 2

        story = STORY | {"model": "free", "temperature": 0}
        reply, record = answer(weir, "/completion", story | {"json_schema": SCHEMA, "grammar": None})
        assert reply["content"].startswith("{") and "effective" in record["params"]["structured_outputs"]
        reply, _ = answer(weir, "/completion", story | {"json_schema": None})
        assert reply["content"].startswith(" a time")


def test_fields_that_would_end_the_engines_process_are_refused(tokenweir, llamacpp):
    forced_text = {
        "json_schema": SCHEMA,
        "reasoning_budget_tokens": 0,
        "reasoning_budget_start_tag": "assistant",
        "reasoning_budget_end_tag": "not JSON",
    }
    with gateway(tokenweir, [llamacpp]) as weir:
        for fields, named in [({"mirostat": 3}, "mirostat"), (forced_text, "reasoning_budget_start_tag")]:
            assert named in refusal(*weir.post(CHAT, {"messages": ASK, "max_tokens": 5} | fields))


def test_a_rule_refuses_only_what_would_defeat_it(tokenweir, llamacpp):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    config = models(
        narrow="force = { top_p = 0.5, temperature = 0.5 }\nforbid = ['structured_outputs']",
        shaped="force = { structured_outputs = { json = { type = 'object' } } }",
        hasty="preset = 'qwen3'\nmode = 'non_thinking'",
    )
    prompts = {CHAT: {"messages": ASK}, "/v1/responses": {"input": "Hi"}, "/completion": {"prompt": "Hi"}}
    with gateway(tokenweir, [llamacpp], config) as weir:
        for model, path, field, obeying, defeating in [
            ("narrow", CHAT, "samplers", CHAIN, CHAIN[:-1]),
            ("narrow", CHAT, "min_keep", 1, 500),
            ("narrow", "/v1/responses", "extra_params", {}, {"temperature": 1.9}),
            ("shaped", CHAT, "tools", [], tools),
            ("shaped", "/completion", "generation_prompt", "", "{}"),
            ("shaped", "/v1/responses", "text", {}, {"format": {"type": "text"}}),
            ("hasty", CHAT, "messages", ASK, [*ASK, {"role": "assistant", "content": "<think>"}]),
            ("hasty", CHAT, "add_generation_prompt", True, False),
        ]:
            body = {"model": model, "max_tokens": 1, **prompts[path]}
            answer(weir, path, body | {field: obeying})
            assert field in refusal(*weir.post(path, body | {field: defeating}))

        body = {"model": "narrow", "max_tokens": 1}
        answer(weir, CHAT, body | {"messages": ASK, "tools": tools, "xtc_probability": 0.5})
        answer(weir, "/v1/responses", body | {"input": "Hi", "text": {"format": {"type": "text"}}})


def test_the_build_that_these_tests_run_counts_as_tested(tokenweir, llamacpp):
    with gateway(tokenweir, [llamacpp]) as weir:
        _, record = answer(weir, "/completion", STORY)
        assert record["engine"].startswith("llama_cpp@b") and "untested_version" not in weir.findings()


def test_an_echo_does_not_confirm_what_xtc_has_undone(tokenweir, llamacpp):
    with gateway(tokenweir, [llamacpp]) as weir:
        _, record = answer(weir, "/completion", STORY | {"temperature": 0, "xtc_probability": 0.5})
    stated = {name for name, param in record["params"].items() if "effective" in param}
    assert "seed" in stated and not stated & {"temperature", "top_p", "top_k", "min_p"}
