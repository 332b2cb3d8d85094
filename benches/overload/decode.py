"""Short prompts and long outputs, past the sequences or the KV memory of two timed mocks."""

import asyncio
import math
import random
import re
from dataclasses import dataclass

import backlog
from load import Sent, Table, cold_text, figure, open_loop, percentile, side_by_side
from options import MODES, QUEUE_OFF, Options, config
from rig import Rig, Server, ask, chat

ENGINES = 2
# Either limit lets an engine run about 32 sequences, each for about 2 s.
LIMITS = {"sequences": ("--max-num-seqs", "32"), "memory": ("--cache-tokens", "40000")}
RUNNING = 32 * ENGINES
SERVED_PER_SECOND = 30
# The bounds: some 3 s of work, and a time.
MAX_SEQUENCES = 96
MAX_WAIT = 2
# A timer on a busy machine may be this late, in seconds.
LATENESS = 0.25


@dataclass(frozen=True)
class Case:
    limit: str
    stream: bool
    n: int

    async def engines(self, rig: Rig, count: int) -> list[Server]:
        return [await rig.mock("--speed", "4", *LIMITS[self.limit]) for _ in range(count)]

    def body(self, rng: random.Random) -> bytes:
        return chat(cold_text(rng, 50), max_tokens=rng.randrange(600, 1800), n=self.n, stream=self.stream)


@dataclass(frozen=True)
class Bounded:
    requests: list[Sent]
    most_held: float
    # The seconds that each request spent in the queue, by its number.
    waits: dict[int, float]

    def shed(self, status: int, code: bytes) -> list[Sent]:
        return [s for s in self.requests if s.reply and s.status == status and code in s.reply.body]


async def steady(options: Options, case: Case, has_queue: bool) -> backlog.Steady:
    rng = random.Random(1)
    load = backlog.Backlog(5 * RUNNING // case.n, case.n, lambda: case.body(rng), warm_up=5, seconds=10)
    with options.rig() as rig:
        engines = await case.engines(rig, ENGINES)
        if not has_queue:
            return await backlog.steady(rig, engines, load, QUEUE_OFF)
        return await backlog.steady(rig, engines, load, joiner=(await case.engines(rig, 1))[0])


async def bounded(options: Options, case: Case, bound: str) -> Bounded:
    """Sends twice what the engines can serve."""
    rng = random.Random(2)
    with options.rig() as rig:
        gateway = await rig.gateway(config(await case.engines(rig, ENGINES), f"[queue]\n{bound}"))
        requests, samples = await asyncio.gather(
            open_loop(
                2 * SERVED_PER_SECOND / case.n,
                12,
                lambda number: ask(gateway.port, case.body(rng), name=str(number)),
                grace=8,
            ),
            backlog.watch(gateway, [], 1, 12),
        )
        # The log is written a moment after a request ends.
        await asyncio.sleep(0.5)
        waits = {
            int(entry["request_id"]): entry.get("queue_ms", entry.get("route", {}).get("queue_ms", 0)) / 1000
            for entry in rig.entries()
            if entry["type"] == "request"
        }
    return Bounded(requests, max(sample.held for sample in samples), waits)


def retry_after(sent: Sent) -> float:
    found = sent.reply and re.search(rb"retry-after: (\d+)", sent.reply.head)
    return float(found[1]) if found else math.nan


def add_bounds(table: Table, name: str, case: Case, by_count: Bounded, by_time: Bounded) -> None:
    most = MAX_SEQUENCES // case.n
    full, late = by_count.shed(429, b"queue_full"), by_time.shed(503, b"queue_timeout")
    told = percentile(map(retry_after, full), 0.5)
    # Those that got a place once the queue was full show what the others would have waited.
    placed = [sent for sent in by_count.requests if full and sent.is_served and sent.number > full[0].number]
    waited = percentile((by_count.waits[sent.number] for sent in placed), 0.5)
    longest = max(by_time.waits.values())
    others = sum(not sent.is_served for sent in by_count.requests + by_time.requests) - len(full) - len(late)
    table.rows.append(
        [
            name,
            table.judge(f"{by_count.most_held:.0f} of {most}", 0 < by_count.most_held <= most),
            table.judge(f"{len(full)} of {len(by_count.requests)}", bool(full)),
            table.judge(figure(told, ".0f", " s"), waited / 2 <= told <= waited * 2),
            figure(waited, ".1f", " s"),
            table.judge(f"{longest:.2f} s", 0 < longest <= MAX_WAIT + LATENESS),
            table.judge(f"{len(late)} of {len(by_time.requests)}", bool(late)),
            table.judge(str(others), others == 0),
        ]
    )


async def run(options: Options) -> list[Table]:
    cases = options.pick(
        {
            f"{limit}, {mode}, n={n}": Case(limit, stream, n)
            for limit in LIMITS
            for mode, stream in MODES.items()
            for n in (1, 4)
        }
    )

    async def trials(case: Case) -> tuple[backlog.Steady, backlog.Steady, Bounded, Bounded]:
        return await asyncio.gather(
            steady(options, case, has_queue=True),
            steady(options, case, has_queue=False),
            bounded(options, case, f"max_requests = {MAX_SEQUENCES // case.n}"),
            bounded(options, case, f"max_wait = '{MAX_WAIT}s'"),
        )

    results = await side_by_side(map(trials, cases.values()), options.jobs)
    where = backlog.table(f"Decode-heavy overload: {5 * RUNNING} sequences open before {ENGINES} mocks")
    bounds = Table(
        f"The queue's bounds at twice the mocks' rate: `max_requests`, then `max_wait` of {MAX_WAIT} s",
        ["case", "most held", "429", "Retry-After", "wait seen", "longest wait", "503", "otherwise unserved"],
    )
    for (name, case), (ours, off, by_count, by_time) in zip(cases.items(), results, strict=True):
        backlog.add_row(where, name, [ours], [off], ENGINES)
        add_bounds(bounds, name, case, by_count, by_time)
    return [where, bounds]
