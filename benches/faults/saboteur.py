"""Stands before a mock engine and spoils its generations on demand. All other routes, /health too, pass."""

import asyncio
import json
import random
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from rig import BACKENDS, CHAT, Server

STATUSES = {"500": 500, "503": 503, "429": 429, "404": 404, "401": 401}
# These spoil only a stream.
STREAM_FAULTS = ["error in a stream", "stream breaks off"]
FAULTS = [*STATUSES, *STREAM_FAULTS, "closes", "200, not JSON", "never answers", "500 half the time"]
# It is in every error that is made here, so that a client can tell them from any other.
MARK = "sabotaged"
SLOW_SECONDS = 3
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@dataclass
class Saboteur:
    engine: Server
    port: int = 0
    # One of FAULTS, or "slow", or None while it is sound.
    fault: str | None = None
    # When each client's generation was passed to the engine.
    passed: list[float] = field(default_factory=list)
    # The x-request-id of each generation that was spoilt.
    spoilt: set[str] = field(default_factory=set)
    rng: random.Random = field(default_factory=lambda: random.Random(1))

    @property
    def url(self) -> str:
        return f"http://{BACKENDS}:{self.port}"

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio logs a connection's task that is cancelled, as the open ones are when a benchmark ends.
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            replies, engine = await asyncio.open_connection(self.engine.host, self.engine.port)
            copying = asyncio.create_task(copy(replies, writer))
            try:
                while await self.exchange(reader, writer, engine):
                    pass
            finally:
                copying.cancel()
                engine.close()
        writer.close()

    async def exchange(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, engine: asyncio.StreamWriter
    ) -> bool:
        """Handles one request, and returns whether the connection stays open."""
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(header(head, "content-length") or 0))
        if not head.startswith((f"POST {CHAT} ".encode(), b"POST /v1/completions ")):
            engine.write(head + body)
            return True
        name, fault = header(head, "x-request-id"), self.fault
        if fault == "500 half the time":
            fault = self.rng.choice(["500", None])
        if fault in STREAM_FAULTS and not re.search(rb'"stream":\s*true', body):
            fault = None
        if fault is not None and fault != "slow":
            self.spoilt.add(name)
            return await spoil(fault, reader, writer)
        if fault == "slow":
            await asyncio.sleep(SLOW_SECONDS)
        if not name.startswith("tokenweir-"):
            self.passed.append(time.monotonic())
        engine.write(head + body)
        return True


@asynccontextmanager
async def sabotaged(engine: Server) -> AsyncIterator[Saboteur]:
    saboteur = Saboteur(engine)
    listener = await asyncio.start_server(saboteur.serve, BACKENDS, 0)
    saboteur.port = listener.sockets[0].getsockname()[1]
    try:
        yield saboteur
    finally:
        listener.close()


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def spoil(fault: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    """Answers as `fault` says, and returns whether the connection stays open."""
    if fault in STATUSES:
        writer.write(whole(STATUSES[fault], json.dumps(error(STATUSES[fault]))))
    elif fault == "200, not JSON":
        writer.write(whole(200, f"<html>{MARK}</html>"))
    elif fault == "error in a stream":
        writer.write(stream_start() + event(json.dumps(error(500))) + event("[DONE]") + b"0\r\n\r\n")
    elif fault == "stream breaks off":
        writer.write(stream_start())
        # The pause lets the first token reach the client.
        await asyncio.sleep(0.05)
        return False
    elif fault == "never answers":
        await reader.read()
        return False
    elif fault == "closes":
        return False
    else:
        raise ValueError(f"no fault is called {fault}")
    return True


def header(head: bytes, name: str) -> str:
    found = re.search(rf"\r\n{name}: *(.*?)\r\n", head.decode(), re.IGNORECASE)
    return found[1] if found else ""


def error(status: int) -> dict[str, object]:
    kind, message = "InternalServerError", "CUDA error"
    if status == 404:
        kind, message = "NotFoundError", "The model `mock` does not exist"
    return {"error": {"message": f"{message} ({MARK}).", "type": kind, "param": None, "code": status}}


def whole(status: int, body: str) -> bytes:
    head = f"HTTP/1.1 {status} -\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def stream_start() -> bytes:
    envelope = {"id": MARK, "object": "chat.completion.chunk", "created": 0, "model": "mock"}
    deltas = [{"role": "assistant", "content": ""}, {"content": " the"}]
    chunks = (envelope | {"choices": [{"index": 0, "delta": d, "finish_reason": None}]} for d in deltas)
    return STREAM_HEAD + b"".join(event(json.dumps(chunk)) for chunk in chunks)


def event(data: str) -> bytes:
    text = f"data: {data}\n\n"
    return f"{len(text):x}\r\n{text}\r\n".encode()
