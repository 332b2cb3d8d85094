#!/usr/bin/env python3
"""Measures tokenweir's column of the fault table in docs/faults.md, with default settings unless a row says
otherwise. Needs Linux and Python 3.11."""

import asyncio
import itertools
import json
import random
import re
import signal
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress

from rig import (
    BACKENDS,
    Call,
    Reply,
    Rig,
    Server,
    ask,
    built_binary,
    chat,
    parser_for,
    pool,
    prepare_process,
    rig_for,
)

STREAM_HEAD = b"HTTP/1.1 200 \r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
Script = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


async def killed_mid_stream(rig: Rig) -> str:
    mock = await rig.mock("--token-ms", "20")
    gateway = await rig.gateway(pool(mock.port))
    with await Call.open(gateway.port, chat("Hi", stream=True, max_tokens=9000)) as call:
        head = await call.head()
        mock.kill()
        reply = await call.reply(head)
    return f"last event {reply.body.split(b'data: ')[-1].decode().strip()}; cut: {reply.cut}"


async def one_of_two_refuses(rig: Rig) -> str:
    gateway, mocks = await two_backends(rig)
    mocks[1].kill()
    results = [await timed_chat(gateway, number) for number in range(80)]
    return summarise(results)


async def used_again(rig: Rig) -> str:
    gateway, mocks = await two_backends(rig)
    numbers = itertools.count()
    waits = []
    log = rig.folder / "returned.jsonl"
    for _ in range(10):
        mocks[1].kill()
        await asyncio.sleep(random.uniform(2, 3))
        log.write_text("")
        mocks[1] = await rig.mock("--log", log.name, port=mocks[1].port)
        began = time.monotonic()
        async with asyncio.timeout(90):
            while not re.search(r'"request_id":"(?!tokenweir-)', log.read_text()):
                await timed_chat(gateway, next(numbers))
                await asyncio.sleep(0.01)
        waits.append(time.monotonic() - began)
    return f"median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s of {len(waits)}"


async def both_refuse(rig: Rig) -> str:
    gateway, mocks = await two_backends(rig)
    for mock in mocks:
        mock.kill()
    return describe_reply(await ask(gateway.port, chat("Hi")))


async def one_frozen(rig: Rig) -> str:
    gateway, mocks = await two_backends(rig)
    await asyncio.sleep(random.random())
    mocks[1].signal(signal.SIGSTOP)
    at_once = [asyncio.create_task(timed_chat(gateway, number)) for number in range(40)]
    later = []
    for number in range(40, 140):
        later.append(asyncio.create_task(timed_chat(gateway, number)))
        await asyncio.sleep(0.05)
    results = await asyncio.gather(*at_once)
    held = [took > 1 for _, took in await asyncio.gather(*later)]
    last_sent = max((0.05 * index for index, was_held in enumerate(held) if was_held), default=0)
    return (
        f"{sum(took > 12 for _, took in results)} stuck at 12 s; {summarise(results)}; "
        f"it got its last request after {last_sent:.1f} s"
    )


async def client_leaves(rig: Rig) -> str:
    steps: asyncio.Queue[float] = asyncio.Queue()
    opening = b""

    async def silent(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(opening)
        steps.put_nowait(time.monotonic())
        with suppress(ConnectionError):
            await reader.read()
        steps.put_nowait(time.monotonic())

    gateway = await rig.gateway(pool(await scripted(silent)))
    stages = {
        "not streamed": (False, b""),
        "before the head": (True, b""),
        "before the first event": (True, STREAM_HEAD),
        "in a silent stream": (True, STREAM_HEAD + event(1)),
    }
    worst = dict.fromkeys(stages, 0.0)
    for stage, _ in itertools.product(stages, range(10)):
        streams, opening = stages[stage]
        with await Call.open(gateway.port, chat("Hi", stream=streams)):
            await steps.get()
            await asyncio.sleep(0.05)
            left = time.monotonic()
        worst[stage] = max(worst[stage], await asyncio.wait_for(steps.get(), 30) - left)
    return "worst of 10: " + ", ".join(f"{stage} {seconds * 1000:.1f} ms" for stage, seconds in worst.items())


async def client_stops_reading(rig: Rig) -> str:
    written = 0
    closed = asyncio.Event()

    async def flood(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal written
        writer.write(STREAM_HEAD)
        piece = event(1000) * 16
        with suppress(ConnectionError):
            while written < 210_000_000:
                writer.write(piece)
                await writer.drain()
                written += len(piece)
        closed.set()

    gateway = await rig.gateway(pool(await scripted(flood)))
    before = gateway.megabytes()
    with await Call.open(gateway.port, chat("Hi", stream=True)):
        await asyncio.sleep(10)
        grown = gateway.megabytes() - before
        left = time.monotonic()
    await asyncio.wait_for(closed.wait(), 30)
    return (
        f"{grown:+.1f} MB; the engine wrote {written / 1e6:.1f} MB, "
        f"and saw the hang-up after {(time.monotonic() - left) * 1000:.1f} ms"
    )


async def bad_json(rig: Rig) -> str:
    gateway, _ = await two_backends(rig)
    start = chat("Hi")[:-1]
    bodies = {
        "malformed": start,
        "known key twice": start + b',"top_p":1,"top_p":1}',
        "unknown": start + b',"a":1,"a":2}',
    }
    return "; ".join(
        [f"{name}: {describe_reply(await ask(gateway.port, body))}" for name, body in bodies.items()]
    )


async def large_body(rig: Rig) -> str:
    async def accept(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(whole_reply(b"{}"))

    backend = pool(await scripted(accept))
    body = chat("word " * 20_000_000, temperature=1)
    results = []
    raised = "[limits]\nbody = '128 MiB'\n"
    settings = {
        "default": "",
        "raised": raised,
        "raised, edited": raised + "[models.mock]\nforce = { temperature = 0.2 }",
    }
    for name, config in settings.items():
        gateway = await rig.gateway(backend + config)
        # Like a client that asks first, this one sends no body that will be refused.
        with await Call.open(gateway.port, body, withhold=0 if config else len(body)) as call:
            results.append(
                f"{name}: {describe_reply(await call.reply())}, peak {gateway.megabytes('VmHWM'):.0f} MB"
            )
        gateway.kill()
    return "; ".join(results)


async def signalled(rig: Rig, number: signal.Signals) -> str:
    gateway, _ = await two_backends(rig, "--token-ms", "20")
    calls = [await Call.open(gateway.port, chat(str(n), stream=True, max_tokens=100)) for n in range(8)]
    heads = [await call.head() for call in calls]
    gateway.signal(number)
    replies = await asyncio.gather(*map(Call.reply, calls, heads))
    await asyncio.sleep(1)
    finished = sum(reply.body.endswith(b"[DONE]\n\n") and not reply.cut for reply in replies)
    reloads = sum(entry["type"] == "reload" for entry in rig.entries())
    return f"{finished} of 8 streams finish; exit status {gateway.process.poll()}; {reloads} reloads"


async def two_backends(rig: Rig, *flags: str) -> tuple[Server, list[Server]]:
    mocks = [await rig.mock(*flags), await rig.mock(*flags)]
    return await rig.gateway(pool(*(mock.port for mock in mocks))), mocks


async def timed_chat(gateway: Server, number: int) -> tuple[bool, float]:
    began = time.monotonic()
    reply = await ask(gateway.port, chat(f"{number} is the number", stream=number % 2 == 0))
    return reply.status == 200 and not reply.cut, time.monotonic() - began


def summarise(results: list[tuple[bool, float]]) -> str:
    served, took = zip(*results, strict=True)
    return f"{sum(served)} of {len(served)} served, slowest {max(took):.3f} s"


async def scripted(script: Script) -> int:
    """Starts a backend that leaves each POST's reply to `script`, and returns its port."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            head = await reader.readuntil(b"\r\n\r\n")
            if length := re.search(rb"content-length: ([1-9]\d*)", head):
                await reader.readexactly(int(length[1]))
                await script(reader, writer)
            else:
                writer.write(whole_reply(b'{"data":[{"id":"mock"}]}'))
        writer.close()

    return int((await asyncio.start_server(serve, BACKENDS, 0)).sockets[0].getsockname()[1])


def whole_reply(body: bytes) -> bytes:
    return b"HTTP/1.1 200 \r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


def event(letters: int) -> bytes:
    data = b'data: {"choices":[{"delta":{"content":"%s"}}]}\n\n' % (b"a" * letters)
    return b"%x\r\n%s\r\n" % (len(data), data)


def describe_reply(reply: Reply) -> str:
    return f"{reply.status} {json.loads(reply.body).get('error', {}).get('message', '')}".strip()


ROWS: dict[str, Callable[[Rig], Coroutine[None, None, str]]] = {
    "killed-mid-stream": killed_mid_stream,
    "one-of-two-refuses": one_of_two_refuses,
    "used-again": used_again,
    "both-refuse": both_refuse,
    "one-frozen": one_frozen,
    "client-leaves": client_leaves,
    "client-stops-reading": client_stops_reading,
    "bad-json": bad_json,
    "large-body": large_body,
    "sigterm": lambda rig: signalled(rig, signal.SIGTERM),
    "sighup": lambda rig: signalled(rig, signal.SIGHUP),
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--row", action="append", choices=ROWS, help="only this row (repeatable)")
    args = parser.parse_args()
    binary = args.binary or built_binary()
    prepare_process()
    for name in args.row or ROWS:
        with rig_for(binary) as rig:
            print(f"{name:22}{asyncio.run(ROWS[name](rig))}", flush=True)


if __name__ == "__main__":
    main()
