"""Keys that share two timed mocks: a flood beside a key that must start promptly, and weighted keys."""

import asyncio
import json
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import peer_routers
from load import Table, cold_text, figure, open_loop, percentile, side_by_side
from options import Options, config
from rig import Rig, Server, ask, chat

ENGINES = 2
# The seconds that a flood runs alone, and then beside the prompt key, which gives up after the last of these.
HEAD_START, SECONDS, PATIENCE = 3, 24, 8
PROMPT_RATE = 3
PROMPT_SIZES = (100, 2000)
WEIGHTS = {"one": 1, "two": 2, "four": 4}
WARM_UP, CONTEST_SECONDS = 10, 40
# The targets.
MOST_DELAY, LEAST_THROUGHPUT, MOST_SHARE_ERROR, LEAST_HIT_RATIO = 1.0, 0.9, 0.05, 0.95

# The settings of each key. Without any, smg routes.
Keys = Mapping[str, str] | None


@dataclass(frozen=True)
class Flood:
    clients: int
    prompt: int
    output: int
    fields: Mapping[str, object] = field(default_factory=lambda: {"stream": True})
    places: int = 512


FLOODS = {
    "200 prompts of 20,000": Flood(200, 20_000, 4),
    "300 prompts of 1,000": Flood(300, 1000, 4),
    "600 prompts of 500": Flood(600, 500, 2),
    "64 outputs of 30,000": Flood(64, 50, 30_000, {}),
    "800 of 50 + 2,000": Flood(800, 50, 2000, {}),
    "200 of 50 + 300, 32 places": Flood(200, 50, 300, {}, places=32),
    "64 of n = 128": Flood(64, 50, 2000, {"n": 128}),
}


@dataclass(frozen=True)
class Contest:
    """Each key's clients hold conversations of so many turns, and each turn adds 500 tokens."""

    clients: int
    turns: int
    prompt: int
    output: int
    places: int


CONTESTS = {
    "cold, 2,000 + 30": Contest(300, 1, 2000, 30, 512),
    "cold, 300 + 500, 32 places": Contest(60, 1, 300, 500, 32),
    "conversations, 8 places": Contest(16, 8, 4000, 200, 8),
}


async def start(rig: Rig, keys: Keys, speed: int, places: int) -> tuple[Server, list[Server]]:
    flags = ("--speed", str(speed), "--cache-tokens", "420000", "--max-num-seqs", str(places))
    engines = [await rig.mock(*flags) for _ in range(ENGINES)]
    if keys is None:
        return await peer_routers.start(rig, "smg", [engine.url for engine in engines]), engines
    tables = []
    for name, settings in keys.items():
        (rig.folder / name).write_text(secret(name))
        tables.append(f"[keys.{name}]\nsecrets = ['file:{name}']\n{settings}")
    return await rig.gateway(config(engines, "\n".join(tables))), engines


def secret(name: str) -> str:
    return f"local-test-only-{name}"


@asynccontextmanager
async def running(clients: list[Callable[[], Awaitable[object]]]) -> AsyncIterator[None]:
    """Calls each client again and again, and hangs up at the end."""

    async def repeat(client: Callable[[], Awaitable[object]]) -> None:
        while True:
            await client()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(repeat(client)) for client in clients]
        yield
        for task in tasks:
            task.cancel()


async def engine_tokens(engines: list[Server]) -> float:
    pages = [await engine.scrape() for engine in engines]
    return sum(page.total(f"vllm:{kind}_tokens_total") for page in pages for kind in ("prompt", "generation"))


async def under_flood(
    options: Options, flood: Flood, keys: Keys, has_prompt_key: bool
) -> tuple[float, float]:
    """Returns the prompt key's p90 seconds to its first token, and the flood's tokens a second."""
    rng = random.Random(1)
    with options.rig() as rig:
        router, engines = await start(rig, keys, 1, flood.places)

        async def flood_once() -> None:
            body = chat(cold_text(rng, flood.prompt), max_tokens=flood.output, **flood.fields)
            if (await ask(router.port, body, key=secret("flood"))).status != 200:
                await asyncio.sleep(0.1)

        def size(number: int) -> int:
            return PROMPT_SIZES[number % len(PROMPT_SIZES)]

        async def throughput() -> float:
            before, began = await engine_tokens(engines), time.monotonic()
            await asyncio.sleep(SECONDS)
            return (await engine_tokens(engines) - before) / (time.monotonic() - began)

        async with running([flood_once] * flood.clients):
            await asyncio.sleep(HEAD_START)
            measuring = asyncio.ensure_future(throughput())
            requests = []
            if has_prompt_key:
                # With one token, the reply ends at its first.
                requests = await open_loop(
                    PROMPT_RATE,
                    SECONDS,
                    lambda number: ask(
                        router.port,
                        chat(cold_text(rng, size(number)), max_tokens=1, stream=True),
                        key=secret("prompt"),
                    ),
                    PATIENCE,
                )
            all_tokens = await measuring
    in_time = [sent for sent in requests if sent.is_served and sent.at + sent.latency < SECONDS]
    waits = (sent.latency if sent.is_served else math.inf for sent in requests)
    return percentile(waits, 0.9), all_tokens - sum(size(sent.number) for sent in in_time) / SECONDS


async def floods(options: Options) -> list[Table]:
    cases = options.pick(FLOODS)
    routers: list[Keys] = [{"flood": "", "prompt": "priority = 1"}, {"flood": "", "prompt": ""}, None]
    idle, _ = await under_flood(options, Flood(0, 0, 0), routers[0], has_prompt_key=True)
    table = Table(
        f"A key's p90 time to first token beside a flood, less the {idle:.2f} s on an idle fleet;"
        " and the flood's throughput over its own without keys",
        ["flood", "higher priority", "throughput", "same priority", "throughput", "smg", "throughput"],
    )
    for name, flood in cases.items():
        trials = [
            under_flood(options, flood, {}, False),
            *(under_flood(options, flood, keys, True) for keys in routers),
        ]
        (_, alone), *results = await side_by_side(trials, options.jobs)
        cells = [(figure(p90 - idle, ".2f", " s"), f"{tokens / alone:.2f}") for p90, tokens in results]
        p90, tokens = results[0]
        delay, kept = cells[0]
        cells[0] = (
            table.judge(delay, p90 - idle <= MOST_DELAY),
            table.judge(kept, tokens >= LEAST_THROUGHPUT * alone),
        )
        table.rows.append([name, *(cell for pair in cells for cell in pair)])
    return [table]


async def in_contest(options: Options, contest: Contest, keys: Keys) -> tuple[list[float], float]:
    """Returns each key's share of the computed tokens over its due, and the hit ratio."""
    rng = random.Random(2)
    computed: Counter[str] = Counter()
    prompts: Counter[str] = Counter()
    with options.rig() as rig:
        router, _ = await start(rig, keys, 4, contest.places)

        def client(name: str) -> Callable[[], Awaitable[None]]:
            async def converse() -> None:
                text = cold_text(rng, contest.prompt)
                for _ in range(contest.turns):
                    output = rng.randrange(contest.output // 2, 3 * contest.output // 2)
                    reply = await ask(router.port, chat(text, max_tokens=output), key=secret(name))
                    usage = json.loads(reply.body)["usage"]
                    cached = usage["prompt_tokens_details"]["cached_tokens"]
                    computed[name] += usage["total_tokens"] - cached
                    prompts.update(all=usage["prompt_tokens"], cached=cached)
                    text += cold_text(rng, 500)

            return converse

        async with running([client(name) for _ in range(contest.clients) for name in WEIGHTS]):
            await asyncio.sleep(WARM_UP)
            computed.clear()
            prompts.clear()
            await asyncio.sleep(CONTEST_SECONDS)
    for_each_weight = computed.total() / sum(WEIGHTS.values())
    shares = [computed[name] / (weight * for_each_weight) for name, weight in WEIGHTS.items()]
    return shares, prompts["cached"] / prompts["all"]


async def weights(options: Options) -> list[Table]:
    cases = options.pick(CONTESTS)
    routers: list[Keys] = [
        {name: f"weight = {it}" for name, it in WEIGHTS.items()},
        dict.fromkeys(WEIGHTS, ""),
        None,
    ]
    table = Table(
        "Backlogged keys of weights 1, 2 and 4: shares of the computed tokens over their due, and hit ratios",
        ["traffic", "shares", "under smg", "hit ratio", "with equal weights", "under smg"],
    )
    for name, contest in cases.items():
        trials = (in_contest(options, contest, keys) for keys in routers)
        (shares, hits), (_, equal_hits), (smg_shares, smg_hits) = await side_by_side(trials, options.jobs)
        ours, theirs = (", ".join(f"{share:.2f}" for share in each) for each in (shares, smg_shares))
        table.rows.append(
            [
                name,
                table.judge(ours, all(abs(share - 1) <= MOST_SHARE_ERROR for share in shares)),
                theirs,
                table.judge(f"{hits:.3f}", contest.turns == 1 or hits >= LEAST_HIT_RATIO * equal_hits),
                f"{equal_hits:.3f}",
                f"{smg_hits:.3f}",
            ]
        )
    return [table]
