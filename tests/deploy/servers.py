"""Gateways, mock engines and Valkey on loopback. Each ends with its `with` block."""

import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from engine import fail, free_port, stop
from gateway import PATIENCE_SECONDS, Json, eventually
from programs import tool


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    log: Path

    def says(self, pattern: str) -> re.Match[str]:
        """Waits for it in the log."""

        def found() -> re.Match[str] | None:
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log.read_text())
            if ended and not match:
                fail(f"the process ended with status {self.process.returncode}", self.log)
            return match

        return eventually(found)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass(frozen=True)
class Listener(Server):
    url: str

    @property
    def port(self) -> int:
        return int(self.url.rsplit(":", 1)[1])


@dataclass(frozen=True)
class Replica(Listener):
    admin: str
    token: str | None

    def chat(self, prompt: str = "Hello", **fields: Any) -> HTTPResponse | urllib.error.HTTPError:
        """The open reply, whatever its status."""
        body = {"model": "mock", "messages": [{"role": "user", "content": prompt}], "max_tokens": 4, **fields}
        headers = {"content-type": "application/json"}
        return reply(f"{self.url}/v1/chat/completions", headers, json.dumps(body).encode())

    def ask(self, path: str) -> tuple[int, str]:
        """The status and the text of an admin route."""
        headers = {"authorization": f"Bearer {self.token}"} if self.token else {}
        with reply(self.admin + path, headers) as answer:
            return answer.status, answer.read().decode()

    def state(self) -> Json:
        return json.loads(self.ask("/api/state")[1])

    def up(self) -> set[str]:
        """The names of the backends that are."""
        return {backend["backend"] for backend in self.state()["backends"] if backend["up"]}

    def findings(self) -> dict[str, Json]:
        return {finding["code"]: finding for finding in json.loads(self.ask("/api/findings")[1])}


@contextlib.contextmanager
def running(
    command: Sequence[str | Path], folder: Path, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Runs it in `folder`, where its log goes too."""
    prefix = f"{Path(command[0]).name}-"
    with tempfile.NamedTemporaryFile(dir=folder, prefix=prefix, suffix=".log", delete=False) as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        yield Server(process, Path(log.name))
    finally:
        if process.poll() is None:
            stop(process)


@contextlib.contextmanager
def replica(
    command: Sequence[str | Path],
    folder: Path,
    env: Mapping[str, str] | None = None,
    token: str | None = None,
) -> Iterator[Replica]:
    """`command` is a `tokenweir serve`."""
    with running(command, folder, env) as server:
        found = server.says(r"listening on (\S+), admin on (\S+),")
        yield Replica(server.process, server.log, found[1], found[2], token)


@contextlib.contextmanager
def mock(tokenweir: Path, folder: Path, *args: str, listen: str = "127.0.0.1:0") -> Iterator[Listener]:
    with running([tokenweir, "mock-engine", "--listen", listen, *args], folder) as server:
        yield Listener(server.process, server.log, server.says(r"listening on (\S+)\n")[1])


@contextlib.contextmanager
def valkey(folder: Path, *args: str, port: int | None = None) -> Iterator[Listener]:
    """It keeps nothing on disk, so a new one on the same port starts empty."""
    port = port or free_port()
    command = [tool("valkey-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", "", *args]
    with running(command, folder) as server:
        server.says("Ready to accept connections")
        yield Listener(server.process, server.log, f"redis://127.0.0.1:{port}")


def reply(
    url: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
) -> HTTPResponse | urllib.error.HTTPError:
    try:
        request = urllib.request.Request(url, body, dict(headers or {}))
        return urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        return error


def free_ports(count: int) -> list[int]:
    """All different, which several calls of `free_port` need not give."""
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
