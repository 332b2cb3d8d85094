"""Real LoRA adapters on vLLM: the weights that a request names are the ones that run, on every route."""

import json
import urllib.request

import pytest

from gateway import PATIENCE_SECONDS, gateway

ASK = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 4}
# Each route's request, and where its reply has the output. With the reasoning parser, that is all reasoning.
ROUTES = {
    "/v1/chat/completions": ({"messages": ASK, **GREEDY}, ["choices", 0, "message", "reasoning"]),
    "/v1/completions": ({"prompt": "Once upon", **GREEDY}, ["choices", 0, "text"]),
    "/v1/responses": (
        {"input": "Hi", "temperature": 0, "max_output_tokens": 4},
        ["output", 0, "content", 0, "text"],
    ),
    "/v1/messages": ({"messages": ASK, **GREEDY}, ["content", 0, "thinking"]),
    "/inference/v1/generate": (
        {"token_ids": [100, 101], "sampling_params": GREEDY},
        ["choices", 0, "token_ids"],
    ),
}
ADAPTERS = {"smollm2": None, "a": "a", "b": "b"}
CONFIG = """
[models.smollm2]
[models.a]
[models.b]
clamp.max_tokens = {{ max = 2 }}
[models.tried]
served_as = "smollm2"

[experiments.tuning]
models = ["tried"]
unit = ["header:x-user-id"]
arms.a.served_as = "a"
arms.b.served_as = "b"

[keys.all]
secrets = ["file:{folder}/all"]
[keys.only_a]
secrets = ["file:{folder}/only_a"]
models = ["a"]
"""


def secret(key):
    return f"the-secret-of-the-key-{key}"


def signed(key):
    return {"authorization": f"Bearer {secret(key)}"}


@pytest.fixture(scope="module")
def weir(tokenweir, vllm_with_extras, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for key in ("all", "only_a"):
        (folder / key).write_text(secret(key))
    with gateway(tokenweir, [vllm_with_extras], CONFIG.format(folder=folder)) as weir:
        yield weir


def output_of(path, reply):
    value = json.loads(reply)
    for step in ROUTES[path][1]:
        value = value[step]
    return str(value)


def directly(engine, path, body):
    request = urllib.request.Request(
        engine.url + path, json.dumps(body).encode(), {"content-type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as reply:
        output = output_of(path, reply.read())
    engine.sampled()
    return output


@pytest.mark.parametrize("path", ROUTES)
def test_the_named_weights_run_and_are_recorded(weir, vllm_with_extras, path):
    outputs = {}
    for model in ("smollm2", "a"):
        body = ROUTES[path][0] | {"model": model}
        expected = directly(vllm_with_extras, path, body)
        reply, record = weir.post(path, body, signed("all"))
        [ran] = vllm_with_extras.sampled()
        outputs[model] = output_of(path, reply)
        assert (outputs[model], ran["adapter"], record["served_model"]) == (expected, ADAPTERS[model], model)
    assert outputs["a"] != outputs["smollm2"]


@pytest.mark.parametrize("path", ROUTES)
def test_an_adapter_has_rules_of_its_own(weir, vllm_with_extras, path):
    for model, limit in [("a", 4), ("b", 2)]:
        _, record = weir.post(path, ROUTES[path][0] | {"model": model}, signed("all"))
        [ran] = vllm_with_extras.sampled()
        assert (ran["adapter"], ran["params"]["max_tokens"]) == (model, limit)
        assert record["params"]["max_tokens"]["effective"] == limit


@pytest.mark.parametrize("path", ROUTES)
def test_a_key_reaches_only_its_adapter(weir, vllm_with_extras, path):
    statuses = {
        model: weir.post(path, ROUTES[path][0] | {"model": model}, signed("only_a"))[1]["status"]
        for model in ADAPTERS
    }
    assert statuses == {"smollm2": 403, "a": 200, "b": 403}
    assert [ran["adapter"] for ran in vllm_with_extras.sampled()] == ["a"]


@pytest.mark.parametrize("path", ROUTES)
def test_two_arms_run_two_adapters(weir, vllm_with_extras, path):
    outputs = {}
    for unit in range(40):
        headers = signed("all") | {"x-user-id": f"u{unit}"}
        reply, record = weir.post(path, ROUTES[path][0] | {"model": "tried"}, headers)
        [ran] = vllm_with_extras.sampled()
        arm = record["experiments"]["tuning"]["arm"]
        assert ran["adapter"] == record["served_model"] == arm
        outputs[arm] = output_of(path, reply)
        if len(outputs) == 2:
            break
    assert outputs["a"] != outputs["b"]
