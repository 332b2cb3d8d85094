"""Runs the gateway under test, and reads what it leaves behind."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from engine import Engine, stop

Json = dict[str, Any]
PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Gateway:
    url: str
    admin: str
    audit: Path

    def post(self, path: str, body: Json, headers: dict[str, str] | None = None) -> tuple[str, Json]:
        """The reply's text, whatever its status, and the request's record."""
        sent = {"content-type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), sent)
        try:
            reply = urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.read().decode(), self.record(reply.headers["x-tokenweir-id"])

    def entries(self, kind: str) -> list[Json]:
        texts = [file.read_text().rpartition("\n")[0] for file in sorted(self.audit.glob("*.jsonl"))]
        entries = [json.loads(line) for text in texts for line in text.splitlines()]
        return [entry for entry in entries if entry["type"] == kind]

    def record(self, request_id: str) -> Json:
        return eventually(lambda: next((r for r in self.entries("request") if r["id"] == request_id), None))

    def findings(self) -> set[str]:
        return {finding["code"] for finding in json.loads(get(f"{self.admin}/api/findings"))}


@contextlib.contextmanager
def gateway(tokenweir: Path, engines: Sequence[Engine], config: str = "", top: str = "") -> Iterator[Gateway]:
    """`engines` make the pool `p`, and `config` goes on from its table. `top` has top-level keys."""
    with tempfile.TemporaryDirectory() as name:
        folder, log = Path(name), Path(name, "log")
        pool = f"[pools.p]\nbackends = {[e.url for e in engines]}"
        (folder / "gateway.toml").write_text(f"{top}\n{pool}\n{config}")
        command = [str(tokenweir), "serve", "--config", "gateway.toml", "--listen", "0", "--admin", "0"]
        with log.open("wb") as out:
            process = subprocess.Popen(command, cwd=folder, stderr=out, process_group=0)

        def addresses() -> re.Match[str] | None:
            assert process.poll() is None, log.read_text()
            return re.search(r"listening on (\S+), admin on (\S+),", log.read_text())

        try:
            found = eventually(addresses)
            eventually(lambda: all(b["up"] for b in json.loads(get(f"{found[2]}/api/state"))["backends"]))
            for engine in engines:
                engine.sampled()  # The gateway's own probes are no test's.
            yield Gateway(found[1], found[2], folder / "audit")
        finally:
            stop(process)


def eventually(look: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        if found := look():
            return found
        time.sleep(0.02)
    pytest.fail(f"nothing came of {look} in {PATIENCE_SECONDS} s")


def get(url: str) -> str:
    with urllib.request.urlopen(url, timeout=PATIENCE_SECONDS) as reply:
        text: str = reply.read().decode()
        return text


def counter(url: str, name: str) -> float:
    """The sum of a metric's series."""
    lines = [line for line in get(f"{url}/metrics").splitlines() if line.startswith(name + "{")]
    assert lines, f"{url} has no {name}"
    return sum(float(line.rsplit(" ", 1)[1]) for line in lines)
