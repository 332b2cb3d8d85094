"""SGLang with two real LoRA adapters, a reasoning parser and a template that can think.

All are in one file because they share one start of the engine.
"""

import json
import subprocess
import urllib.request
from pathlib import Path

import pytest

from engine import CACHE, running
from gateway import PATIENCE_SECONDS, gateway, get

HERE = Path(__file__).parent
CHAT, RESPONSES, MESSAGES, NATIVE = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/generate"
PROMPT = "The capital of France is"
TURNS = [{"role": "user", "content": PROMPT}]
ASKS = {
    CHAT: {"messages": TURNS, "temperature": 0, "max_tokens": 4},
    "/v1/completions": {"prompt": PROMPT, "temperature": 0, "max_tokens": 4},
    MESSAGES: {"messages": TURNS, "temperature": 0, "max_tokens": 4},
    NATIVE: {"text": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 4}},
    RESPONSES: {"input": PROMPT, "temperature": 0, "max_output_tokens": 4},
}
WITH_ADAPTERS = [path for path in ASKS if path != RESPONSES]
WITH_LORA_PATH = [path for path in WITH_ADAPTERS if path != MESSAGES]
SWITCH = "[models.smollm2]\nswitch = { keys = ['enable_thinking'], default = 'thinking' }\n"
OPEN, CLOSED = "<think>\n", "</think>\n\n"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang-adapters")
    for seed, name in enumerate("ab", 1):
        command = [CACHE / "sglang/env/bin/python", HERE / "tiny_lora.py", folder / name, str(seed)]
        subprocess.run(command, check=True, timeout=PATIENCE_SECONDS)
    args = [
        "--enable-lora",
        "--lora-backend",
        "torch_native",
        "--lora-paths",
        f"a={folder}/a",
        f"b={folder}/b",
    ]
    args += ["--reasoning-parser", "qwen3", "--chat-template", str(HERE.absolute() / "sglang/thinking.jinja")]
    args += ["--trust-request-chat-template", "--default-chat-template-kwargs", '{"reasoning_effort": "low"}']
    # Without the cache, equal requests do equal arithmetic, and so give equal text.
    with running("sglang", folder, [*args, "--disable-radix-cache"]) as started:
        yield started


def direct(engine, path, body):
    """The engine's own reply, with no gateway."""
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(engine.url + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as reply:
        return json.load(reply)


def adapter_ids(engine):
    loaded = json.loads(get(f"{engine.url}/server_info"))["lora_paths"]
    return {adapter["lora_name"]: adapter["lora_id"] for adapter in loaded}


def adapters_run(engine):
    """The adapter of each sequence that the scheduler has taken since the last look. None is the base."""
    names = {None: None} | {lora_id: name for name, lora_id in adapter_ids(engine).items()}
    return [names[entry["lora_id"]] for entry in engine.sampled()]


def prompt_end(engine):
    [ran] = engine.sampled()
    return direct(engine, "/detokenize", {"tokens": ran["prompt_end"], "skip_special_tokens": False})["text"]


def output_of(text):
    reply = json.loads(text)
    return json.dumps(reply.get("choices") or reply.get("content") or reply["text"])


def refusal(engine, record):
    assert engine.sampled() == []
    return record["status"], record["error"]["code"]


@pytest.mark.parametrize("path", WITH_ADAPTERS)
def test_the_named_adapter_runs(tokenweir, engine, path):
    outputs = set()
    with gateway(tokenweir, [engine]) as weir:
        for model, adapter in [("smollm2", None), ("smollm2:a", "a"), ("smollm2:b", "b")]:
            text, record = weir.post(path, ASKS[path] | {"model": model})
            assert (record["outcome"], record["served_model"]) == ("ok", model), text
            assert adapters_run(engine) == [adapter]
            outputs.add(output_of(text))
    assert len(outputs) == 3, outputs


def test_a_name_that_would_run_the_base_is_refused(tokenweir, engine):
    for path, model, expected in [
        (RESPONSES, "smollm2:a", (400, "undeliverable")),
        (CHAT, "a", (404, "unknown_model")),
    ]:
        body = ASKS[path] | {"model": model}
        direct(engine, path, body)
        assert adapters_run(engine) == [None]
        with gateway(tokenweir, [engine]) as weir:
            assert refusal(engine, weir.post(path, body)[1]) == expected


@pytest.mark.parametrize("path", WITH_LORA_PATH)
def test_lora_path_is_a_model_name_for_rules_and_the_record(tokenweir, engine, path):
    config = "[models.smollm2]\n[models.'smollm2:b']\nclamp = { max_tokens = { max = 2 } }"
    with gateway(tokenweir, [engine], config) as weir:
        for adapter, limit in [("a", 4), ("b", 2)]:
            text, record = weir.post(path, ASKS[path] | {"model": "smollm2", "lora_path": adapter})
            assert (record["outcome"], record["served_model"]) == ("ok", f"smollm2:{adapter}"), text
            [ran] = engine.sampled()
            assert (ran["lora_id"], ran["params"]["max_new_tokens"]) == (adapter_ids(engine)[adapter], limit)


def test_a_key_reaches_no_other_adapter(tokenweir, engine, monkeypatch):
    secret = "a-secret-for-adapter-a-only"
    monkeypatch.setenv("ONLY_A", secret)
    headers = {"authorization": f"Bearer {secret}"}
    config = "[keys.only_a]\nsecrets = ['env:ONLY_A']\nmodels = ['smollm2:a']"
    with gateway(tokenweir, [engine], config) as weir:
        for path in WITH_LORA_PATH:
            _, record = weir.post(path, ASKS[path] | {"model": "smollm2", "lora_path": "b"}, headers)
            assert refusal(engine, record) == (403, "model_forbidden")
            _, record = weir.post(path, ASKS[path] | {"model": "smollm2:a", "lora_path": "b"}, headers)
            assert refusal(engine, record)[0] in (400, 403)
            _, record = weir.post(path, ASKS[path] | {"model": "smollm2", "lora_path": "a"}, headers)
            assert (record["outcome"], adapters_run(engine)) == ("ok", ["a"])
        for adapters in (["a", "b"], ["a", None]):
            batch = ASKS[NATIVE] | {"model": "smollm2:a", "text": [PROMPT] * 2, "lora_path": adapters}
            assert refusal(engine, weir.post(NATIVE, batch, headers)[1])[0] in (400, 403)


def test_an_adapter_cannot_be_picked_by_its_id(tokenweir, engine):
    body = ASKS[NATIVE] | {"model": "smollm2", "lora_id": adapter_ids(engine)["b"]}
    direct(engine, NATIVE, body)
    assert adapters_run(engine) == ["b"]
    with gateway(tokenweir, [engine]) as weir:
        _, record = weir.post(NATIVE, body)
        assert (refusal(engine, record)[0], record["error"]["param"]) == (400, "lora_id")


def test_two_adapter_arms_differ(tokenweir, engine):
    config = """
        [models.smollm2]
        [experiments.tuning]
        unit = ["header:x-user-id"]
        pin = true
        arms.a.served_as = "smollm2:a"
        arms.b.served_as = "smollm2:b"
    """
    with gateway(tokenweir, [engine], config) as weir:
        for path in WITH_ADAPTERS:
            outputs = set()
            for arm in "ab":
                pinned = {"x-user-id": "u", "x-tokenweir-arm": f"tuning={arm}"}
                text, record = weir.post(path, ASKS[path] | {"model": "smollm2"}, pinned)
                assert (record["experiments"]["tuning"]["arm"], adapters_run(engine)) == (arm, [arm])
                assert record["served_model"] == f"smollm2:{arm}"
                outputs.add(output_of(text))
            assert len(outputs) == 2, outputs

        # Neither arm can run on this route, so the request stays out of the experiment.
        _, record = weir.post(RESPONSES, ASKS[RESPONSES] | {"model": "smollm2"}, {"x-user-id": "u"})
        assert (record["experiments"]["tuning"]["reason"], adapters_run(engine)) == ("undeliverable", [None])
        assert record["served_model"] == "smollm2"

        # No arm could run with a client's own adapter, however that is named.
        for choice in ({"model": "smollm2:b"}, {"model": "smollm2", "lora_path": "b"}):
            _, record = weir.post(CHAT, ASKS[CHAT] | choice, {"x-user-id": "u"})
            assert (record["served_model"], adapters_run(engine)) == ("smollm2:b", ["b"])
            assert record["experiments"]["tuning"]["reason"] == "undeliverable"


def test_each_prompt_of_a_batch_gets_its_adapter(tokenweir, engine):
    batch = ASKS[NATIVE] | {"text": [PROMPT] * 2}
    with gateway(tokenweir, [engine]) as weir:
        for choice, served, adapters in [
            ({"model": "smollm2:a"}, "smollm2:a", ["a", "a"]),
            ({"lora_path": ["b", "a"]}, "smollm2:a+b", ["b", "a"]),
        ]:
            text, record = weir.post(NATIVE, batch | choice)
            assert (record["served_model"], adapters_run(engine)) == (served, adapters), text


@pytest.mark.parametrize(("mode", "end"), [("thinking", OPEN), ("non_thinking", CLOSED)])
def test_a_fixed_mode_beats_the_clients_switch(tokenweir, engine, mode, end):
    thinks = mode == "thinking"
    switches = {
        CHAT: {"chat_template_kwargs": {"enable_thinking": not thinks}},
        RESPONSES: {"chat_template_kwargs": {"enable_thinking": not thinks}},
        MESSAGES: {"thinking": {"type": "disabled" if thinks else "adaptive"}},
    }
    with gateway(tokenweir, [engine], f"{SWITCH}mode = '{mode}'") as weir:
        for path, switch in switches.items():
            text, record = weir.post(path, ASKS[path] | switch | {"model": "smollm2"})
            assert (record["outcome"], record["mode"]) == ("ok", mode), text
            assert prompt_end(engine).endswith(end)
            assert "mode_contradicted" not in [warning["code"] for warning in record.get("warnings", [])]
            # The model never closes its thinking, so the parser takes all of the output or none for it.
            reply = json.loads(text)
            if path == CHAT:
                assert bool(reply["choices"][0]["message"]["reasoning_content"]) == thinks
            else:
                parts = reply["output" if path == RESPONSES else "content"]
                assert (parts[0]["type"] in ("reasoning", "thinking")) == thinks


@pytest.mark.parametrize(
    ("field", "door"),
    [
        (
            "continue_final_message",
            {"continue_final_message": True, "messages": [*TURNS, {"role": "assistant", "content": OPEN}]},
        ),
        ("chat_template", {"chat_template_kwargs": {"chat_template": "{{ '<think>\\n' }}"}}),
        ("input_ids", {"input_ids": [44, 17400, 46, 198]}),
    ],
)
def test_a_field_that_would_undo_a_fixed_mode_is_refused(tokenweir, engine, field, door):
    body = ASKS[CHAT] | door | {"model": "smollm2"}
    switched_off = body.get("chat_template_kwargs", {}) | {"enable_thinking": False}
    direct(engine, CHAT, body | {"chat_template_kwargs": switched_off})
    assert prompt_end(engine).endswith(OPEN)
    with gateway(tokenweir, [engine], f"{SWITCH}mode = 'non_thinking'") as weir:
        _, record = weir.post(CHAT, body)
        assert refusal(engine, record)[0] == 400 and field in record["error"]["message"]
    with gateway(tokenweir, [engine], SWITCH) as weir:
        _, record = weir.post(CHAT, body)
        assert (record["outcome"], record["mode"], len(engine.sampled())) == ("ok", "unknown", 1)


def test_require_reasoning_cannot_put_off_a_forced_constraint(tokenweir, engine):
    body = ASKS[NATIVE] | {"model": "smollm2", "require_reasoning": True}
    constrained = body | {"sampling_params": body["sampling_params"] | {"regex": "[0-9]+"}}
    assert not direct(engine, NATIVE, constrained)["text"].isdigit()
    config = "[models.smollm2]\nforce = { structured_outputs = { regex = '[0-9]+' } }"
    with gateway(tokenweir, [engine], config) as weir:
        _, record = weir.post(NATIVE, body)
        assert refusal(engine, record)[0] == 400 and "require_reasoning" in record["error"]["message"]
        text, _ = weir.post(NATIVE, body | {"require_reasoning": False})
        assert json.loads(text)["text"].isdigit() and len(engine.sampled()) == 1


def test_an_effort_that_the_server_overwrites_is_not_claimed(tokenweir, engine):
    body = ASKS[CHAT] | {"model": "smollm2", "reasoning_effort": "high"}
    with gateway(tokenweir, [engine]) as weir:
        _, record = weir.post(CHAT, body)
        assert "Effort: low" in prompt_end(engine)
        assert "effective" not in record["params"]["reasoning_effort"]
    with gateway(tokenweir, [engine], "[models.smollm2]\nforce = { reasoning_effort = 'high' }") as weir:
        _, record = weir.post(CHAT, body)
        assert refusal(engine, record)[1] == "undeliverable"
        assert "--default-chat-template-kwargs" in record["error"]["message"]
