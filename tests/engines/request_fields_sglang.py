"""The fields that SGLang reads on each route, from the running engine's OpenAPI document."""

import json
import re
import urllib.error
import urllib.request

from engine import Engine
from gateway import PATIENCE_SECONDS, Json, get

ROUTES = """
    /v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/messages/count_tokens /generate
    /v1/embeddings /v2/embed /v1/rerank /v1/score /classify /v1/classify /tokenize /detokenize
"""
# The document has these routes under their other paths.
DOCUMENTED_AS = {"/tokenize": "/v1/tokenize", "/detokenize": "/v1/detokenize"}
# These objects are one value each. Any other typed object holds options, which are fields of their own.
WHOLE = {"response_format", "tool_choice", "image_data", "video_data", "audio_data", "kv_hints"}
# The document has no types for these, which validators read (entrypoints/openai/protocol.py).
UNTYPED = {
    "/v1/chat/completions": "reasoning.effort reasoning.reasoning_effort reasoning.enabled reasoning.enable "
    "thinking.effort",
    "/v1/responses": "reasoning.reasoning_effort",
}


def request_fields(engine: Engine) -> dict[str, set[str]]:
    document = json.loads(get(f"{engine.url}/openapi.json"))

    def members(schema: Json) -> Json:
        if "$ref" in schema:
            return members(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        found: Json = dict(schema.get("properties", {}))
        for choice in schema.get("anyOf", []):
            found |= members(choice)
        return found

    fields = {}
    for path in ROUTES.split():
        body = document["paths"][DOCUMENTED_AS.get(path, path)]["post"]["requestBody"]
        declared = members(body["content"]["application/json"]["schema"])
        assert declared, f"the document has no fields for {path}"
        fields[path] = set(UNTYPED.get(path, "").split())
        for name, schema in declared.items():
            options = {} if name in WHOLE else members(schema)
            fields[path] |= {f"{name}.{option}" for option in options} or {name}
    fields["/generate"].remove("sampling_params")
    fields["/generate"] |= {f"sampling_params.{name}" for name in native_parameters(engine)}
    return fields


def native_parameters(engine: Engine) -> set[str]:
    """The members of `sampling_params`, which only the refusal of an unknown one lists."""
    body = json.dumps({"text": "Hi", "sampling_params": {"no_such_field": 1}}).encode()
    request = urllib.request.Request(f"{engine.url}/generate", body, {"content-type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as reply:
            text = reply.read().decode()
    except urllib.error.HTTPError as error:
        text = error.read().decode()
    names = set(re.findall(r"`(\w+)`", text.partition("expected one of")[2]))
    assert "temperature" in names, f"the engine no longer lists its sampling parameters: {text}"
    return names
