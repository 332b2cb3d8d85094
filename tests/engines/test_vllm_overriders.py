"""The fields with which vLLM would get round a rule, and the modes of a model with a reasoning parser.

Each field is first sent where no rule applies, so the engine itself shows that it does what the tables say.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from gateway import Json, gateway

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES, NATIVE = "/v1/messages", "/inference/v1/generate"
ASK = [{"role": "user", "content": "Hi"}]
END_OF_REASONING = 4
BODIES = {
    CHAT: {"messages": ASK, "max_tokens": 6},
    COMPLETIONS: {"prompt": "Once upon", "max_tokens": 6},
    RESPONSES: {"input": ASK, "max_output_tokens": 6},
    MESSAGES: {"messages": ASK, "max_tokens": 6},
    NATIVE: {"token_ids": [100, END_OF_REASONING], "sampling_params": {"max_tokens": 6}},
}
YES = {"structured_outputs": {"choice": ["yes"]}}
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
TOOL = {
    "name": "f",
    "parameters": {"type": "object", "properties": {"x": {"type": "string"}}},
    "strict": True,
}
RULES = {
    "free": "",
    "hybrid": "preset = 'qwen3'",
    "thinking": "preset = 'qwen3'\nmode = 'thinking'",
    "plain": "preset = 'qwen3'\nmode = 'non_thinking'",
    "schema": "preset = 'qwen3'\nmode = 'non_thinking'\nforce.structured_outputs = { choice = ['yes'] }",
    "native_schema": "force.structured_outputs = { choice = ['yes'] }",
    "json": "force.structured_outputs = { json = { type = 'boolean' } }",
    "no_schema": "forbid = ['structured_outputs']",
    "no_scores": "forbid = ['prompt_logprobs']",
    "no_extras": "forbid = ['extra_args']",
    "effort": "force.reasoning_effort = 'high'",
    "no_effort": "force.reasoning_effort = 'none'",
    "greedy": "force.temperature = 0",
    "short": "clamp.max_tokens = { max = 4 }\nclamp.min_tokens = { max = 2 }",
}
MODELS = "".join(f"\n[models.{name}]\nserved_as = 'smollm2'\n{rules}" for name, rules in RULES.items())


@dataclass(frozen=True)
class Result:
    reply: Json
    record: Json
    # What reached the sampler. It is empty if nothing did.
    ran: Json


@pytest.fixture(scope="module")
def send(tokenweir, vllm_with_extras):
    """Sends a route's usual request with more fields, through a gateway that lets kv_transfer_params pass."""
    with gateway(tokenweir, [vllm_with_extras], MODELS, top="pass_fields = ['kv_transfer_params']") as weir:

        def send(path, model, fields):
            body = BODIES[path] | fields | {"model": model}
            if path == NATIVE:
                body["sampling_params"] = BODIES[path]["sampling_params"] | body["sampling_params"]
            reply, record = weir.post(path, body)
            [ran] = vllm_with_extras.sampled() or [{}]
            return Result(json.loads(reply), record, ran)

        yield send


def thought(path, reply):
    if path == CHAT:
        return reply["choices"][0]["message"]["reasoning"] is not None
    return reply["output" if path == RESPONSES else "content"][0]["type"] in ("reasoning", "thinking")


def lacks_the_switch(result, usual):
    return result.ran["prompt_tokens"] != usual.ran["prompt_tokens"]


def takes_a_tool_call(result, _):
    return "<tool_call>" in result.ran["params"]["structured_outputs"].get("structural_tag", "")


@dataclass(frozen=True)
class Door:
    path: str
    field: str
    sent: Json
    # The model whose rule it would defeat, and what a client sends to ask for the same.
    model: str
    asked: Json
    # Whether it acted, given the results with it and without it.
    acted: Callable[[Result, Result], bool]


IDS = {"kv_transfer_params": {"prompt_token_ids": [100, 101]}}
OWN_TEMPLATE = {"chat_template_kwargs": {"enable_thinking": False, "chat_template": "Hi"}}
DOORS = [
    *(
        Door(path, field, sent, "plain", OFF, lacks_the_switch)
        for path in (CHAT, RESPONSES, MESSAGES)
        for field, sent in [
            ("kv_transfer_params.prompt_token_ids", IDS),
            ("chat_template_kwargs.chat_template", OWN_TEMPLATE),
        ]
    ),
    Door(CHAT, "chat_template", {"chat_template": "Hi"}, "plain", OFF, lacks_the_switch),
    Door(CHAT, "add_generation_prompt", {"add_generation_prompt": False}, "plain", OFF, lacks_the_switch),
    Door(
        CHAT,
        "truncation_side",
        {"truncation_side": "right", "truncate_prompt_tokens": 5},
        "plain",
        OFF,
        lacks_the_switch,
    ),
    Door(
        CHAT, "tools", {"tools": [{"type": "function", "function": TOOL}]}, "schema", YES, takes_a_tool_call
    ),
    Door(RESPONSES, "tools", {"tools": [{"type": "function", **TOOL}]}, "schema", YES, takes_a_tool_call),
    Door(
        CHAT,
        "echo",
        {"echo": True},
        "no_scores",
        {},
        lambda result, usual: result.reply["prompt_logprobs"] and not usual.reply["prompt_logprobs"],
    ),
    Door(
        CHAT,
        "kv_transfer_params",
        {"kv_transfer_params": {"do_remote_decode": False}},
        "no_extras",
        {},
        lambda result, usual: result.ran["params"]["extra_args"] and not usual.ran["params"]["extra_args"],
    ),
    Door(
        MESSAGES,
        "thinking.type",
        {"thinking": {"type": "disabled"}},
        "effort",
        {"output_config": {"effort": "high"}},
        lambda result, usual: thought(MESSAGES, usual.reply) and not thought(MESSAGES, result.reply),
    ),
    Door(
        NATIVE,
        "reasoning_ended",
        {"reasoning_ended": False},
        "native_schema",
        {"reasoning_ended": True, "output_mode": "text", "sampling_params": YES},
        lambda result, usual: (
            usual.reply["choices"][0]["text"] == "yes" != result.reply["choices"][0]["text"]
        ),
    ),
    Door(
        NATIVE,
        "sampling_params.trace_decode_token_ids",
        {"sampling_params": {"temperature": 0, "trace_decode_token_ids": [200, 201]}},
        "greedy",
        {"sampling_params": {"temperature": 0}},
        lambda result, _: result.reply["choices"][0]["token_ids"] == [200, 201],
    ),
    Door(
        NATIVE,
        "sampling_params.prompt_logprob_token_ids",
        {"sampling_params": {"prompt_logprob_token_ids": [[200, 201]]}},
        "no_scores",
        {},
        lambda result, usual: (
            result.reply["prompt_token_id_logprobs"] and not usual.reply["prompt_token_id_logprobs"]
        ),
    ),
]


@pytest.mark.parametrize("door", DOORS, ids=lambda door: f"{door.path} {door.field}")
def test_a_field_that_would_defeat_a_rule_is_refused(send, door):
    usual, opened = send(door.path, "free", door.asked), send(door.path, "free", door.asked | door.sent)
    assert (usual.record["outcome"], opened.record["outcome"]) == ("ok", "ok"), (usual.reply, opened.reply)
    assert door.acted(opened, usual), opened

    assert send(door.path, door.model, door.asked).record["outcome"] == "ok"
    refused = send(door.path, door.model, door.asked | door.sent)
    assert (refused.record["status"], refused.record["outcome"], refused.ran) == (400, "refused", {})
    assert door.field in refused.reply["error"]["message"]


@pytest.mark.parametrize(
    ("path", "asked", "sent", "param"),
    [
        (CHAT, YES, {"tools": [{"type": "function", "function": TOOL}]}, "structured_outputs"),
        (
            MESSAGES,
            {"output_config": {"effort": "high"}},
            {"thinking": {"type": "disabled"}},
            "reasoning_effort",
        ),
        (NATIVE, {}, {"sampling_params": {"trace_decode_token_ids": [200]}}, "max_tokens"),
    ],
)
def test_without_a_rule_an_overridden_value_is_not_stated(send, path, asked, sent, param):
    assert "effective" in send(path, "free", asked).record["params"][param]
    assert "effective" not in send(path, "free", asked | sent).record["params"][param]


def test_without_a_rule_an_overridden_mode_is_not_stated(send):
    modes = [send(CHAT, "hybrid", OFF | fields).record["mode"] for fields in ({}, IDS)]
    assert modes == ["non_thinking", "unknown"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(("model", "mode"), [("thinking", "thinking"), ("plain", "non_thinking")])
def test_a_fixed_mode_beats_the_clients_switch(send, path, model, mode):
    thinks = mode == "thinking"
    result = send(path, model, {"chat_template_kwargs": {"enable_thinking": not thinks}})
    assert (thought(path, result.reply), result.record["mode"]) == (thinks, mode)
    assert result.ran["params"]["temperature"] == (0.6 if thinks else 0.7)


def test_a_forced_constraint_holds_under_a_reasoning_parser(send):
    tools = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "none"}
    for fields in ({}, tools):
        assert send(CHAT, "schema", fields).reply["choices"][0]["message"]["content"] == "yes"
    assert send(RESPONSES, "schema", {}).reply["output"][0]["content"][0]["text"] == "yes"


def test_a_tool_inside_the_input_does_not_loosen_a_forced_constraint(send):
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", **TOOL}]}
    assert takes_a_tool_call(send(RESPONSES, "free", YES | {"input": [tools, *ASK]}), None)
    ruled = send(RESPONSES, "schema", {"input": [tools, *ASK]})
    assert not takes_a_tool_call(ruled, None)


def test_a_tool_inside_a_message_does_not_loosen_a_forced_constraint(send):
    tool = {"name": "f", "input_schema": TOOL["parameters"], "strict": True}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    messages = {"messages": [{"role": "system", "content": [addition]}, *ASK]}
    asked = {"output_config": {"format": {"type": "json_schema", "schema": {"type": "boolean"}}}}
    assert takes_a_tool_call(send(MESSAGES, "free", messages | asked), None)
    assert not takes_a_tool_call(send(MESSAGES, "json", messages), None)


def test_an_unfinished_turn_does_not_get_round_a_fixed_mode(send):
    begun = [{"type": "output_text", "text": "<think>"}]
    turns = {
        status: {
            "input": [*ASK, {"type": "message", "role": "assistant", "status": status, "content": begun}]
        }
        for status in ("completed", "in_progress")
    }
    finished, unfinished = (send(RESPONSES, "free", OFF | turn) for turn in turns.values())
    assert lacks_the_switch(unfinished, finished)
    assert [send(RESPONSES, "plain", turn).record["outcome"] for turn in turns.values()] == ["ok", "refused"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_an_effort_of_none_is_delivered(send, path):
    assert thought(path, send(path, "effort", {}).reply)
    assert not thought(path, send(path, "no_effort", {}).reply)


def test_a_constraint_that_the_reasoning_parser_holds_back_is_not_stated(send):
    result = send(COMPLETIONS, "free", YES)
    assert result.reply["choices"][0]["text"] != "yes"
    assert "effective" not in result.record["params"]["structured_outputs"]
    ruled = send(COMPLETIONS, "native_schema", {})
    assert (ruled.reply["error"]["code"], ruled.ran) == ("undeliverable", {})


def test_tools_obey_a_ban_on_constraints(send):
    result = send(CHAT, "no_schema", {"tools": [{"type": "function", "function": TOOL | {"strict": False}}]})
    assert (result.record["outcome"], result.ran["params"]["structured_outputs"]) == ("ok", None)


def test_scoring_passes_under_a_limit(send):
    result = send(COMPLETIONS, "short", {"max_tokens": 0, "echo": True, "logprobs": 1})
    assert (result.reply["choices"][0]["text"], result.reply["usage"]["completion_tokens"]) == (
        "Once upon",
        0,
    )
    assert result.record["params"]["max_tokens"]["effective"] == result.ran["params"]["max_tokens"] == 1


def test_min_tokens_is_governed_on_responses(send):
    result = send(RESPONSES, "short", {"min_tokens": 5000})
    assert result.record["params"]["min_tokens"]["effective"] == result.ran["params"]["min_tokens"] == 2


def test_ids_that_replace_the_messages_enter_the_digest(send):
    given = [{"kv_transfer_params": {"prompt_token_ids": [100, last]}} for last in (101, 101, 102)]
    first, same, other = (send(CHAT, "free", fields).record["prompt_digest"] for fields in given)
    assert first == same != other


def test_peers_are_refused_unless_the_operator_allows_them(send):
    peer = {"ec_transfer_params": {"peer": "none"}}
    for path, fields in [(CHAT, peer), (NATIVE, {"sampling_params": {"extra_args": peer}})]:
        result = send(path, "free", fields)
        assert (result.record["status"], result.ran) == (400, {})
        assert "add ec_transfer_params to pass_fields" in result.reply["error"]["message"]
