#!/usr/bin/env python3
"""Keeps a gateway under traffic while backends are killed and frozen, clients hang up and the configuration
is reloaded, then checks that nothing was lost and nothing has grown. Needs Linux and Python 3.11."""

import argparse
import asyncio
import itertools
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from rig import Call, Reply, Rig, Server, ask, built_binary, chat, pool, rig_for

MOCK_FLAGS = ("--token-ms", "20", "--cache-tokens", "32768")
# What a client does, and how often. Those that start with "leaves" hang up.
BEHAVIOURS = {
    "reads a reply": 30,
    "reads a stream": 35,
    "reads slowly": 4,
    "sends 2 MB": 0.3,
    "sends bad JSON": 2,
    "leaves in its body": 4,
    "leaves at once": 4,
    "leaves while it waits": 10,
    "leaves in a stream": 10,
    "leaves with a full socket": 0.1,
}
TIMEOUT_SECONDS = 60
MAX_GROWTH = 1.1


@dataclass
class Soak:
    rig: Rig
    mocks: list[Server]
    fast: Server
    rng: random.Random
    gateway: Server = field(init=False)
    # For each request id, this has the client's behaviour, and what it saw.
    observed: dict[str, tuple[str, str]] = field(default_factory=dict)
    faults: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[float, int]] = field(default_factory=list)

    def config(self, version: int = 0) -> str:
        """Returns a version of the configuration. They differ in a rule, and in the pool and its members."""
        members = self.mocks[: -1 if version % 5 == 4 else None]
        return (
            f"{pool(*(mock.port for mock in members))}check_every = '{2 + version // 2 % 2}s'\n"
            f"{pool(self.fast.port, name='fast')}"
            f"[models.mock]\npool = 'p'\nforce = {{ temperature = 0.{1 + version % 9} }}\n"
            "[models.fast]\npool = 'fast'\n"
        )

    async def traffic(self, rate: float, seconds: float) -> None:
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as clients:
            for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
                clients.create_task(self.client(f"r{number}"))
                await asyncio.sleep(self.rng.expovariate(rate))

    async def client(self, name: str) -> None:
        behaviour = self.rng.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))[0]
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                reply = await self.act(name, behaviour)
            self.observed[name] = behaviour, "left" if reply is None else describe_reply(reply)
        except TimeoutError:
            self.observed[name] = behaviour, "stuck"
        except (asyncio.IncompleteReadError, ConnectionError):
            self.observed[name] = behaviour, "dropped"

    async def act(self, name: str, behaviour: str) -> Reply | None:
        rng = self.rng
        streams = behaviour in ("reads a stream", "reads slowly", "leaves in a stream") or (
            behaviour.startswith("leaves") and rng.random() < 0.5
        )
        text = f"Topic {rng.randrange(200)}. " * 40 + f"Question {name}. " * rng.randrange(1, 60)
        body = chat(text, stream=streams, max_tokens=rng.randrange(10, 50))
        if behaviour == "sends 2 MB":
            body = chat(text, padding="x" * 2_000_000)
        elif behaviour == "sends bad JSON":
            body = body[:-1]
        elif behaviour == "leaves with a full socket":
            body = chat(name, model="fast", stream=True, max_tokens=30_000)
        withhold = 10 if behaviour == "leaves in its body" else 0
        window = 2048 if behaviour in ("reads slowly", "leaves with a full socket") else 0
        with await Call.open(self.gateway.port, body, name=name, withhold=withhold, window=window) as call:
            if not behaviour.startswith("leaves"):
                return await call.reply(pause=0.1 if behaviour == "reads slowly" else 0)
            if behaviour == "leaves in a stream":
                await call.head()
            if behaviour != "leaves at once":
                await asyncio.sleep(5 if behaviour == "leaves with a full socket" else rng.uniform(0, 0.15))
        return None

    async def break_backends(self) -> None:
        """Breaks one backend at a time, so that a request always has somewhere to go."""
        for fault in itertools.cycle(
            ["killed", "frozen", "killed", "frozen, then killed", "drained", "frozen"]
        ):
            await asyncio.sleep(self.rng.uniform(2, 5))
            index = self.rng.randrange(len(self.mocks))
            mock = self.mocks[index]
            self.faults[fault] += 1
            if fault.startswith("frozen"):
                mock.signal(signal.SIGSTOP)
                await asyncio.sleep(self.rng.uniform(1, 22))
            if fault == "frozen":
                mock.signal(signal.SIGCONT)
                continue
            if fault == "drained":
                mock.signal(signal.SIGTERM)
                await asyncio.sleep(2)
            mock.kill()
            await asyncio.sleep(self.rng.uniform(0, 4))
            self.mocks[index] = await self.rig.mock(*MOCK_FLAGS, port=mock.port)

    async def reload(self) -> None:
        for version in itertools.count(1):
            await asyncio.sleep(self.rng.uniform(3, 9))
            is_bad = version % 3 == 0
            self.rig.config.write_text(self.config(version) + ("no such = line" if is_bad else ""))
            self.gateway.signal(signal.SIGHUP)
            self.faults["bad reloads" if is_bad else "good reloads"] += 1
            # A reload waits for a frozen backend, and signals that pile up meanwhile count as one.
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while self.gateway.stderr.read_text().count("reloaded ") < self.faults["good reloads"]:
                    await asyncio.sleep(0.2)

    async def sample(self) -> None:
        while True:
            self.samples.append((self.gateway.megabytes(), self.gateway.open_files()))
            await asyncio.sleep(1)


def describe_reply(reply: Reply) -> str:
    if reply.status != 200:
        return str(reply.status)
    if reply.cut:
        return "told of a break" if b'data: {"error"' in reply.body else "cut"
    is_whole = reply.body.endswith(b"data: [DONE]\n\n") or (
        reply.body.startswith(b"{") and b'"usage"' in reply.body
    )
    return "whole" if is_whole else "incomplete"


async def soak(rig: Rig, seconds: float, rate: float, seed: int) -> bool:
    mocks = [await rig.mock(*MOCK_FLAGS) for _ in range(3)]
    run = Soak(rig, mocks, await rig.mock("--model", "fast"), random.Random(seed))
    gateway = run.gateway = await rig.gateway(run.config())
    await asyncio.sleep(2)
    idle_files = min([await settled_files(gateway) for _ in range(5)])
    async with asyncio.TaskGroup() as tasks:
        chaos = [tasks.create_task(job) for job in (run.break_backends(), run.reload(), run.sample())]
        await run.traffic(rate, seconds)
        for task in chaos:
            task.cancel()
    for mock in mocks:
        mock.signal(signal.SIGCONT)
    # Idle connections to the backends take 4 to 8 s to go.
    await asyncio.sleep(12)
    last_files = min([await settled_files(gateway) for _ in range(5)])
    scrape = (await ask(gateway.ports[1], path="/metrics")).body.decode()
    peak = gateway.megabytes("VmHWM")
    gateway.signal(signal.SIGTERM)
    status = gateway.process.wait(TIMEOUT_SECONDS)
    print(f"{seconds:.0f} s at {rate:.0f} requests a second, seed {seed}: {dict(run.faults)}")
    checks = check_log(run) | check_metrics(scrape) | check_growth(run.samples[: int(seconds)], peak)
    # A backend that was down at one of the two moments had no connection.
    checks[f"open files when idle: {idle_files} before, {last_files} after"] = last_files <= idle_files + len(
        mocks
    )
    checks[f"the gateway exits with {status}, and without a panic"] = (
        status == 0 and "panicked" not in gateway.stderr.read_text()
    )
    for claim, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'} {claim}")
    return all(checks.values())


async def settled_files(gateway: Server) -> int:
    await asyncio.sleep(0.2)
    return gateway.open_files()


def check_log(run: Soak) -> dict[str, bool]:
    records = []
    reloads = Counter[bool]()
    for entry in run.rig.entries():
        if entry["type"] == "request":
            records.append(
                (entry.get("request_id"), entry["outcome"], entry.get("route", {}).get("attempts", 0))
            )
        elif entry["type"] == "reload":
            reloads["error" in entry] += 1
    outcomes = {name: outcome for name, outcome, _ in records}
    table = Counter(
        (behaviour, saw, outcomes.get(name, "no record")) for name, (behaviour, saw) in run.observed.items()
    )
    print(f"\n{'the client':28}{'saw':18}{'recorded':16}requests")
    for (behaviour, saw, outcome), count in sorted(table.items()):
        print(f"{behaviour:28}{saw:18}{outcome:16}{count:8}")
    print(f"\n{sum(attempts > 1 for *_, attempts in records)} requests took more than one attempt\n")
    allowed = {
        "whole": {"ok"},
        "told of a break": {"truncated"},
        "400": {"refused"},
        "left": {"client_closed", "ok", "truncated"},
    }
    wrong = sum(count for (_, saw, outcome), count in table.items() if outcome not in allowed.get(saw, ()))
    verify = subprocess.run(
        [run.rig.binary, "audit", "verify", "--dir", "audit"], cwd=run.rig.folder, capture_output=True
    )
    asked = run.faults["good reloads"], run.faults["bad reloads"]
    return {
        f"{len(records)} records for {len(run.observed)} requests, one each": (
            len(records) == len(run.observed) and outcomes.keys() == run.observed.keys()
        ),
        f"{wrong} requests failed before their stream began, hung, or differ from their record": wrong == 0,
        f"audit verify exits with {verify.returncode}": verify.returncode == 0,
        f"{reloads[False]} reloads taken and {reloads[True]} refused": (reloads[False], reloads[True])
        == asked,
    }


def check_metrics(scrape: str) -> dict[str, bool]:
    def series(name: str) -> list[float]:
        return [
            float(value)
            for value in re.findall(rf"^tokenweir_{name}(?:{{.*}})? (\S+)$", scrape, re.MULTILINE)
        ]

    gauges = {name: series(name) for name in ("requests_in_flight", "queue_requests", "queue_bytes")}
    checks = {f"{name} ends at {values}": bool(values) and not any(values) for name, values in gauges.items()}
    return checks | {f"audit_lost_total is {series('audit_lost_total')}": series("audit_lost_total") == [0]}


def check_growth(samples: list[tuple[float, int]], peak: float) -> dict[str, bool]:
    """The first fifth fills the caches. The last is compared with the second."""
    fifths = [samples[len(samples) * n // 5 : len(samples) * (n + 1) // 5] for n in range(5)]
    memory = [round(statistics.median(megabytes for megabytes, _ in fifth), 1) for fifth in fifths]
    # Requests that wait for a frozen backend hold files, so the level is the low end.
    files = [round(statistics.quantiles((files for _, files in fifth), n=4)[0]) for fifth in fifths]
    return {
        f"median memory in each fifth: {memory} MB, peak {peak:.1f}": memory[4] <= memory[1] * MAX_GROWTH,
        f"lower quartile of open files in each fifth: {files}": files[4] <= files[1] * MAX_GROWTH + 10,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="the tokenweir to run (default: build one)")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--rate", type=float, default=40, help="requests a second")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if args.seconds < 20 or args.rate <= 0:
        parser.error("give at least 20 seconds, and a rate above 0")
    with rig_for(args.binary or built_binary()) as rig:
        sys.exit(not asyncio.run(soak(rig, args.seconds, args.rate, args.seed)))


if __name__ == "__main__":
    main()
