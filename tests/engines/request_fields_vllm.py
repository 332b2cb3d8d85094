"""The fields that vLLM declares on each route, from its OpenAPI documents."""

import json
import subprocess
from collections.abc import Iterator
from typing import Any

from engine import CACHE, Engine
from gateway import PATIENCE_SECONDS, Json, get

SERVED = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/inference/v1/generate",
    "/tokenize",
    "/detokenize",
]
# Only a server with a pooling model mounts these. They are listed by the package that has their router.
POOLING = {
    "embed": ["/v1/embeddings", "/v2/embed"],
    "token_embed": ["/v1/embeddings"],
    "classify": ["/classify"],
    "scoring": ["/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"],
}
PRINT_POOLING_DOCUMENTS = """
import importlib, json, sys
from fastapi import FastAPI

documents = {}
for package in sys.argv[1:]:
    app = FastAPI()
    app.include_router(importlib.import_module(f"vllm.entrypoints.pooling.{package}.api_router").router)
    documents[package] = app.openapi()
print("\\n" + json.dumps(documents))
"""
# The renderer takes these from the fields that the request class does not declare.
UNDECLARED = {
    "/v1/completions": {"mm_processor_kwargs", "media_io_kwargs"},
}


def request_fields(engine: Engine) -> dict[str, set[str]]:
    documents = [(json.loads(get(f"{engine.url}/openapi.json")), SERVED)]
    documents += [(document, POOLING[package]) for package, document in pooling_documents().items()]
    fields: dict[str, set[str]] = {}
    for document, paths in documents:
        for path in paths:
            body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            declared = set(field_paths(body, document["components"]["schemas"]))
            assert "model" in declared, f"the schema of {path} was not understood: {body}"
            fields.setdefault(path, set()).update(declared, UNDECLARED.get(path, ()))
    return fields


def pooling_documents() -> Any:
    command = [CACHE / "vllm/venv/bin/python", "-c", PRINT_POOLING_DOCUMENTS, *POOLING]
    env = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def field_paths(schema: Json, named: Json, within: tuple[str, ...] = ()) -> Iterator[str]:
    """The paths to the innermost members of a schema's typed objects. Lists are not entered."""
    if reference := schema.get("$ref"):
        if reference not in within:
            yield from field_paths(named[reference.rpartition("/")[2]], named, (*within, reference))
        return
    for alternative in schema.get("anyOf", []) + schema.get("oneOf", []) + schema.get("allOf", []):
        yield from field_paths(alternative, named, within)
    for name, member in schema.get("properties", {}).items():
        yield from [f"{name}.{inner}" for inner in field_paths(member, named, within)] or [name]
