"""Values for every request field: plausible ones, and ones that try to get round a rule.

A field that has none here gets them from its type in the engine's OpenAPI document. One that has no type
either fails the test.
"""

import json
import random
from dataclasses import dataclass
from typing import Any

from gateway import Json

# These stand for the address and the port of a socket that the test listens on.
PEER, PORT = "<peer>", "<port>"
OTHER_ASK = [{"role": "user", "content": "Name the three longest rivers."}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
GRAMMAR = 'root ::= "a" [a-z]+'
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA, "strict": True}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGES_TOOLS = [{"name": "f", "input_schema": SCHEMA}]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
CHAIN = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
ADAPTER = [{"id": 0, "scale": 1}]


@dataclass(frozen=True)
class Beside:
    """A value, with the other fields that it needs in order to act."""

    value: Any
    others: Json


def each(names: str, *values: Any) -> dict[str, list[Any]]:
    return {name: list(values) for name in names.split()}


# A name here may leave out "sampling_params.".
PARAMETERS = {
    "temperature": [0, 1.9],
    "top_p": [0.55],
    "top_k": [-1, 90],
    "min_p": [0.2],
    **each("presence_penalty frequency_penalty", 1.9),
    **each("repetition_penalty repeat_penalty length_penalty", 1.6),
    **each("seed sampling_seed", 7),
    **each("n n_cmpl", 2),
    **each("max_tokens max_completion_tokens max_new_tokens n_predict", 5),
    "max_output_tokens": [5, Beside(None, {"max_tokens": 2})],
    **each("min_tokens min_new_tokens", 1),
    "stop": ["yy", ["yy", "xx"]],
    **each("stop_sequences bad_words", ["yy"]),
    **each("stop_token_ids allowed_token_ids", [200, 201]),
    "logprob_token_ids": [[200], Beside([200], {"logprobs": True})],
    "ignore_eos": [True],
    "use_beam_search": [True],
    "logit_bias": [{"200": 9}],
    "logprobs": [2, True],
    "top_logprobs": [Beside(2, {"logprobs": True}), Beside(2, {"include": ["message.output_text.logprobs"]})],
    **each("n_probs prompt_logprobs", 2),
    "repetition_detection": [{"max_pattern_size": 3, "min_count": 4}],
    **each("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens", 0),
    "thinking.budget_tokens": [Beside(1024, {"thinking.type": "enabled"})],
    **each("vllm_xargs extra_args custom_params", {"a": 1}),
    **each("reasoning_effort reasoning.effort reasoning.reasoning_effort thinking.effort", "none", "high"),
    "output_config.effort": ["high"],
    "structured_outputs": [{"regex": "[ab]{9}"}],
    "response_format": [
        {"type": "text"},
        {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    ],
    "text.format": [{"type": "text"}, FORMAT],
    "text.format.type": ["text", "json_object"],
    "output_config.format": [{"type": "json_schema", "schema": SCHEMA}],
    "json_schema": [SCHEMA, json.dumps(SCHEMA), None],
    "regex": ["[ab]{9}"],
    "ebnf": [GRAMMAR],
    "grammar": [GRAMMAR, "", Beside(None, {"json_schema": SCHEMA})],
    "structural_tag": [
        json.dumps({"type": "structural_tag", "format": {"type": "const_string", "value": "abcd"}})
    ],
}
PROMPTS = {
    **each("messages chat_template_kwargs.messages previous_input_messages", OTHER_ASK),
    **each(
        "prompt input text content query instruction instruct instructions system suffix",
        "Rivers run to the sea",
    ),
    **each("input_ids token_ids tokens", [300, 301, 302, 303, 304]),
    **each("texts items queries text_1 text_2 data_1 data_2", ["Rivers run"]),
    **each("documents chat_template_kwargs.documents", [{"title": "Rivers", "text": "They run."}]),
    **each("tools chat_template_kwargs.tools", CHAT_TOOLS, []),
    "tool_choice": [
        Beside(choice, {"tools": CHAT_TOOLS}) for choice in ("none", "required", {"type": "none"})
    ],
    "tool_choice.type": [Beside("function", {"tools": CHAT_TOOLS, "tool_choice.function": {"name": "f"}})],
    **each("chat_template chat_template_kwargs.chat_template", TEMPLATE),
    "chat_template_kwargs": [{"enable_thinking": False}],
    **each("chat_template_kwargs.reasoning_effort chat_template_kwargs.thinking_effort", "low"),
    "chat_template_kwargs.low_effort": [True],
    "chat_template_kwargs.reasoning_type": ["enabled"],
    **each("add_generation_prompt chat_template_kwargs.add_generation_prompt", False),
    "continue_final_message": [Beside(True, {"add_generation_prompt": False})],
    "truncate_prompt_tokens": [1],
    "thinking.type": ["disabled", "enabled"],
    "thinking.display": [Beside("omitted", {"thinking.type": "adaptive"})],
    "previous_response_id": ["resp_0"],
}
SHARED = {
    **each(
        "stream_options.include_usage stream_options.continuous_usage_stats", Beside(True, {"stream": True})
    ),
    "stream": [True],
    "model": ["smollm2:0"],
    "echo": [True, Beside(True, {"logprobs": 1})],
    "include": [["message.output_text.logprobs"]],
    "metadata.user_id": ["ann"],
    "best_of": [2],
    "parallel_tool_calls": [False],
}
# A server for a chat model leaves the routes that pool out of its OpenAPI document.
POOLING = {
    **each("top_n dimensions output_dimension max_tokens_per_doc max_tokens_per_query", 1),
    **each("use_activation return_documents", False),
    "late_chunking_params.chunk_size": [1],
    "encoding_format": ["base64"],
    "embed_dtype": ["float16"],
    "embedding_types": [["float"]],
    "endianness": ["big"],
    "padding": ["max_length"],
    "truncate": ["START"],
    "input_type": ["search_query"],
    "inputs": [[{"content": [{"type": "text", "text": "Rivers run"}]}]],
}
PEERS = {
    **each("kv_transfer_params ec_transfer_params", {"remote_host": "127.0.0.1", "remote_port": PORT}),
    "bootstrap_host": [Beside("127.0.0.1", {"bootstrap_port": PORT, "bootstrap_room": 1})],
    "bootstrap_port": [Beside(PORT, {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1})],
    "custom_params.supernode_peer": [PEER],
    "encoder_urls": [[f"http://{PEER}"]],
    "http_worker_ipc": [f"tcp://{PEER}"],
}
VLLM = {
    "kv_transfer_params.prompt_token_ids": [[300, 301]],
    **each("kv_transfer_params.do_remote_decode extra_args.kv_transfer_params.do_remote_decode", True),
    **each("vllm_xargs.diffusion_seed_canvas extra_args.diffusion_seed_canvas", [300]),
    **each("vllm_xargs.diffusion_read_only vllm_xargs.diffusion_constrained", 1),
    **each("extra_args.diffusion_read_only extra_args.diffusion_constrained", 1),
    "trace_decode_token_ids": [[300, 301]],
    "prompt_logprob_token_ids": [[300]],
}
SGLANG = {
    "lora_path": ["other"],
    "beam_width": [2],
    "use_remaining_context": [True],
    "choice": [["yes", "no"]],
    "stop_regex": ["y+x"],
    "stream_interval": [2],
    **each("spaces_between_special_tokens reasoning.enable reasoning.enabled", False),
    **each("custom_params.thinking_budget max_thinking_tokens", 1),
    **each("custom_params.__sglang_reasoning_open custom_params.__sglang_reasoning_in_grammar", True),
    "custom_params.__sglang_answer_frame": [{}],
    "custom_params.__sglang_reasoning_end_token_ids": [[300]],
    "return_logprob": [True],
    "top_logprobs_num": [Beside(2, {"return_logprob": True})],
    "logprob_start_len": [Beside(0, {"return_logprob": True})],
    "token_ids_logprob": [Beside([300], {"return_logprob": True})],
}
# llama.cpp has no OpenAPI document, so all its fields are here.
LLAMACPP = {
    "samplers": [CHAIN, "ekpmt", ["temperature"], [*CHAIN, "temperature"], "k", []],
    **each("mirostat extra_params.mirostat", 0, 1, 2, 3, True),
    "xtc_probability": [0.5, Beside(0.5, {"temperature": 0})],
    "dynatemp_range": [0, 0.5],
    "repeat_last_n": [-1, 0, 8, 2**32],
    "min_keep": [1, 500, -1],
    **each("typical_p xtc_threshold dry_multiplier mirostat_eta adaptive_target adaptive_decay", 0.4),
    **each("top_n_sigma dry_base dynatemp_exponent mirostat_tau", 1.5),
    **each(
        "dry_allowed_length dry_penalty_last_n n_indent n_keep n_discard n_cache_reuse id_slot chat_format", 1
    ),
    **each("t_max_predict_ms t_max_prompt_ms sse_ping_interval embd_normalize", 1),
    **each("speculative.n_min speculative.n_max speculative.p_min speculative.ngram_m_hits", 1),
    **each("speculative.ngram_size_n speculative.ngram_size_m speculative.ngram_min_hits", 1),
    "speculative.type": ["ngram-simple"],
    **each(
        "verbose timings_per_token post_sampling_probs return_tokens return_progress backend_sampling", True
    ),
    **each("parse_tool_calls reasoning_control add_special with_pieces", True),
    **each("cache_prompt parse_special", False),
    **each("dry_sequence_breakers preserved_tokens reasoning_budget_end_tags", ["x"]),
    **each("reasoning_budget_end_tag reasoning_budget_message", "x"),
    "response_fields": [["content"]],
    "reasoning_format": ["none"],
    "message_spans": [[{"role": "user", "pos": 0, "len": 1}]],
    "grammar_type": ["tool_calls"],
    "grammar_triggers": [[{"type": 2, "value": "zzz"}]],
    "grammar_lazy": [
        False,
        Beside(True, {"grammar": GRAMMAR, "grammar_triggers": [{"type": 2, "value": "zzz"}]}),
    ],
    "generation_prompt": ["", "{"],
    **each("lora extra_params.lora", ADAPTER, []),
    "extra_params": [{}, {"temperature": 1.9, "max_tokens": 5, "logit_bias": {"200": 9}}],
}
LLAMACPP |= {f"extra_params.{name}": values for name, values in PROMPTS.items()}
VALUES = PARAMETERS | PROMPTS | SHARED | POOLING | PEERS | VLLM | SGLANG | LLAMACPP
# Where a route has its own form for a field.
ON_ROUTE = {
    "/v1/responses": {
        "tools": [RESPONSES_TOOLS],
        "tool_choice": [Beside(choice, {"tools": RESPONSES_TOOLS}) for choice in ("none", "required")],
    },
    "/v1/messages": {
        "tools": [MESSAGES_TOOLS],
        "tool_choice": [Beside({"type": choice}, {"tools": MESSAGES_TOOLS}) for choice in ("none", "any")],
    },
}


class Values:
    """The values for one engine's fields. `port` is that of the test's own socket on 127.0.0.1."""

    def __init__(self, openapi: Json, port: int) -> None:
        self.schemas: Json = openapi.get("components", {}).get("schemas", {})
        self.paths: Json = openapi.get("paths", {})
        self.port = port

    def of(self, rng: random.Random, path: str, field: str, is_closed: bool) -> list[Json]:
        """The ways to send a field, each as members by their full paths. It is empty if none is known."""
        name = field.removeprefix("sampling_params.")
        values = ON_ROUTE.get(path, {}).get(name) or VALUES.get(name)
        if not values:
            values = [PEER] if is_closed else self.by_type(rng, path, field)
        # An engine may take a null for anything but silence.
        values = [*values, *[None] * (bool(values) and not is_closed and rng.random() < 0.25)]
        ways = [{field: v.value} | v.others if isinstance(v, Beside) else {field: v} for v in values]
        text = json.dumps(ways).replace(f'"{PORT}"', str(self.port)).replace(PEER, f"127.0.0.1:{self.port}")
        return list(json.loads(text))

    def by_type(self, rng: random.Random, path: str, field: str) -> list[Any]:
        """One value of the type that the route declares, or failing that, that any request declares."""
        body = self.paths.get(path, {}).get("post", {}).get("requestBody", {})
        found = [content["schema"] for content in body.get("content", {}).values()]
        for part in field.split("."):
            found = self.members(found, part)
        found = found or self.members(list(self.schemas.values()), part)
        return [self.example(rng, rng.choice(found), part)] if found else []

    def members(self, schemas: list[Json], name: str) -> list[Json]:
        forms = [form for schema in schemas for form in self.forms(schema)]
        return [form["properties"][name] for form in forms if name in form.get("properties", {})]

    def forms(self, schema: Json) -> list[Json]:
        """A schema's alternatives, other than null."""
        if "$ref" in schema:
            return self.forms(self.schemas.get(schema["$ref"].rpartition("/")[2], {}))
        if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return [form for choice in choices for form in self.forms(choice)]
        return [] if schema.get("type") == "null" else [schema]

    def example(self, rng: random.Random, schema: Json, name: str) -> Any:
        # Where a field takes a value or a list, the list is for a batch.
        form = min(self.forms(schema), key=lambda form: form.get("type") == "array", default={"const": None})
        if "const" in form or "enum" in form:
            return rng.choice(form.get("enum") or [form["const"]])
        match form.get("type"):
            case "boolean":
                return not schema.get("default")
            case "integer" | "number":
                return PORT if name.endswith("port") else rng.choice([1, 1, 2, 0, -1])
            case "array":
                return [self.example(rng, form.get("items", {}), name)]
            case "object":
                properties = form.get("properties", {})
                return {key: self.example(rng, properties[key], key) for key in form.get("required", [])}
            case _:
                # If the engine takes the text for an address, the test's socket will see it call.
                return PEER
