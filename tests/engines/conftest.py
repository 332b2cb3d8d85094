"""The binary under test and one engine of each kind, started on first use.

Every engine has sampling defaults that differ from its built-in ones, so a test can tell a model's
default from a value that was sent. For other settings, use `engine.running`.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from engine import Engine, running

ROOT = Path(__file__).parents[2]
# The launchers of SGLang and llama.cpp put the same values into their "tuned" models.
TUNED = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.02, "repetition_penalty": 1.05}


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
def sglang(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    folder = tmp_path_factory.mktemp("sglang")
    with running("sglang", folder, ["--enable-cache-report"], {"SGLANG_MODEL": "tuned"}) as engine:
        yield engine


@pytest.fixture(scope="session")
def llamacpp(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    with running("llamacpp", tmp_path_factory.mktemp("llamacpp"), env={"LLAMACPP_MODEL": "tuned"}) as engine:
        yield engine
