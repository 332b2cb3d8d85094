"""Mock engines and a gateway on loopback, and the traffic that the console is to tell of."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from engine import stop
from gateway import Gateway, Json, eventually

ROOT = Path(__file__).parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
TOKENWEIR = TARGET / "debug/tokenweir"
CHAT = "/v1/chat/completions"
# Each would add an element and open a dialog, if it were taken for markup.
HOSTILE_MODEL = "</td><img src=x onerror=alert(1)>\"'&amp;"
HOSTILE_FIELD = "<script>alert(2)</script>.<img src=x>"
HOSTILE_ID = "a/b?c#d%41 <img src=x>"


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    folder: Path

    @property
    def name(self) -> str:
        """As the console has it."""
        return self.url.removeprefix("http://")

    def generations(self) -> int:
        return len((self.folder / "ran.jsonl").read_text().splitlines())


class Rig(contextlib.ExitStack):
    """What it starts ends with it."""

    def engine(self, *args: str) -> Server:
        command = ["mock-engine", "--listen", "127.0.0.1:0", "--log", "ran.jsonl", *args]
        return self.enter_context(serving(command, self.folder({})))

    def gateway(self, config: str, files: dict[str, str] | None = None) -> tuple[Gateway, Server]:
        return self.serve(self.folder({"gateway.toml": config, **(files or {})}), "0")

    def restart(self, gateway: Gateway, server: Server) -> tuple[Gateway, Server]:
        """Starts a gateway again, with the same audit folder and admin port."""
        stop(server.process)
        return self.serve(server.folder, gateway.admin.rpartition(":")[2])

    def serve(self, folder: Path, admin_port: str) -> tuple[Gateway, Server]:
        command = ["serve", "--config", "gateway.toml", "--listen", "0", "--admin", admin_port]
        server = self.enter_context(serving(command, folder))
        admin = re.findall(r"admin on (\S+),", (folder / "log").read_text())[0]
        return Gateway(server.url, admin, folder / "audit"), server

    def folder(self, files: dict[str, str]) -> Path:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        for file, text in files.items():
            (folder / file).write_text(text)
        return folder


@contextlib.contextmanager
def serving(command: list[str], folder: Path) -> Iterator[Server]:
    log = folder / "log"
    with log.open("wb") as out:
        process = subprocess.Popen([TOKENWEIR, *command], cwd=folder, stderr=out, process_group=0)

    def address() -> re.Match[str] | None:
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on (http://[\d.:]+).*\n", log.read_text())

    try:
        yield Server(eventually(address)[1], process, folder)
    finally:
        stop(process)


def call(url: str, body: Json | None = None, method: str = "POST") -> Json:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"}, method=method)
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply)


def reload(gateway: Gateway, config: str) -> None:
    (gateway.audit.parent / "gateway.toml").write_text(config)
    call(f"{gateway.admin}/api/reload")


def chat(model: str, text: str = "Hello", **more: object) -> Json:
    return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 4, **more}


@dataclass(frozen=True)
class World:
    """Tests share it, so none may send it a request."""

    gateway: Gateway
    sound: Server
    drifted: Server
    odd: Server
    # Records: one with the hostile model, field and id, and one that a rule refused.
    hostile: Json
    refused: Json


def world(rig: Rig) -> World:
    sound = rig.engine("--model", "Qwen/Qwen3-32B")
    drifted = rig.engine("--model", "Qwen/Qwen3-32B", "--default", "temperature=1", "--default", "top_k=20")
    odd = rig.engine("--model", HOSTILE_MODEL, "--engine", "sglang")
    gateway, _ = rig.gateway(f"""
        [pools.qwen]
        backends = ["{sound.url}", "{drifted.url}"]
        expect.defaults = {{ temperature = 0.6 }}
        confirm = 1
        [pools.odd]
        backends = ["{odd.url}"]
        expect.model = "intended"
        [models.qwen3]
        pool = "qwen"
        served_as = "Qwen/Qwen3-32B"
        preset = "qwen3"
        force = {{ top_k = 30 }}
        forbid = ["logit_bias"]
        [models."*"]
        pool = "odd"
        [experiments.cooler]
        models = ["qwen3"]
        unit = ["header:x-user-id"]
        guard.error = "lower"
        guard.liked = {{ better = "higher", margin = 0.05 }}
        arms.control = {{ weight = 1, force = {{ temperature = 0.9 }} }}
        arms.cool = {{ weight = 1, force = {{ temperature = 0.2 }} }}
        [experiments.idle]
        models = ["qwen3"]
        unit = ["header:x-never-sent"]
        arms.control = {{ weight = 1, force = {{ min_p = 0.1 }} }}
        arms.other = {{ weight = 1, force = {{ min_p = 0.2 }} }}
    """)
    for user in range(60):
        body = chat("qwen3", f"Topic {user % 6}. " * 40 + str(user))
        _, record = gateway.post(CHAT, body, {"x-user-id": str(user)})
        score = (0.8 if record["experiments"]["cooler"]["arm"] == "cool" else 0.2) + user % 5 / 50
        gateway.post("/tokenweir/feedback", {"id": record["id"], "metric": "liked", "value": score})
    for seed in range(10):
        gateway.post(CHAT, chat("qwen3", seed=seed, chat_template_kwargs={"enable_thinking": False}))
    # A long miss and short hits: an average of their ratios is far from the ratio of their tokens.
    for text in ["long " * 2000, "short " * 20, "short " * 20]:
        gateway.post(CHAT, chat(HOSTILE_MODEL, text))
    body = chat(HOSTILE_MODEL, seed=2**63 - 1, **{HOSTILE_FIELD: 1})
    _, hostile = gateway.post(CHAT, body, {"x-request-id": HOSTILE_ID})
    _, refused = gateway.post(CHAT, chat("qwen3", logit_bias={"1": 1}))
    return World(gateway, sound, drifted, odd, hostile, refused)
