"""Every field that a running engine takes has a class, so no release adds a way round a rule unnoticed.

To classify a field, follow it through the engine's source, and add it to src/core/engine/fields/.
"""

import importlib
import json
import subprocess
from dataclasses import dataclass

import pytest

from gateway import gateway

ASK = {"model": "smollm2", "prompt": "Hi", "max_tokens": 1}
# On each engine, a field that changes what runs.
DOORS = {
    "vllm": ("/inference/v1/generate", "sampling_params.trace_decode_token_ids"),
    "sglang": ("/v1/chat/completions", "lora_path"),
    "llamacpp": ("/v1/responses", "extra_params"),
}


@dataclass(frozen=True)
class Listings:
    name: str
    # By route, the engine's own fields, and the classes that the gateway's tables give.
    declared: dict[str, set[str]]
    classes: dict[str, dict[str, list[str]]]


@pytest.fixture(scope="module", params=["vllm", "sglang", "llamacpp"])
def listings(tokenweir, request):
    engine = request.getfixturevalue(request.param)
    with gateway(tokenweir, [engine]) as weir:
        _, record = weir.post("/v1/completions", ASK)
    engine.sampled()
    command = [tokenweir, "fields", record["engine"], "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    declared = importlib.import_module(f"request_fields_{engine.name}").request_fields(engine)
    return Listings(engine.name, declared, json.loads(done.stdout)["routes"])


def unclassified(declared, classes):
    """The fields that have no class, neither of their own nor from an object that they are in."""

    def has_class(path, field):
        parts = field.split(".")
        return any(classes.get(path, {}).get(".".join(parts[: n + 1])) for n in range(len(parts)))

    return sorted((path, f) for path, fields in declared.items() for f in fields if not has_class(path, f))


def test_every_field_has_a_class(listings):
    generating = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}
    assert generating <= listings.declared.keys() <= listings.classes.keys()
    assert all(listings.declared.values()), "a route has no fields"
    missing = unclassified(listings.declared, listings.classes)
    assert not missing, "these fields have no class:\n" + "\n".join(map(" ".join, missing))
    print(
        listings.name,
        sum(map(len, listings.declared.values())),
        "fields on",
        len(listings.declared),
        "routes",
    )


def test_a_field_that_loses_its_class_is_caught(listings):
    path, field = DOORS[listings.name]
    assert set(listings.classes[path][field]) & {"overrides", "weights"}
    without = {name: classes for name, classes in listings.classes[path].items() if name != field}
    before = unclassified(listings.declared, listings.classes)
    after = unclassified(listings.declared, listings.classes | {path: without})
    assert set(after) - set(before) == {(path, field)}
