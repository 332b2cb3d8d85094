"""What a mirror in trouble costs the originals, beside the same gateway without a mirror."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass, field

from load import Table, cold_text
from options import Options, config
from rig import ask, chat, until_answered

SECONDS = 3
MOST_COST = 1.05
NO_MIRROR, DOWN = "no mirror", "is down"
# The flags of the mock that gets the copies.
CASES = {
    NO_MIRROR: [],
    "answers": ["--token-ms", "10"],
    "hangs": ["--token-ms", "3600000"],
    "refuses all": ["--context-length", "2"],
    DOWN: [],
}


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    errors: int = 0
    copies: float = 0

    def percentiles(self) -> list[float]:
        cuts = statistics.quantiles(self.seconds, n=100)
        return [cuts[49], cuts[98]]


async def trial(options: Options, case: str, clients: int, result: Result) -> None:
    async def client(texts: random.Random, end: float) -> None:
        # Clients in step would all end together, and wait for each other.
        await asyncio.sleep(texts.random() / 4)
        while (began := time.monotonic()) < end:
            reply = await ask(gateway.port, chat(cold_text(texts, 20), max_tokens=20))
            result.seconds.append(time.monotonic() - began)
            result.errors += reply.status != 200 or reply.cut

    with options.rig() as rig:
        users, copies = await rig.mock("--token-ms", "10"), await rig.mock(*CASES[case])
        rest = f"[pools.q]\nbackends = ['{copies.url}']\nconfirm = 0\n[models.mock]\npool = 'p'\n"
        mirror = "" if case == NO_MIRROR else "[mirrors.next]\npool = 'q'"
        gateway = await rig.gateway(config([users], rest + mirror))
        await until_answered(gateway, "/v1/models")
        if case == DOWN:
            copies.kill()
        end = time.monotonic() + SECONDS
        await asyncio.gather(*(client(random.Random(number), end) for number in range(clients)))
        result.copies += sum((await gateway.scrape()).series("tokenweir_mirror_copies_total"))


async def run(options: Options) -> list[Table]:
    table = Table(
        f"Originals beside a mirror of all requests: {options.rounds} rounds of {SECONDS} s",
        ["clients", "the mirror", "requests", "copies ended", "errors", "p50 ms", "p50 ratio", "p99 ratio"],
    )
    for clients in (4, 40):
        results = {case: Result() for case in CASES}
        for _ in range(options.rounds):
            for case in random.sample(list(CASES), len(CASES)):
                await trial(options, case, clients, results[case])
        for case, result in results.items():
            pairs = zip(result.percentiles(), results[NO_MIRROR].percentiles(), strict=True)
            ratios = [table.judge(f"{own / base:.3f}", own / base < MOST_COST) for own, base in pairs]
            counts = [str(len(result.seconds)), f"{result.copies:.0f}"]
            errors = table.judge(str(result.errors), not result.errors)
            table.rows.append(
                [str(clients), case, *counts, errors, f"{result.percentiles()[0] * 1e3:.1f}", *ratios]
            )
    return [table]
