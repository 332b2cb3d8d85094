"""The soak's clients: what each does, and what it saw."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass, field

from rig import Call, Reply, Server, chat
from saboteur import MARK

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
BURST = "is in a burst"
KEY = "soak-key-0123456789abcdef"


@dataclass(frozen=True)
class Observed:
    behaviour: str
    saw: str
    began: float
    ended: float


@dataclass
class Clients:
    gateway: Server
    rng: random.Random
    # They are by request id.
    observed: dict[str, Observed] = field(default_factory=dict)

    async def traffic(self, rate: float, seconds: float) -> None:
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as clients:
            for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
                behaviour = self.rng.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))[0]
                clients.create_task(self.client(f"r{number}", behaviour))
                await asyncio.sleep(self.rng.expovariate(rate))

    async def client(self, name: str, behaviour: str) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                reply = await self.act(name, behaviour)
            saw = "left" if reply is None else describe_reply(reply)
        except TimeoutError:
            saw = "stuck"
        except (asyncio.IncompleteReadError, ConnectionError):
            saw = "dropped"
        self.observed[name] = Observed(behaviour, saw, began, time.monotonic())

    async def act(self, name: str, behaviour: str) -> Reply | None:
        rng = self.rng
        streams = behaviour in ("reads a stream", "reads slowly", "leaves in a stream") or (
            behaviour.startswith("leaves") and rng.random() < 0.5
        )
        text = f"Topic {rng.randrange(200)}. " * 40 + f"Question {name}. " * rng.randrange(1, 60)
        body = chat(text, stream=streams, max_tokens=rng.randrange(10, 50))
        if behaviour == "sends 2 MB":
            body = chat(text, padding="x" * 2_000_000)
        elif behaviour == BURST:
            body = chat(name, model="timed", stream=rng.random() < 0.5, max_tokens=rng.randrange(200, 600))
        elif behaviour == "sends bad JSON":
            body = body[:-1]
        elif behaviour == "leaves with a full socket":
            body = chat(name, model="fast", stream=True, max_tokens=30_000)
        withhold = 10 if behaviour == "leaves in its body" else 0
        window = 2048 if behaviour in ("reads slowly", "leaves with a full socket") else 0
        with await Call.open(
            self.gateway.port, body, name=name, withhold=withhold, window=window, key=KEY
        ) as call:
            if not behaviour.startswith("leaves"):
                return await call.reply(pause=0.1 if behaviour == "reads slowly" else 0)
            if behaviour == "leaves in a stream":
                await call.head()
            if behaviour != "leaves at once":
                await asyncio.sleep(5 if behaviour == "leaves with a full socket" else rng.uniform(0, 0.15))
        return None


def describe_reply(reply: Reply) -> str:
    if f"({MARK})".encode() in reply.body:
        return MARK
    if reply.status != 200:
        return str(reply.status)
    if reply.cut:
        return "told of a break" if b'data: {"error"' in reply.body else "cut"
    is_whole = reply.body.endswith(b"data: [DONE]\n\n") or (
        reply.body.startswith(b"{") and b'"usage"' in reply.body
    )
    return "whole" if is_whole else "incomplete"
