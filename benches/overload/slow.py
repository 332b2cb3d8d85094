"""Four timed mocks of which one is ten times slower, under the default policy and under `least_requests`."""

import asyncio
import math
import random
from dataclasses import dataclass

from load import Table, cold_text, figure, open_loop, percentile, side_by_side
from options import MODES, Options, config
from rig import ask, chat

SPEEDS = [2, 20, 20, 20]
RATE = 40
SECONDS = 15
SESSIONS = 40
# Two runs of one policy differ by about this much.
MOST_P90 = 1.03


@dataclass(frozen=True)
class Result:
    p90: float
    slow_share: float
    unserved: int


async def trial(options: Options, has_sessions: bool, stream: bool, settings: str) -> Result:
    rng = random.Random(1)
    prefixes = [cold_text(rng, 3000) for _ in range(SESSIONS)]

    def body(number: int) -> bytes:
        text = prefixes[number % SESSIONS] + cold_text(rng, 50) if has_sessions else cold_text(rng, 4000)
        return chat(text, max_tokens=1500, stream=stream)

    with options.rig() as rig:
        engines = [await rig.mock("--speed", str(speed), "--cache-tokens", "420000") for speed in SPEEDS]
        gateway = await rig.gateway(config(engines, settings))
        requests = await open_loop(RATE, SECONDS, lambda number: ask(gateway.port, body(number)), grace=8)
        tokens = [(await engine.scrape()).total("vllm:prompt_tokens_total") for engine in engines]
    latencies = [sent.latency if sent.is_served else math.inf for sent in requests]
    return Result(percentile(latencies, 0.9), tokens[0] / sum(tokens), latencies.count(math.inf))


async def run(options: Options) -> list[Table]:
    cases = options.pick(
        {
            f"{shape}, {mode}": (shape == "sessions", stream)
            for shape in ("sessions", "cold prompts")
            for mode, stream in MODES.items()
        }
    )

    async def trials(case: tuple[bool, bool]) -> tuple[Result, Result]:
        return await asyncio.gather(
            trial(options, *case, ""), trial(options, *case, "[routing]\npolicy = 'least_requests'")
        )

    results = await side_by_side(map(trials, cases.values()), options.jobs)
    table = Table(
        f"One backend of four is ten times slower: {RATE * SECONDS} requests (`least_requests` in brackets)",
        ["case", "p90 latency", "the slow backend's share", "unserved 8 s after the last"],
    )
    for name, (ours, least) in zip(cases, results, strict=True):
        p90 = f"{figure(ours.p90, '.2f', ' s')} ({figure(least.p90, '.2f', ' s')})"
        table.rows.append(
            [
                name,
                table.judge(p90, ours.p90 < MOST_P90 * least.p90),
                f"{ours.slow_share:.1%} ({least.slow_share:.1%})",
                f"{ours.unserved} ({least.unserved})",
            ]
        )
    return [table]
