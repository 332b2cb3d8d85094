"""The fields that llama.cpp reads on each route.

It has no OpenAPI document, so this list was read from tools/server/ at commits af6528e6d and f5e6915c2.
Each part names its source. For another build, read those functions again, and then add it to CHECKED.
"""

import json
import urllib.request

from engine import Engine
from gateway import PATIENCE_SECONDS, get

# `build_info` in /props. This one is conda-forge's package of build 9222.
CHECKED = {"b1-3c585b3"}

# server-schema.cpp, make_llama_cmpl_schema. In older builds: server-task.cpp, params_from_json_cmpl.
SCHEMA = """
    verbose timings_per_token stream stream_options.include_usage cache_prompt return_tokens return_progress
    sse_ping_interval n_predict max_completion_tokens max_tokens n_indent n_keep n_discard n_cmpl n
    n_cache_reuse t_max_predict_ms response_fields top_k top_p min_p top_n_sigma xtc_probability
    xtc_threshold typical_p temperature dynatemp_range dynatemp_exponent repeat_last_n repeat_penalty
    frequency_penalty presence_penalty dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay seed n_probs
    logprobs min_keep backend_sampling post_sampling_probs lora json_schema grammar grammar_type
    grammar_lazy grammar_triggers preserved_tokens chat_format chat_parser reasoning_format
    generation_prompt parse_tool_calls continue_final_message echo reasoning_control reasoning_budget_tokens
    reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_message
    logit_bias ignore_eos stop samplers
"""
# The same functions, in code that is commented out.
DISABLED = """
    t_max_prompt_ms speculative.n_min speculative.n_max speculative.p_min speculative.type
    speculative.ngram_size_n speculative.ngram_size_m speculative.ngram_m_hits speculative.ngram_min_hits
"""
# server-context.cpp, handle_completions_impl.
NATIVE = f"{SCHEMA} {DISABLED} prompt id_slot message_spans"
# server-common.cpp, oaicompat_chat_params_parse, which copies all other members into the native request.
CHAT = f"""{NATIVE}
    messages tools tool_choice parallel_tool_calls response_format add_generation_prompt
    chat_template_kwargs reasoning_effort thinking_budget_tokens top_logprobs
"""
# server-chat.cpp, server_chat_convert_responses_to_chatcmpl, which starts from a copy of the body.
RESPONSES = f"""{CHAT}
    input instructions previous_response_id max_output_tokens reasoning.effort text.format extra_params
"""
# server-chat.cpp, server_chat_convert_anthropic_to_oai.
MESSAGES = """
    system messages tools tool_choice stop_sequences max_tokens temperature top_p top_k stream
    chat_template_kwargs id_slot thinking.type thinking.budget_tokens output_config.effort metadata.user_id
    extra_params
"""
# The routes without a sampler are in server-context.cpp.
RERANK = "query documents texts top_n"
FIELDS = {
    "/completion": NATIVE,
    "/v1/completions": NATIVE,
    "/v1/chat/completions": CHAT,
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/embeddings": "input content encoding_format embd_normalize",
    "/rerank": RERANK,
    "/v1/rerank": RERANK,
    "/tokenize": "content add_special parse_special with_pieces",
    "/detokenize": "tokens",
}
# The server shows these among a request's parameters, and works them out itself.
DERIVED = {"reasoning_in_content", "speculative.types"}


def request_fields(engine: Engine) -> dict[str, set[str]]:
    """The fields of each route. Fails if the running engine shows that the list may be out of date."""
    props = json.loads(get(f"{engine.url}/props"))
    assert props["build_info"] in CHECKED, f"{__file__} was not checked for build {props['build_info']}"

    # A slot shows its parameters only after it has run a request.
    body = json.dumps({"prompt": "Hi", "n_predict": 1}).encode()
    with urllib.request.urlopen(f"{engine.url}/completion", body, timeout=PATIENCE_SECONDS):
        slot = engine.sampled()[-1]
    shown = {*props["default_generation_settings"]["params"], *slot["params"]}
    missing = shown - DERIVED - set(NATIVE.split())
    assert not missing, f"the engine has parameters that {__file__} lacks: {sorted(missing)}"

    # In router mode, every route reads `model` (server-models.cpp).
    return {path: {"model", *names.split()} for path, names in FIELDS.items()}
