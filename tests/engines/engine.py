"""Starts a real engine on loopback and stops it again.

An engine that is missing, dies or never gets ready fails the test. A skip would let a run pass
without having tested anything.
"""

import contextlib
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import NoReturn

import pytest

from sampled import Entry, RecordFile, Slots

CACHE = Path(os.environ.get("TOKENWEIR_CACHE") or Path.home() / ".cache/tokenweir").absolute()
MODEL = "smollm2"
START_SECONDS = 600
STOP_SECONDS = 30
LOG_TAIL_LINES = 40
# NIXL moves a KV cache over TCP on loopback, and asks no cloud for its credentials.
NIXL_ON_LOOPBACK = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "AWS_EC2_METADATA_DISABLED": "true"}


@dataclass(frozen=True)
class Launcher:
    """How to drive one of the launcher scripts."""

    dir_variable: str
    ready_path: str
    # Names the file that gets the sampling parameters. Without one, /slots has them.
    record_variable: str | None
    args: tuple[str, ...] = ()


LAUNCHERS = {
    "vllm": Launcher("ENGINE_DIR", "/health", "TORCH_CPU_RECORD", ("--served-model-name", MODEL)),
    "sglang": Launcher("SGLANG_DIR", "/ready", "EFFECTIVE_LOG"),
    "llamacpp": Launcher("LLAMACPP_DIR", "/health", None),
}


@dataclass(frozen=True)
class Engine:
    name: str
    url: str
    model: str
    log: Path
    # What reached the sampler since the last call, in the engine's own words.
    sampled: Callable[[], list[Entry]]
    # The model's generation_config.json, on SGLang, which reports none of its defaults on any route.
    generation_config: Path | None
    # Ends it at once, as a crash would.
    kill: Callable[[], None] | None = None


@contextlib.contextmanager
def running(
    name: str,
    folder: Path,
    args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    port: int | None = None,
) -> Iterator[Engine]:
    """Runs the engine `name` with more arguments and environment. Its log goes into `folder`."""
    launcher, port = LAUNCHERS[name], port or free_port()
    url = f"http://127.0.0.1:{port}"
    log, record = folder / f"{name}-{port}.log", folder / f"{name}-{port}.jsonl"
    if not (CACHE / name).is_dir():
        pytest.fail(f"{name} is not installed in {CACHE}: run tests/engines/install.sh", pytrace=False)

    environment = {**os.environ, launcher.dir_variable: str(CACHE / name), **(env or {})}
    if launcher.record_variable:
        environment[launcher.record_variable] = str(record.absolute())
        sampled = RecordFile(record).take
    else:
        environment["LLAMA_SERVER_SLOTS_DEBUG"] = "1"
        sampled = Slots(url).take
    config = CACHE / name / environment.get("SGLANG_MODEL", "plain") / "generation_config.json"

    command = [str(Path(__file__).with_name(f"{name}.sh")), "serve", str(port), *launcher.args, *args]
    with log.open("wb") as out:
        # A process group of its own lets `stop` reach the workers and nothing else.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=out, process_group=0
        )
    was_killed = False

    def kill() -> None:
        nonlocal was_killed
        was_killed = True
        os.killpg(process.pid, signal.SIGKILL)

    try:
        wait_until_ready(process, url + launcher.ready_path, log)
        sampled()  # Warm-up requests are no test's.
        yield Engine(name, url, MODEL, log, sampled, config if name == "sglang" else None, kill)
        if process.poll() is not None and not was_killed:
            fail(f"the engine died during the tests, with status {process.returncode}", log)
    finally:
        stop(process)


def free_port() -> int:
    """A free loopback port. The next one is free too, because SGLang takes it."""
    for _ in range(100):
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port: int = first.getsockname()[1]
            with contextlib.suppress(OSError, OverflowError):
                second.bind(("127.0.0.1", port + 1))
                return port
    pytest.fail("found no two free loopback ports in a row")


def wait_until_ready(process: subprocess.Popen[bytes], url: str, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        if process.poll() is not None:
            fail(f"the process ended with status {process.returncode} before {url} answered", log)
        with contextlib.suppress(OSError, HTTPException), urllib.request.urlopen(url, timeout=5):
            return
        time.sleep(0.2)
    fail(f"{url} did not answer within {START_SECONDS} s", log)


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait(STOP_SECONDS)


def fail(what: str, log: Path) -> NoReturn:
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])
    pytest.fail(f"{what}. The end of {log}:\n{tail}", pytrace=False)
