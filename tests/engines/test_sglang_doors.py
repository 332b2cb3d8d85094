"""SGLang's batches and side doors under rules, with its scheduler's log as the witness."""

import json

import pytest

from gateway import gateway

CHAT, COMPLETIONS, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
ASKS = {
    CHAT: {"model": "smollm2", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    COMPLETIONS: {"model": "smollm2", "prompt": "Paris is the", "max_tokens": 1},
    NATIVE: {"text": "Paris is the", "sampling_params": {"max_new_tokens": 1}},
}
RULES = """
[models.smollm2]
force = { temperature = 0.25 }
default = { top_k = 7 }
clamp = { max_tokens = { max = 3 }, logprobs = { max = 2 } }
forbid = ["logit_bias", "prompt_logprobs", "thinking_token_budget"]
"""
PROMPTS = ["Paris is the", "Rome is"]
LONG = {"temperature": 1.5, "max_new_tokens": 50, "ignore_eos": True}


@pytest.fixture(scope="module")
def weir(tokenweir, sglang):
    with gateway(tokenweir, [sglang], RULES) as started:
        yield started


def run(engine):
    """Each sequence's temperature, top_k and limit. A limit of 0 only fills the cache for n > 1."""
    found = [entry["params"] for entry in engine.sampled()]
    return [
        (ran["temperature"], ran["top_k"], ran["max_new_tokens"]) for ran in found if ran["max_new_tokens"]
    ]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"text": PROMPTS, "sampling_params": LONG}, [(0.25, 7, 3)] * 2),
        ({"input_ids": [[7042, 314], [260]], "sampling_params": LONG}, [(0.25, 7, 3)] * 2),
        ({"text": PROMPTS, "sampling_params": LONG | {"n": 2}}, [(0.25, 7, 3)] * 4),
        ({"text": PROMPTS}, [(0.25, 7, 3)] * 2),
        (
            {"text": PROMPTS, "sampling_params": [LONG, LONG | {"top_k": 5, "max_new_tokens": 2}]},
            [(0.25, 7, 3), (0.25, 5, 2)],
        ),
        ({"text": PROMPTS, "sampling_params": [{}, LONG]}, [(0.25, 7, 3)] * 2),
    ],
)
def test_each_entry_of_a_native_batch_gets_the_rules(weir, sglang, body, expected):
    text, record = weir.post(NATIVE, body)
    assert (record["outcome"], run(sglang)) == ("ok", expected), text
    # The record may state only what holds for every entry.
    for index, name in enumerate(["temperature", "top_k", "max_tokens"]):
        values = {entry[index] for entry in expected}
        assert record["params"][name].get("effective") == (values.pop() if len(values) == 1 else None)
    used = sum(part["meta_info"]["completion_tokens"] for part in json.loads(text))
    assert record["usage"]["completion_tokens"] == used


def test_each_prompt_of_a_completions_batch_gets_the_rules(weir, sglang):
    text, record = weir.post(COMPLETIONS, ASKS[COMPLETIONS] | {"prompt": PROMPTS, "max_tokens": 50})
    assert (record["outcome"], run(sglang)) == ("ok", [(0.25, 7, 3)] * 2), text
    assert record["usage"]["completion_tokens"] == json.loads(text)["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("path", "field", "door"),
    [
        (NATIVE, "logit_bias", {"text": PROMPTS, "sampling_params": [{}, {"logit_bias": {"5": 100}}]}),
        (NATIVE, "beam_width", {"text": PROMPTS, "sampling_params": [{}, {"beam_width": 2}]}),
        (NATIVE, "beam_width", {"sampling_params": {"beam_width": 2}}),
        (NATIVE, "top_logprobs_num", {"return_logprob": True, "top_logprobs_num": 5}),
        (NATIVE, "logprob_start_len", {"return_logprob": True, "logprob_start_len": 0}),
        (
            NATIVE,
            "logprob_start_len",
            {"text": PROMPTS, "return_logprob": [False, True], "logprob_start_len": [-1, 0]},
        ),
        (NATIVE, "return_sampling_mask", {"return_sampling_mask": True}),
        (NATIVE, "max_thinking_tokens", {"max_thinking_tokens": 5}),
        (NATIVE, "thinking_budget", {"sampling_params": {"custom_params": {"thinking_budget": 5}}}),
        (NATIVE, "routed_dp_rank", {"routed_dp_rank": 0}),
        (CHAT, "thinking_budget", {"custom_params": {"thinking_budget": 5}}),
        (CHAT, "bootstrap_room", {"bootstrap_room": 1}),
        (CHAT, "custom_logit_processor", {"custom_logit_processor": "{}"}),
        (COMPLETIONS, "echo", {"echo": True, "logprobs": 1}),
    ],
)
def test_a_side_door_is_refused_by_name(weir, sglang, path, field, door):
    text, record = weir.post(path, ASKS[path] | door)
    assert (record["status"], record["outcome"], sglang.sampled()) == (400, "refused", []), text
    assert field in record["error"]["message"]


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (NATIVE, {"sampling_params": {"max_new_tokens": 1, "beam_width": 1, "use_remaining_context": True}}),
        (NATIVE, {"return_logprob": True, "logprob_start_len": -1, "top_logprobs_num": 0}),
        (NATIVE, {"return_logprob": False, "logprob_start_len": 0, "top_logprobs_num": 5}),
        (NATIVE, {"mm_hashes": None, "lora_path": None, "bootstrap_host": None, "require_reasoning": False}),
        (
            CHAT,
            {"custom_params": {"label": "x"}, "continue_final_message": False, "return_sampling_mask": False},
        ),
        (COMPLETIONS, {"echo": True}),
        (COMPLETIONS, {"echo": True, "logprobs": 0}),
    ],
)
def test_a_door_that_is_shut_passes(weir, sglang, path, extra):
    text, record = weir.post(path, ASKS[path] | extra)
    assert (record["outcome"], run(sglang)) == ("ok", [(0.25, 7, 1)]), text
    reply = json.loads(text)
    # There is no logprob for any token of the prompt.
    if path == NATIVE:
        assert all(entry[0] is None for entry in reply["meta_info"].get("input_token_logprobs", []))
    elif "logprobs" in extra:
        assert len(reply["choices"][0]["logprobs"]["tokens"]) == 1


def test_scoring_with_no_output_obeys_a_limit(weir, sglang):
    text, record = weir.post(NATIVE, ASKS[NATIVE] | {"sampling_params": {"max_new_tokens": 0}})
    assert record["outcome"] == "ok", text
    assert [entry["params"]["max_new_tokens"] for entry in sglang.sampled()] == [0]


def test_the_remaining_context_is_not_taken_for_the_default_limit(tokenweir, sglang):
    # Every word stops it, so that it does not run to the end of the context.
    body = ASKS[NATIVE] | {"sampling_params": {"use_remaining_context": True, "temperature": 0, "stop": " "}}
    with gateway(tokenweir, [sglang]) as free:
        _, record = free.post(NATIVE, body)
        [ran] = sglang.sampled()
        assert ran["params"]["max_new_tokens"] > 4000 and "effective" not in record["params"]["max_tokens"]
    # The route's own default of 128 would be within this limit.
    with gateway(tokenweir, [sglang], "[models.smollm2]\nclamp = { max_tokens = { max = 200 } }") as limited:
        _, record = limited.post(NATIVE, body)
        assert (record["status"], sglang.sampled()) == (400, [])
        assert "use_remaining_context" in record["error"]["message"]
