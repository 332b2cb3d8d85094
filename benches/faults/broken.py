#!/usr/bin/env python3
"""Breaks one backend of a pool while its /health stays 200, and counts the requests that fail, before
tokenweir or other routers. Exits with 1 if tokenweir misses a target. Needs Linux and Python 3.11."""

import argparse
import asyncio
import itertools
import json
import math
import random
import shutil
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import peer_routers
from load import Table, cold_text, figure, open_loop, side_by_side, undisturbed
from peer_routers import KEY
from rig import (
    Reply,
    Rig,
    Server,
    ask,
    built_binary,
    chat,
    parser_for,
    prepare_process,
    rig_for,
)
from saboteur import FAULTS, STREAM_FAULTS, Saboteur, sabotaged

OURS = "tokenweir"
FROM_PYPI = ["smg", "vllm-router", "sglang-router", "litellm"]
FROM_PATH = ["nginx", "haproxy"]
# A mock takes about half a second for these.
OUTPUT_TOKENS = 80
# The phases of a trial, and a client's patience, in seconds.
SOUND, BROKEN, MENDED, PATIENCE = 3, 30, 75, 10
# A backend is back once it has had this much of an even share over a window of so many seconds.
BACK_SHARE, BACK_WINDOW = 0.7, 5
# The targets.
MOST_FAILED, MOST_TO_FINDING, MOST_TO_RETURN = 0.03, 5, 60


@dataclass(frozen=True)
class Result:
    failed: float
    to_finding: float
    to_return: float


@dataclass
class Clients:
    router: Server
    only_streams: bool
    rng: random.Random = field(default_factory=lambda: random.Random(1))
    # When each request that has ended was sent, and whether its answer was whole.
    outcomes: list[tuple[float, bool]] = field(default_factory=list)
    # When each request that is open was sent, by its number.
    open_since: dict[int, float] = field(default_factory=dict)

    async def send(self, number: int) -> Reply:
        stream = self.only_streams or self.rng.random() < 0.5
        body = chat(cold_text(self.rng, 100), max_tokens=OUTPUT_TOKENS, stream=stream)
        self.open_since[number] = time.monotonic()
        try:
            async with asyncio.timeout(PATIENCE):
                reply = await ask(self.router.port, body, name=str(number), key=KEY)
        except (TimeoutError, asyncio.IncompleteReadError, ConnectionError):
            reply = Reply(0, b"", cut=True)
        is_whole = reply.status == 200 and not reply.cut and reply.body.count(b" the") == OUTPUT_TOKENS
        self.outcomes.append((self.open_since.pop(number), is_whole))
        return reply

    def failed(self, start: float, end: float) -> float:
        outcomes = [is_whole for sent, is_whole in self.outcomes if start <= sent < end]
        return outcomes.count(False) / len(outcomes)


async def start_router(rig: Rig, name: str, urls: list[str]) -> Server:
    if name == OURS:
        return await rig.gateway(f"[pools.p]\nbackends = {urls}\n")
    return await peer_routers.start(rig, name, urls)


async def seconds_to_finding(gateway: Server, url: str) -> float:
    start = time.monotonic()
    while time.monotonic() < start + BROKEN:
        findings = json.loads((await ask(gateway.ports[1], path="/api/findings")).body)
        if any(found["code"] == "backend_failing" and url in json.dumps(found) for found in findings):
            return time.monotonic() - start
        await asyncio.sleep(0.2)
    return math.inf


async def seconds_to_return(backend: Saboteur, even_rate: float) -> float:
    start = time.monotonic()
    while (now := time.monotonic()) < start + MENDED:
        served = sum(at > max(start, now - BACK_WINDOW) for at in backend.passed)
        if served >= BACK_SHARE * even_rate * BACK_WINDOW:
            return now - start
        await asyncio.sleep(0.2)
    return math.inf


async def trial(args: argparse.Namespace, router: str, size: int, fault: str) -> Result:
    to_finding = to_return = math.nan
    with rig_for(args.binary, args.mock_binary) as rig:
        first, *others = await asyncio.gather(*(rig.mock("--speed", "1") for _ in range(size)))
        async with sabotaged(first) as backend, asyncio.TaskGroup() as tasks:
            # The first and the last place are where a router's ties go.
            urls = [engine.url for engine in others]
            urls.insert(1, backend.url)
            clients = Clients(await start_router(rig, router, urls), fault in STREAM_FAULTS)
            longest = SOUND + BROKEN + MENDED + PATIENCE
            load = tasks.create_task(open_loop(args.rate, longest, clients.send, grace=0))
            await asyncio.sleep(SOUND)
            backend.fault, broke = fault, time.monotonic()
            if router == OURS:
                to_finding = await seconds_to_finding(clients.router, backend.url)
            await asyncio.sleep(broke + BROKEN - time.monotonic())
            backend.fault, mended = None, time.monotonic()
            if router == OURS:
                to_return = await seconds_to_return(backend, args.rate / size)
            while any(sent < mended for sent in clients.open_since.values()):
                await asyncio.sleep(0.2)
            load.cancel()
    # A request of the last second before the fault may meet it.
    if clients.failed(0, broke - 1):
        print(f"WARNING: {router} failed requests before a backend broke.", file=sys.stderr)
    result = Result(clients.failed(broke, mended), to_finding, to_return)
    print(f"{router}, {fault}, 1 of {size}: {result.failed:.1%} failed", file=sys.stderr)
    return result


def cells(table: Table, router: str, result: Result) -> list[str]:
    if router != OURS:
        return [f"{result.failed:.1%}"]
    return [
        table.judge(f"{result.failed:.1%}", result.failed < MOST_FAILED),
        table.judge(figure(result.to_finding, ".1f", " s"), result.to_finding <= MOST_TO_FINDING),
        table.judge(figure(result.to_return, ".0f", " s"), result.to_return <= MOST_TO_RETURN),
    ]


async def measure(args: argparse.Namespace) -> int:
    cases = list(itertools.product(args.routers, args.sizes, args.faults))
    outcomes, is_valid = await undisturbed(side_by_side((trial(args, *case) for case in cases), args.jobs))
    results = dict(zip(cases, outcomes, strict=True))
    columns = ["the backend"]
    for router in args.routers:
        columns += [router, "finding after", "back after"] if router == OURS else [router]
    misses = int(not is_valid)
    for size in args.sizes:
        table = Table(
            f"One backend of {size}: failed in {BROKEN} s, at {args.rate:g} requests a second", columns
        )
        for fault in args.faults:
            row = (cell for name in args.routers for cell in cells(table, name, results[name, size, fault]))
            table.rows.append([fault, *row])
        table.print()
        misses += table.misses
    return misses


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--mock-binary", type=Path, help="the tokenweir that runs the mocks (default: the same)"
    )
    parser.add_argument("--routers", nargs="+", choices=[OURS, *FROM_PYPI, *FROM_PATH], default=[OURS])
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[4, 16], help="backends in the pool")
    parser.add_argument("--rate", type=float, default=40, help="requests a second (default: 40)")
    parser.add_argument("--jobs", type=int, default=8, help="trials that run side by side (default: 8)")
    args = parser.parse_args()
    if min(args.sizes) < 2 or args.rate < 1 or args.jobs < 1:
        parser.error("give at least two backends, one request a second and one job")
    if missing := [name for name in args.routers if name in FROM_PATH and not shutil.which(name)]:
        parser.error(f"not on PATH: {', '.join(missing)}")
    if from_pypi := [name for name in args.routers if name in FROM_PYPI]:
        peer_routers.install(*from_pypi)
    args.binary = args.binary or built_binary()
    prepare_process()
    sys.exit(asyncio.run(measure(args)) > 0)


if __name__ == "__main__":
    main()
