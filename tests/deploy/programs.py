"""Finds the installed tools and runs them. A missing one fails the test, since a skip would hide it."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest

from engine import CACHE

ROOT = Path(__file__).parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
RUN_SECONDS = 1800


def tool(name: str) -> Path:
    path = CACHE / "deploy/bin" / name
    if not path.is_file():
        pytest.fail(f"{path} is missing: run tests/deploy/install.sh", pytrace=False)
    return path


def attempt(
    *command: str | Path, cwd: Path = ROOT, env: Mapping[str, str] | None = None, stdin: str = ""
) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, **(env or {})}
    return subprocess.run(
        command, cwd=cwd, env=environment, input=stdin, capture_output=True, text=True, timeout=RUN_SECONDS
    )


def output(
    *command: str | Path, cwd: Path = ROOT, env: Mapping[str, str] | None = None, stdin: str = ""
) -> str:
    """The standard output of a command that must succeed."""
    return succeeded(attempt(*command, cwd=cwd, env=env, stdin=stdin))


def succeeded(ran: subprocess.CompletedProcess[str]) -> str:
    assert ran.returncode == 0, f"{ran.args}\n{ran.stdout}\n{ran.stderr}"
    return ran.stdout
