"""Keeps a backlog before engines, mock or real, and sees where it waits and how fast it is served."""

import asyncio
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from load import Table, figure
from options import config
from rig import Rig, Server, ask

# The targets: the queue's share of all that waits, and its throughput as a share of that without it.
LEAST_HELD = 0.75
LEAST_THROUGHPUT = 0.97
# A backend that joins must take this much of an even share.
LEAST_OF_SHARE = 0.6
SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Backlog:
    """Clients that each send their next request when the last has ended."""

    clients: int
    sequences_each: int
    body: Callable[[], bytes]
    warm_up: float
    seconds: float


@dataclass(frozen=True)
class Sample:
    """All but the tokens count sequences."""

    at: float
    held: float
    waiting: float
    running: float
    tokens: float


@dataclass(frozen=True)
class Steady:
    held: float
    waiting: float
    running: float
    tokens_per_second: float
    # What a backend that joined served of the sequences that waited then, if one joined.
    joiner_share: float | None


async def sample(gateway: Server, engines: list[Server], sequences_each: int) -> Sample:
    ours, *theirs = await asyncio.gather(*(server.scrape() for server in [gateway, *engines]))
    waiting, running, tokens = (
        sum(metrics.total(f"vllm:{name}") for metrics in theirs)
        for name in ("num_requests_waiting", "num_requests_running", "generation_tokens_total")
    )
    held = ours.total("tokenweir_queue_requests") * sequences_each
    return Sample(time.monotonic(), held, waiting, running, tokens)


async def watch(gateway: Server, engines: list[Server], sequences_each: int, seconds: float) -> list[Sample]:
    end = time.monotonic() + seconds
    samples = []
    while time.monotonic() < end:
        samples.append(await sample(gateway, engines, sequences_each))
        await asyncio.sleep(SAMPLE_SECONDS)
    return samples


async def steady(
    rig: Rig, engines: list[Server], backlog: Backlog, settings: str = "", joiner: Server | None = None
) -> Steady:
    """Measures under a new gateway. A joiner comes as the clients stop, so it finds only the backlog."""
    gateway = await rig.gateway(config(engines, settings))
    is_sending = True
    share = None

    async def client(number: int) -> None:
        # The load rises over half of the warm-up, so what is measured is not the remains of one burst.
        await asyncio.sleep(backlog.warm_up / 2 * number / backlog.clients)
        while is_sending:
            reply = await ask(gateway.port, backlog.body())
            if reply.status != 200 or reply.cut or b'"error"' in reply.body:
                raise RuntimeError(f"a request failed with {reply.status}: {reply.body[-300:]!r}")

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(client(number)) for number in range(backlog.clients)]
        await asyncio.sleep(backlog.warm_up)
        samples = await watch(gateway, engines, backlog.sequences_each, backlog.seconds)
        is_sending = False
        if joiner:
            last = await sample(gateway, engines, backlog.sequences_each)
            rig.config.write_text(config([*engines, joiner], settings))
            gateway.signal(signal.SIGHUP)
            async with asyncio.timeout(300):
                await asyncio.wait(clients)
            # The joiner's own counter would include the gateway's probes. The log is a moment behind.
            await asyncio.sleep(0.5)
            served = sum(e["type"] == "request" and e.get("backend") == joiner.url for e in rig.entries())
            share = served * backlog.sequences_each / max(1, last.held + last.waiting)
        for task in clients:
            task.cancel()
    gateway.kill()
    return Steady(
        statistics.mean(s.held for s in samples),
        statistics.mean(s.waiting for s in samples),
        statistics.mean(s.running for s in samples),
        # A counter moves in steps, so a line through all samples is closer than one through the two ends.
        statistics.linear_regression([s.at for s in samples], [s.tokens for s in samples]).slope,
        share,
    )


def table(title: str) -> Table:
    columns = ["case", "waiting in the queue", "in the engines", "running (with `off`)", "tokens a second"]
    return Table(title, [*columns, "of `off`", "a joiner's share of the backlog"])


def add_row(table: Table, name: str, ours: list[Steady], off: list[Steady], engines: int) -> None:
    """Adds the means of the rounds."""
    held = statistics.mean(run.held for run in ours)
    waiting = statistics.mean(run.waiting for run in ours)
    running, running_off = (statistics.mean(run.running for run in runs) for runs in (ours, off))
    rate, rate_off = (statistics.mean(run.tokens_per_second for run in runs) for runs in (ours, off))
    ratios = [a.tokens_per_second / b.tokens_per_second for a, b in zip(ours, off, strict=True)]
    spread = f" ({min(ratios):.3f} to {max(ratios):.3f})" if len(ratios) > 1 else ""
    share = statistics.mean(run.joiner_share for run in ours if run.joiner_share is not None)
    even = 1 / (engines + 1)
    table.rows.append(
        [
            name,
            table.judge(f"{held:.0f}", held > LEAST_HELD * (held + waiting)),
            f"{waiting:.1f}",
            f"{running:.1f} ({running_off:.1f})",
            f"{rate:,.0f}",
            table.judge(f"{rate / rate_off:.3f}{spread}", rate >= LEAST_THROUGHPUT * rate_off),
            table.judge(f"{figure(share, '.0%')} (even: {even:.0%})", share >= LEAST_OF_SHARE * even),
        ]
    )
