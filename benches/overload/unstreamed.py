"""Cold prompts of one size that are not streamed, at a rate that one timed mock can serve."""

import asyncio
import random
import statistics
from dataclasses import dataclass

from backlog import LEAST_THROUGHPUT
from load import Table, cold_text, figure, open_loop, percentile, side_by_side
from options import QUEUE_OFF, Options, config
from rig import ask, chat

SECONDS = 16
# The most that the queue may multiply the latency by.
MOST_LATENCY = 1.5


@dataclass(frozen=True)
class Case:
    speed: int
    rate: float
    prompt: int
    output: int


CASES = [Case(1, 7.5, 4000, 30), Case(2, 12, 4000, 100), Case(2, 24, 2000, 100), Case(4, 60, 1000, 100)]


async def trial(options: Options, case: Case, settings: str) -> tuple[float, float]:
    """Returns the requests served a second in the second half, and the last quarter's median latency."""
    rng = random.Random(1)
    with options.rig() as rig:
        engine = await rig.mock("--speed", str(case.speed), "--cache-tokens", "420000")
        gateway = await rig.gateway(config([engine], settings))
        requests = await open_loop(
            case.rate,
            SECONDS,
            lambda _: ask(gateway.port, chat(cold_text(rng, case.prompt), max_tokens=case.output)),
            grace=6,
        )
    all_ends = (sent.at + sent.latency for sent in requests if sent.is_served)
    ends = sorted(end for end in all_ends if SECONDS / 2 <= end < SECONDS)
    served = statistics.linear_regression(ends, range(len(ends))).slope if len(ends) > 1 else 0
    last = (sent.latency if sent.is_served else float("inf") for sent in requests[-len(requests) // 4 :])
    return served, percentile(last, 0.5)


async def run(options: Options) -> list[Table]:
    cases = options.pick({f"speed {c.speed}, {c.rate}/s of {c.prompt} + {c.output} tokens": c for c in CASES})

    async def trials(case: Case) -> tuple[tuple[float, float], tuple[float, float]]:
        return await asyncio.gather(trial(options, case, ""), trial(options, case, QUEUE_OFF))

    results = await side_by_side(map(trials, cases.values()), options.jobs)
    table = Table(
        "Prompts of one size, not streamed",
        ["case", "served a second", "with `off`", "median latency at the end", "with `off`"],
    )
    for name, ((served, latency), (served_off, latency_off)) in zip(cases, results, strict=True):
        table.rows.append(
            [
                name,
                table.judge(f"{served:.1f}", served >= LEAST_THROUGHPUT * served_off > 0),
                f"{served_off:.1f}",
                table.judge(figure(latency, ".2f", " s"), latency < MOST_LATENCY * latency_off),
                figure(latency_off, ".2f", " s"),
            ]
        )
    return [table]
