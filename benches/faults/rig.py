"""Processes on loopback that end with the benchmark, and an HTTP client that shows how a reply ended."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CHAT = "/v1/chat/completions"
# Backends have a loopback address to themselves, so nothing else takes the port of one that was killed.
BACKENDS = "127.0.0.2"


def built_binary() -> Path:
    subprocess.run(["cargo", "build", "--profile", "dist", "--bin", "tokenweir"], cwd=ROOT, check=True)
    return ROOT / "target/dist/tokenweir"


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    ports: list[int]
    stderr: Path

    @property
    def port(self) -> int:
        return self.ports[0]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def signal(self, number: signal.Signals) -> None:
        self.process.send_signal(number)

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6

    def open_files(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))


class Rig:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary = binary.resolve()
        self.folder = folder
        self.config = folder / "gateway.toml"
        self.servers: list[Server] = []

    async def mock(self, *flags: str, port: int = 0) -> Server:
        return await self.start("mock-engine", "--listen", f"{BACKENDS}:{port}", *flags)

    async def gateway(self, config: str) -> Server:
        self.config.write_text(config)
        return await self.start(
            "serve", "--config", self.config.name, "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"
        )

    async def start(self, *args: str) -> Server:
        stderr = self.folder / f"{len(self.servers)}.stderr"
        with stderr.open("wb") as file:
            server = Server(subprocess.Popen([self.binary, *args], cwd=self.folder, stderr=file), [], stderr)
        self.servers.append(server)
        async with asyncio.timeout(30):
            while not (line := re.search(r"listening on .*\n", stderr.read_text())):
                if server.process.poll() is not None:
                    raise RuntimeError(f"{args[0]} did not start: {stderr.read_text()}")
                await asyncio.sleep(0.005)
        server.ports = [int(port) for port in re.findall(r":(\d+)", line[0])]
        return server

    def entries(self) -> Iterator[dict[str, Any]]:
        for path in sorted((self.folder / "audit").glob("*.jsonl")):
            with path.open() as lines:
                yield from (json.loads(line) for line in lines if line.endswith("\n"))


@contextmanager
def rig_for(binary: Path) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="tokenweir-faults-") as folder:
        rig = Rig(binary, Path(folder))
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


@dataclass
class Call:
    """One request on a connection of its own. Leaving its `with` block hangs up."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def open(
        cls, port: int, body: bytes, *, path: str = CHAT, name: str = "-", withhold: int = 0, window: int = 0
    ) -> "Call":
        """Sends a request but for its last `withhold` bytes. `window` sizes the receive buffer."""
        connection = socket.socket()
        if window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", port))
        reader, writer = await asyncio.open_connection(sock=connection)
        head = (
            f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\n"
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
            if length := re.search(rb"content-length: (\d+)", head):
                pieces.append(await self.reader.readexactly(int(length[1])))
            else:
                while size := int(await self.reader.readuntil(b"\r\n"), 16):
                    pieces.append((await self.reader.readexactly(size + 2))[:-2])
                    if pause:
                        await asyncio.sleep(pause)
        except (asyncio.IncompleteReadError, ConnectionError):
            return Reply(status, b"".join(pieces), cut=True)
        return Reply(status, b"".join(pieces), cut=False)


async def ask(port: int, body: bytes = b"", path: str = CHAT) -> Reply:
    with await Call.open(port, body, path=path) as call:
        return await call.reply()
