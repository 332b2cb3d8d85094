"""Four timed mocks near saturation in prefill, behind one gateway and behind three that share a Valkey."""

import asyncio
import math
import random
import statistics
from contextlib import ExitStack
from dataclasses import dataclass

from load import Table, cold_text, open_loop, percentile, side_by_side
from options import Options, config
from rig import Rig, Server, ask, chat, free_port

RATE = 38
SECONDS = 15
DOCUMENTS = 300
# The most that three replicas may multiply one gateway's mean latency by.
MOST_LATENCY = 1.2


@dataclass(frozen=True)
class Result:
    latencies: list[float]
    unserved: int
    hit_ratio: float


def prompts(seed: int) -> list[str]:
    """Each document is asked about twice, 15 to 60 documents apart. Their median is 4,000 tokens."""
    rng = random.Random(seed)
    # Sizes at even quantiles give every seed the same work, and so the same nearness to saturation.
    logs = statistics.NormalDist(8.3, 1).quantiles(DOCUMENTS + 1)
    sizes = [min(40_000, int(math.exp(log))) for log in logs]
    rng.shuffle(sizes)
    timed = []
    for place, size in enumerate(sizes):
        document = cold_text(rng, size)
        timed += [(float(place), document + "1"), (place + rng.uniform(15, 60), document + "2")]
    return [prompt for _, prompt in sorted(timed)]


async def shared_settings(rig: Rig) -> str:
    port = free_port()
    valkey = rig.spawn(["valkey-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""])
    async with asyncio.timeout(30):
        while "Ready to accept" not in valkey.stderr.read_text():
            await asyncio.sleep(0.05)
    secret = rig.folder / "secret"
    secret.write_text(random.randbytes(32).hex())
    return f"[share]\nurl = 'redis://127.0.0.1:{port}'\n[audit]\nsecret = 'file:{secret}'"


async def until_all_hear_each_other(gateways: list[Server]) -> None:
    async with asyncio.timeout(30):
        for gateway in gateways:
            while (await gateway.scrape()).total("tokenweir_share_replicas") < len(gateways) - 1:
                await asyncio.sleep(0.1)


async def trial(options: Options, replicas: int, seed: int) -> Result:
    texts, rng = prompts(seed), random.Random(seed)
    with ExitStack() as stack:
        rigs = [stack.enter_context(options.rig()) for _ in range(replicas)]
        flags = ("--speed", "1", "--cache-tokens", "420000", "--context-length", "70000")
        engines = [await rigs[0].mock(*flags) for _ in range(4)]
        settings = await shared_settings(rigs[0]) if replicas > 1 else ""
        gateways = [await rig.gateway(config(engines, settings)) for rig in rigs]
        if replicas > 1:
            await until_all_hear_each_other(gateways)
        requests = await open_loop(
            RATE,
            SECONDS,
            lambda number: ask(rng.choice(gateways).port, chat(texts[number], stream=True, max_tokens=8)),
            grace=30,
        )
        pages = [await engine.scrape() for engine in engines]
    hits, queries = (
        sum(page.total(f"vllm:prefix_cache_{name}_total") for page in pages) for name in ("hits", "queries")
    )
    latencies = [sent.latency for sent in requests if sent.is_served]
    return Result(latencies, len(requests) - len(latencies), hits / queries)


async def run(options: Options) -> list[Table]:
    async def trials(seed: int) -> tuple[Result, Result]:
        return await asyncio.gather(trial(options, 1, seed), trial(options, 3, seed))

    rounds = await side_by_side(map(trials, range(options.rounds)), options.jobs)
    table = Table(
        f"Replicas near saturation: {options.rounds} rounds of {RATE * SECONDS} requests",
        ["gateways", "mean latency", "in each round", "of one gateway's", "p99", "hit ratio", "unserved"],
    )
    of_one = statistics.mean(latency for one, _ in rounds for latency in one.latencies)
    for name, results in zip(["One", "Three, with Valkey"], zip(*rounds, strict=True), strict=True):
        latencies = [latency for result in results for latency in result.latencies]
        mean, unserved = statistics.mean(latencies), sum(result.unserved for result in results)
        table.rows.append(
            [
                name,
                f"{mean:.2f} s",
                ", ".join(f"{statistics.mean(result.latencies):.2f}" for result in results),
                table.judge(f"{mean / of_one:.2f}", mean <= MOST_LATENCY * of_one),
                f"{percentile(latencies, 0.99):.1f} s",
                f"{statistics.mean(result.hit_ratio for result in results):.0%}",
                table.judge(str(unserved), unserved == 0),
            ]
        )
    return [table]
