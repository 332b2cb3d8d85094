"""Short prompts and long outputs past the sequences of a real vLLM on CPU, with a second one that joins."""

import asyncio
import random

import backlog
from load import Table, cold_text
from options import MODES, QUEUE_OFF, Options
from rig import CACHE, ROOT, Rig, Server, chat, free_port, until_answered

SEQUENCES = 8
CLIENTS = 6 * SEQUENCES


async def start_vllm(rig: Rig) -> Server:
    """It has one layer of random weights. Its scheduler and its gauges are those of any vLLM."""
    port = free_port()
    flags = ["--served-model-name", "mock", "--max-num-seqs", str(SEQUENCES)]
    env = {"ENGINE_DIR": str(CACHE / "vllm"), "ENGINE_FAST": "1"}
    engine = rig.spawn([ROOT / "tests/engines/vllm.sh", "serve", str(port), *flags], port, env)
    await until_answered(engine, "/v1/chat/completions", chat("Warm up."))
    return engine


async def until_idle(engine: Server) -> None:
    async with asyncio.timeout(60):
        while True:
            page = await engine.scrape()
            if page.total("vllm:num_requests_running") + page.total("vllm:num_requests_waiting") == 0:
                return
            await asyncio.sleep(0.1)


async def trial(
    options: Options, engine: Server, stream: bool, settings: str, joiner: Server | None
) -> backlog.Steady:
    rng = random.Random(1)
    # The lengths are the same in every trial, and the prompts must not be in the cache from the last.
    texts = random.Random()

    def body() -> bytes:
        return chat(cold_text(texts, 2), max_tokens=rng.randrange(15, 45), stream=stream)

    await until_idle(engine)
    with options.rig() as rig:
        load = backlog.Backlog(CLIENTS, 1, body, warm_up=4, seconds=12)
        return await backlog.steady(rig, [engine], load, settings, joiner)


async def run(options: Options) -> list[Table]:
    modes = options.pick(MODES)
    table = backlog.table(
        f"A real vLLM with --max-num-seqs {SEQUENCES}: {CLIENTS} requests open, {options.rounds} rounds"
    )
    with options.rig() as rig:
        engine, joiner = await asyncio.gather(start_vllm(rig), start_vllm(rig))
        for name, stream in modes.items():
            ours: list[backlog.Steady] = []
            off: list[backlog.Steady] = []
            for number in range(options.rounds):
                turns = [(off, QUEUE_OFF, None), (ours, "", None if number else joiner)]
                # The two take turns to go first, so that a machine that slows down favours neither.
                for results, settings, joins in turns[::-1] if number % 2 else turns:
                    results.append(await trial(options, engine, stream, settings, joins))
            backlog.add_row(table, name, ours, off, engines=1)
    return [table]
