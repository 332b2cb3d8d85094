"""Load at a fixed rate, trials that run side by side, and the table of what came of them."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rig import Reply

T = TypeVar("T")
# A benchmark that is held up for more seconds than this has measured the machine, not the gateway.
MOST_STALL = 0.5


@dataclass
class Sent:
    """One request. Its times are in seconds, and `at` counts from the start of the load."""

    number: int
    at: float
    # These two stay as they are if no answer came.
    reply: Reply | None = None
    latency: float = math.inf

    @property
    def status(self) -> int | None:
        return self.reply.status if self.reply else None

    @property
    def is_served(self) -> bool:
        return self.reply is not None and self.reply.status == 200 and not self.reply.cut


async def open_loop(
    rate: float, seconds: float, send: Callable[[int], Awaitable[Reply]], grace: float
) -> list[Sent]:
    """Sends at a fixed rate, and hangs up on what is still open `grace` seconds after the last."""
    start = time.monotonic()
    requests = [Sent(number, number / rate) for number in range(int(rate * seconds))]

    async def run(sent: Sent) -> None:
        try:
            sent.reply = await send(sent.number)
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        sent.latency = time.monotonic() - start - sent.at

    async with asyncio.TaskGroup() as group:
        tasks = []
        for sent in requests:
            if (early := start + sent.at - time.monotonic()) > 0:
                await asyncio.sleep(early)
            tasks.append(group.create_task(run(sent)))
        _, unanswered = await asyncio.wait(tasks, timeout=grace)
        for task in unanswered:
            task.cancel()
    return requests


async def side_by_side(trials: Iterable[Awaitable[T]], at_once: int) -> list[T]:
    places = asyncio.Semaphore(at_once)

    async def run(trial: Awaitable[T]) -> T:
        async with places:
            return await trial

    return await asyncio.gather(*map(run, trials))


async def undisturbed(benchmark: Awaitable[T]) -> tuple[T, bool]:
    """Returns the benchmark's result, and whether it always got the CPU in time. If not, it says so."""
    task = asyncio.ensure_future(benchmark)
    longest = 0.0
    while not task.done():
        due = time.monotonic() + 0.1
        await asyncio.wait([task], timeout=0.1)
        longest = max(longest, time.monotonic() - due)
    if longest > MOST_STALL:
        print(
            f"\n**DISTURBED**: this run stalled for {longest:.1f} s. Use a quieter machine, or fewer --jobs."
        )
    return task.result(), longest <= MOST_STALL


def cold_text(rng: random.Random, tokens: int) -> str:
    """Returns text that no cache has. A mock's token is four bytes."""
    return rng.randbytes(2 * tokens).hex()


def percentile(values: Iterable[float], share: float) -> float:
    """Returns NaN if there are no values, so that every comparison with it fails."""
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))] if ordered else math.nan


def figure(value: float, form: str, unit: str = "") -> str:
    if math.isnan(value):
        return "none"
    return "never" if math.isinf(value) else f"{value:{form}}{unit}"


@dataclass
class Table:
    """A Markdown table whose cells may miss their targets."""

    title: str
    columns: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    misses: int = 0

    def judge(self, cell: str, holds: bool) -> str:
        self.misses += not holds
        return cell if holds else f"**{cell} MISSED**"

    def print(self) -> None:
        print(f"\n{self.title}\n")
        for row in self.columns, ["---"] * len(self.columns), *self.rows:
            print(f"| {' | '.join(row)} |", flush=True)
