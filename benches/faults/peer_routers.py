"""Installs and starts the routers that benchmarks compare with, through benches/peers.sh."""

import asyncio
import os
import subprocess

from rig import CACHE, CHAT, ROOT, Rig, Server, chat, free_port, until_answered

PEERS = ROOT / "benches/peers.sh"
PEERS_DIR = os.environ.get("PEERS_DIR", str(CACHE / "peers"))
# LiteLLM wants a key, and the others ignore it.
KEY = "sk-local-test-only"


def install(*names: str) -> None:
    path = f"{os.environ['PATH']}:{CACHE / 'tools/bin'}"
    subprocess.run([PEERS, "install", PEERS_DIR, *names], check=True, env={**os.environ, "PATH": path})


async def start(rig: Rig, name: str, urls: list[str]) -> Server:
    port = free_port()
    env = {"PEERS_DIR": PEERS_DIR, "METRICS_PORT": str(free_port()), "PEER_MODEL": "mock"}
    peer = rig.spawn([PEERS, "serve", name, str(port), *urls], port, env)
    await until_answered(peer, CHAT, chat("Are you there?"), KEY)
    # A router may answer before it has registered its last backend.
    await asyncio.sleep(3)
    return peer
