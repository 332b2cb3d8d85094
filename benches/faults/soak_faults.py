"""The faults of the soak. Each loop causes one kind after another until the traffic ends."""

import asyncio
import itertools
import math
import random
import signal
import time
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import audit_disk
from rig import Rig, Server, ask, chat, pool
from saboteur import Saboteur
from soak_clients import BURST, TIMEOUT_SECONDS, Clients

MOCK_FLAGS = ("--token-ms", "20", "--cache-tokens", "32768")
# It serves about 13 of a burst's requests a second, and gets 40.
TIMED_FLAGS = ("--model", "timed", "--speed", "4", "--max-num-seqs", "8")
BURST_REQUESTS, BURST_RATE = 80, 40
FLOOD_CLIENTS, FLOOD_REQUESTS_EACH = 4, 250
SABOTAGE_SECONDS = 30


@dataclass
class Fleet:
    saboteur: Saboteur
    mocks: list[Server]
    fast: Server
    timed: Server

    def config(self, version: int = 0) -> str:
        """Returns a version of the configuration. They differ in a rule, and in the pool and its members."""
        members = [
            self.saboteur.port,
            *(mock.port for mock in self.mocks[: -1 if version % 5 == 4 else None]),
        ]
        return (
            f"{pool(*members)}check_every = '{2 + version // 2 % 2}s'\n"
            f"{pool(self.fast.port, name='fast')}{pool(self.timed.port, name='timed')}"
            f"[models.mock]\npool = 'p'\nforce = {{ temperature = 0.{1 + version % 9} }}\n"
            "[models.fast]\npool = 'fast'\n[models.timed]\npool = 'timed'\n"
            "[keys.soak]\nsecrets = ['file:key']\n"
        )


@dataclass
class Faults:
    rig: Rig
    fleet: Fleet
    gateway: Server
    clients: Clients
    rng: random.Random
    # The time at which the traffic ends. A fault that has begun by then runs to its end.
    end: float
    counts: Counter[str] = field(default_factory=Counter)
    # When a fault began and ended, by its kind, or by the URL of the backend that was drained.
    periods: defaultdict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    drain_statuses: Counter[int] = field(default_factory=Counter)
    keyless_statuses: Counter[int] = field(default_factory=Counter)
    # When the last frozen backend thawed or was killed. It is infinite while one is frozen.
    thawed: float = 0
    # A full disk holds this, so that only the records of requests with a key are lost on it.
    disk: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def pause(self, least: float, most: float) -> bool:
        """Waits for a fault's turn, and returns whether the traffic goes on."""
        await asyncio.sleep(min(self.rng.uniform(least, most), self.end - time.monotonic()))
        return time.monotonic() < self.end

    @contextmanager
    def period(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.periods[name].append((began, time.monotonic()))

    async def break_backends(self) -> None:
        """Breaks one of three backends at a time, so that a request always has a sound one to go to."""
        mocks = self.fleet.mocks
        faults = [
            "killed",
            "drained by the API",
            "frozen",
            "killed",
            "frozen, then killed",
            "terminated",
            "frozen",
        ]
        for fault in itertools.cycle(faults):
            if not await self.pause(2, 5):
                return
            self.counts[fault] += 1
            if fault == "drained by the API":
                # A reload may remove the last, which would end its drain.
                await self.drain(self.rng.choice(mocks[:-1]))
                continue
            index = self.rng.randrange(len(mocks))
            mock = mocks[index]
            if fault.startswith("frozen"):
                mock.signal(signal.SIGSTOP)
                self.thawed = math.inf
                await self.pause(1, 22)
                self.thawed = time.monotonic()
            if fault == "frozen":
                mock.signal(signal.SIGCONT)
                continue
            if fault == "terminated":
                mock.signal(signal.SIGTERM)
                await asyncio.sleep(2)
            mock.kill()
            await self.pause(0, 4)
            mocks[index] = await self.rig.mock(*MOCK_FLAGS, port=mock.port)

    async def drain(self, mock: Server) -> None:
        path = f"/api/backends/{urllib.parse.quote(mock.url, safe='')}/drain"
        self.drain_statuses[(await ask(self.gateway.ports[1], path=path, method="POST")).status] += 1
        with self.period(mock.url):
            await self.pause(4, 12)
        self.drain_statuses[(await ask(self.gateway.ports[1], path=path, method="DELETE")).status] += 1

    async def sabotage(self) -> None:
        """Makes the fourth backend fail or slow down, while its health route answers."""
        for fault in itertools.cycle(["500", "slow", "error in a stream", "429"]):
            if not await self.pause(10, 30):
                return
            self.counts[f"backend: {fault}"] += 1
            with self.period("slow" if fault == "slow" else "sabotage"):
                self.fleet.saboteur.fault = fault
                await self.pause(SABOTAGE_SECONDS, SABOTAGE_SECONDS)
                self.fleet.saboteur.fault = None

    async def reload(self) -> None:
        for version in itertools.count(1):
            if not await self.pause(3, 9):
                return
            is_bad = version % 3 == 0
            async with self.disk:
                self.rig.config.write_text(self.fleet.config(version) + ("no such = line" if is_bad else ""))
                if is_bad:
                    self.gateway.signal(signal.SIGHUP)
                    self.counts["bad reloads"] += 1
                    # The refusal must be on the disk before it fills.
                    await asyncio.sleep(0.5)
                else:
                    await self.reload_good_file()

    async def reload_good_file(self) -> None:
        """Uses the API, whose answer tells when the reload has ended, and why it was refused."""
        began = time.monotonic()
        async with asyncio.timeout(TIMEOUT_SECONDS):
            reply = await ask(self.gateway.ports[1], path="/api/reload", method="POST")
        # A reload must read the backends that are up, and one that has just frozen still is.
        is_held_up = b"cannot be read" in reply.body and self.thawed > began
        self.counts["reloads that met a frozen backend" if is_held_up else "good reloads"] += 1

    async def overload(self) -> None:
        while await self.pause(15, 40):
            self.counts["bursts"] += 1
            async with asyncio.TaskGroup() as burst:
                for number in range(BURST_REQUESTS):
                    burst.create_task(self.clients.client(f"b{self.counts['bursts']}-{number}", BURST))
                    await asyncio.sleep(1 / BURST_RATE)

    async def flood(self) -> None:
        async def client() -> None:
            for _ in range(FLOOD_REQUESTS_EACH):
                self.keyless_statuses[(await ask(self.gateway.port, chat("Hi"), name="keyless")).status] += 1

        while await self.pause(20, 50):
            self.counts["floods"] += 1
            async with self.disk:
                await asyncio.gather(*(client() for _ in range(FLOOD_CLIENTS)))

    async def rename_segments(self) -> None:
        """Does what logrotate does with `create`, and then removes the old file as `compress` does."""
        while await self.pause(20, 50):
            async with self.disk:
                segment = max((self.rig.folder / "audit").glob("*.jsonl"))
                renamed = segment.rename(segment.with_suffix(".jsonl.1"))
                with suppress(FileExistsError):
                    segment.touch(exist_ok=False)
                self.counts["renames"] += 1
                await asyncio.sleep(1)
                renamed.unlink()

    async def fill_disk(self) -> None:
        filler = self.rig.folder / "audit/filler"
        while await self.pause(30, 90):
            self.counts["full disks"] += 1
            async with self.disk:
                # What came before must be on the disk first, and afterwards the log needs a new segment.
                await asyncio.sleep(1)
                with self.period("full disk"):
                    await asyncio.to_thread(audit_disk.fill, filler)
                    await asyncio.sleep(3)
                    filler.unlink()
                await asyncio.sleep(2)
