"""What the gateway's own measurements cost a steady load: `measure = true` against `measure = false`."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import vllm_overload
from load import Table, cold_text
from options import Options, config
from rig import CACHE, CHAT, ROOT, Rig, Server, ask, chat, free_port, until_answered

SEQUENCES = vllm_overload.SEQUENCES
# The fingerprint at a gateway's start is paid once, so the count begins after it.
WARM_UP_SECONDS = 30
SECONDS = 200
MOST_COST = 0.01


@dataclass(frozen=True)
class Result:
    rate: float
    served: int
    measured: float


async def start_mock(rig: Rig) -> Server:
    """Its requests do not slow each other, so only its share of tokens says anything."""
    return await rig.mock("--token-ms", "2")


async def start_llamacpp(rig: Rig) -> Server:
    port = free_port()
    flags = ["--alias", "mock", "--parallel", str(SEQUENCES)]
    env = {"LLAMACPP_DIR": str(CACHE / "llamacpp")}
    engine = rig.spawn([ROOT / "tests/engines/llamacpp.sh", "serve", str(port), *flags], port, env)
    await until_answered(engine, CHAT, chat("Warm up."))
    return engine


ENGINES: dict[str, Callable[[Rig], Awaitable[Server]]] = {
    "mock": start_mock,
    "llama.cpp": start_llamacpp,
    "vLLM": vllm_overload.start_vllm,
}


async def trial(options: Options, engine: Server, clients: int, measures: bool) -> Result:
    """The load begins with the gateway, so every measurement is due all the while."""
    texts = random.Random()

    async def client(port: int, number: int, start: float) -> float:
        """Returns its tokens a second, over the whole requests that it begins after `start`."""
        nonlocal served
        lengths = random.Random(number)

        async def generate_until(end: float) -> int:
            tokens = 0
            while time.monotonic() < end:
                reply = await ask(port, chat(cold_text(texts, 2), max_tokens=lengths.randrange(15, 45)))
                tokens += json.loads(reply.body)["usage"]["completion_tokens"]
            return tokens

        await generate_until(start)
        began = time.monotonic()
        tokens = await generate_until(start + SECONDS)
        served += tokens
        return tokens / (time.monotonic() - began)

    async def measured_so_far() -> float:
        page = await gateway.scrape()
        return sum(page.series('tokenweir_measurement_tokens_total{kind="output",pool="p"}'))

    served = 0
    with options.rig() as rig:
        gateway = await rig.gateway(config([engine], f"measure = {json.dumps(measures)}"))
        await until_answered(gateway, "/v1/models")
        start = time.monotonic() + WARM_UP_SECONDS
        load = asyncio.gather(*(client(gateway.port, number, start) for number in range(clients)))
        await asyncio.sleep(WARM_UP_SECONDS)
        before = await measured_so_far()
        rates = await load
        return Result(sum(rates), served, await measured_so_far() - before)


async def run(options: Options) -> list[Table]:
    table = Table(
        f"Measuring beside a steady load: {options.rounds} rounds of {SECONDS} s, {SEQUENCES} places",
        ["engine", "clients", "tokens/s, off", "tokens/s, on", "cost", "measured per served token"],
    )
    for name, start in options.pick(ENGINES).items():
        with options.rig() as rig:
            engine = await start(rig)
            for clients in (SEQUENCES // 2, 2 * SEQUENCES):
                results: dict[bool, list[Result]] = {False: [], True: []}
                for number in range(options.rounds):
                    # The two take turns to go first, so that a machine that slows down favours neither.
                    for measures in (True, False) if number % 2 else (False, True):
                        results[measures].append(await trial(options, engine, clients, measures))
                add_row(table, [name, str(clients)], results[False], results[True])
    return [table]


def add_row(table: Table, case: list[str], off: list[Result], on: list[Result]) -> None:
    def spread(results: list[Result]) -> str:
        rates = [result.rate for result in results]
        return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"

    cost = 1 - statistics.median(it.rate for it in on) / statistics.median(it.rate for it in off)
    share = sum(result.measured for result in on) / sum(result.served for result in on)
    judged = [table.judge(f"{figure:.2%}", figure < MOST_COST) for figure in (cost, share)]
    table.rows.append([*case, spread(off), spread(on), *judged])
