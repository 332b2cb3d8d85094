"""The binary under test and one engine of each kind, started on first use.

Every engine has sampling defaults that differ from its built-in ones, so a test can tell a model's
default from a value that was sent. For other settings, use `engine.running`.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from engine import CACHE, Engine, running

ROOT = Path(__file__).parents[2]
# The launchers of SGLang and llama.cpp put the same values into their "tuned" models.
TUNED = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.02, "repetition_penalty": 1.05}
# Tokens of SmolLM2 that chat never uses, and what each stands in for.
MARKERS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}
# As in Qwen3's template, thinking is switched off by an empty block of reasoning in the generation prompt.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def tokenweir() -> Path:
    binary = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/tokenweir"
    if not binary.is_file():
        pytest.fail(f"{binary} is missing: run cargo build", pytrace=False)
    return binary


@pytest.fixture(scope="session")
def vllm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    args = ["--enable-prompt-tokens-details", "--enable-scale-out"]
    args += ["--override-generation-config", json.dumps(TUNED)]
    with running("vllm", tmp_path_factory.mktemp("vllm"), args, {"ENGINE_FAST": "0"}) as engine:
        yield engine


@pytest.fixture(scope="session")
def vllm_with_extras(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    """A fast vLLM with the adapters `a` and `b`, reasoning and tool parsers, and its optional fields on."""
    folder = tmp_path_factory.mktemp("vllm")
    for seed, name in enumerate("ab"):
        make = [
            CACHE / "vllm/venv/bin/python",
            Path(__file__).with_name("tiny_lora.py"),
            folder / name,
            str(seed),
        ]
        subprocess.run(make, check=True, timeout=120)
    args = ["--enable-lora", "--max-lora-rank", "8", "--lora-modules", f"a={folder}/a", f"b={folder}/b"]
    args += ["--enable-prompt-tokens-details", "--scheduling-policy", "priority"]
    args += ["--scheduler-cls", "vllm_torch_cpu.scheduler.RecordingScheduler"]
    args += ["--tokenizer", str(thinking_tokenizer(folder / "tokenizer")), "--reasoning-parser", "qwen3"]
    args += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-scale-out"]
    args += ["--trust-request-chat-template", "--enable-prompt-token-ids", "--enable-trace-replay"]
    # Only dev mode has /server_info, which shows the parser.
    env = {"ENGINE_FAST": "1", "VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with running("vllm", folder, args, env) as engine:
        yield engine


def thinking_tokenizer(folder: Path) -> Path:
    """Writes a copy of SmolLM2's tokenizer that has Qwen3's markers, and its switch for thinking."""
    hub = Path(
        os.environ.get("HF_HOME", CACHE / "vllm/hf"), "hub/models--HuggingFaceTB--SmolLM2-135M-Instruct"
    )
    text = (hub / "snapshots" / (hub / "refs/main").read_text() / "tokenizer.json").read_text()
    for unused, marker in MARKERS.items():
        text = text.replace(f'"{unused}"', f'"{marker}"')
    tokenizer = json.loads(text)
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] not in MARKERS.values()
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE,
    }
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def sglang(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    folder = tmp_path_factory.mktemp("sglang")
    args = ["--enable-cache-report", "--enable-response-store"]
    with running("sglang", folder, args, {"SGLANG_MODEL": "tuned"}) as engine:
        yield engine


@pytest.fixture(scope="session")
def llamacpp(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    with running("llamacpp", tmp_path_factory.mktemp("llamacpp"), env={"LLAMACPP_MODEL": "tuned"}) as engine:
        yield engine


@pytest.fixture(scope="session", autouse=True)
def no_measurements() -> Iterator[None]:
    """Most tests count what an engine gets. Those about measuring say `measure = true`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENWEIR_MEASURE", "false")
        yield
