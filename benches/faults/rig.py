"""Processes on loopback that end with the benchmark, and an HTTP client that shows how a reply ended."""

import argparse
import asyncio
import json
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("TOKENWEIR_CACHE") or Path.home() / ".cache/tokenweir")
CHAT = "/v1/chat/completions"
# Backends have a loopback address to themselves, so nothing else takes the port of one that was killed.
BACKENDS = "127.0.0.2"
UNUSED_PORTS = iter(random.sample(range(12_000, 30_000), 4096))


def built_binary() -> Path:
    subprocess.run(["cargo", "build", "--profile", "dist", "--bin", "tokenweir"], cwd=ROOT, check=True)
    return ROOT / "target/dist/tokenweir"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--binary",
        type=Path,
        default=os.environ.get("TOKENWEIR"),
        help="the tokenweir to test (default: $TOKENWEIR, or build one)",
    )
    return parser


def prepare_process() -> None:
    """Allows for many connections, and lets SIGTERM end the servers as Ctrl-C does."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def free_port() -> int:
    """Returns a port below those of outgoing connections, one of which could take it before it is bound."""
    for port in UNUSED_PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no port is free")


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    ports: list[int]
    stderr: Path
    host: str = "127.0.0.1"

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    @property
    def port(self) -> int:
        return self.ports[0]

    def kill(self) -> None:
        if self.process.poll() is None:
            # Engines and other routers have workers, which are in the group that `Rig.spawn` made.
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def signal(self, number: signal.Signals) -> None:
        self.process.send_signal(number)

    async def scrape(self) -> "Metrics":
        # A gateway's metrics are on its second port, and an engine has only one.
        return Metrics((await ask(self.ports[-1], path="/metrics", host=self.host)).body.decode())

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6

    def open_files(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))


@dataclass
class Metrics:
    page: str

    def series(self, name: str) -> list[float]:
        return [float(value) for value in re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.page, re.MULTILINE)]

    def total(self, name: str) -> float:
        if not (values := self.series(name)):
            raise LookupError(f"there is no metric {name}")
        return sum(values)


class Rig:
    def __init__(self, binary: Path, folder: Path, mock_binary: Path | None = None) -> None:
        self.binary = binary.resolve()
        self.mock_binary = (mock_binary or binary).resolve()
        self.folder = folder
        self.config = folder / "gateway.toml"
        self.servers: list[Server] = []

    async def mock(self, *flags: str, port: int = 0) -> Server:
        mock = await self.start(self.mock_binary, "mock-engine", "--listen", f"{BACKENDS}:{port}", *flags)
        mock.host = BACKENDS
        return mock

    async def gateway(self, config: str) -> Server:
        self.config.write_text(config)
        return await self.start(
            self.binary,
            "serve",
            "--config",
            self.config.name,
            "--listen",
            "127.0.0.1:0",
            "--admin",
            "127.0.0.1:0",
        )

    def spawn(self, command: Sequence[str | Path], port: int = 0, env: Mapping[str, str] = {}) -> Server:
        """Starts a program that may not listen yet."""
        stderr = self.folder / f"{len(self.servers)}.stderr"
        with stderr.open("wb") as file:
            process = subprocess.Popen(
                command, cwd=self.folder, env={**os.environ, **env}, stdout=file, stderr=file, process_group=0
            )
        self.servers.append(Server(process, [port], stderr))
        return self.servers[-1]

    async def start(self, binary: Path, *args: str) -> Server:
        # Measurements would count as the engines' load. A benchmark of them says `measure = true`.
        server = self.spawn([binary, *args], env={"TOKENWEIR_MEASURE": "false"})
        stderr = server.stderr
        async with asyncio.timeout(30):
            while not (line := re.search(r"listening on .*\n", stderr.read_text())):
                if server.process.poll() is not None:
                    raise RuntimeError(f"{args[0]} did not start: {stderr.read_text()}")
                await asyncio.sleep(0.02)
        server.ports = [int(port) for port in re.findall(r":(\d+)", line[0])]
        return server

    def entries(self) -> Iterator[dict[str, Any]]:
        """Reads the log. A closed segment needs zstd, on PATH or from tests/deploy/install.sh."""
        for path in sorted((self.folder / "audit").iterdir()):
            if path.suffix == ".jsonl":
                text = path.read_bytes()
            elif path.suffix == ".zst" and not path.with_suffix("").exists():
                text = subprocess.check_output(
                    [shutil.which("zstd") or CACHE / "deploy/bin/zstd", "-dc", path]
                )
            else:
                continue
            yield from map(json.loads, text.split(b"\n")[:-1])


@contextmanager
def rig_for(binary: Path, mock_binary: Path | None = None) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="tokenweir-faults-") as folder:
        rig = Rig(binary, Path(folder), mock_binary)
        try:
            yield rig
        finally:
            for server in rig.servers:
                server.kill()


def pool(*ports: int, name: str = "p") -> str:
    return f"[pools.{name}]\nbackends = {[f'http://{BACKENDS}:{port}' for port in ports]}\n"


def chat(text: str, **fields: object) -> bytes:
    body = {
        "model": "mock",
        "messages": [{"role": "user", "content": text}],
        "max_tokens": 4,
        "ignore_eos": True,
    }
    return json.dumps(body | fields).encode()


@dataclass
class Reply:
    status: int
    body: bytes
    cut: bool
    head: bytes = b""


@dataclass
class Call:
    """One request on a connection of its own. Leaving its `with` block hangs up."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def open(
        cls,
        port: int,
        body: bytes,
        *,
        path: str = CHAT,
        name: str = "-",
        withhold: int = 0,
        window: int = 0,
        host: str = "127.0.0.1",
        key: str = "",
        method: str = "",
    ) -> "Call":
        """Sends a request but for its last `withhold` bytes. `window` sizes the receive buffer."""
        connection = socket.socket()
        if window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        connection.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(connection, (host, port))
        except BaseException:
            connection.close()
            raise
        reader, writer = await asyncio.open_connection(sock=connection)
        method = method or ("POST" if body else "GET")
        authorization = f"authorization: Bearer {key}\r\n" if key else ""
        head = (
            f"{method} {path} HTTP/1.1\r\nhost: {host}:{port}\r\n{authorization}"
            f"x-request-id: {name}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body[: len(body) - withhold])
        return cls(reader, writer)

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *_: object) -> None:
        self.writer.close()

    async def head(self) -> bytes:
        return await self.reader.readuntil(b"\r\n\r\n")

    async def reply(self, head: bytes = b"", pause: float = 0) -> Reply:
        """Reads to the end, with `pause` seconds after each chunk."""
        head = head or await self.head()
        status = int(head.split()[1])
        pieces = []
        try:
            if length := re.search(rb"content-length: (\d+)", head, re.IGNORECASE):
                pieces.append(await self.reader.readexactly(int(length[1])))
            else:
                while size := int(await self.reader.readuntil(b"\r\n"), 16):
                    pieces.append((await self.reader.readexactly(size + 2))[:-2])
                    if pause:
                        await asyncio.sleep(pause)
        except (asyncio.IncompleteReadError, ConnectionError):
            return Reply(status, b"".join(pieces), cut=True, head=head)
        return Reply(status, b"".join(pieces), cut=False, head=head)


async def ask(
    port: int,
    body: bytes = b"",
    path: str = CHAT,
    *,
    host: str = "127.0.0.1",
    name: str = "-",
    key: str = "",
    method: str = "",
) -> Reply:
    with await Call.open(port, body, path=path, host=host, name=name, key=key, method=method) as call:
        return await call.reply()


async def until_answered(server: Server, path: str, body: bytes = b"", key: str = "") -> None:
    """Waits for a program that is starting to answer 200."""
    async with asyncio.timeout(600):
        while server.process.poll() is None:
            with suppress(OSError, asyncio.IncompleteReadError):
                if (await ask(server.port, body, path, key=key)).status == 200:
                    return
            await asyncio.sleep(0.5)
    raise RuntimeError(f"{server.process.args!r} did not start: {server.stderr.read_text()[-2000:]}")
