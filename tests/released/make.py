"""Writes the folder 0.1.0 with the binary that it is given. README.md says what is in it."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

BINARY = str(Path(sys.argv[1]).resolve())
FOLDER = Path(__file__).resolve().parent / "0.1.0"
CHAT = "/v1/chat/completions"

GATEWAY = """\
listen = "127.0.0.1:0"
admin = "127.0.0.1:0"
strict = false
anonymous = true
pass_paths = ["/version"]

[routing]
policy = "prefix"

[queue]
order = "hrrn"
max_requests = 100
max_bytes = "16MiB"
max_wait = "2min"

[limits]
body = "64KiB"
bodies = "256MiB"
headers = "32KiB"
event = "1MiB"
connections = 200
streams = 64

[deadlines]
read = "30s"
idle = "1m30s"
connect = "5 s"
first_token = "1s"
silence = "off"

[shutdown]
notice = "0s"
drain = "5s"

[audit]
dir = "audit"
required = false
stdout = false
rotate_size = "48KiB"
rotate_every = "24h"
retain = "180d"
content = { dir = "content", max_body = "1KiB", max_total = "10MiB" }

[pools.fast]
backends = ["FAST"]
engine = "vllm"
confirm = 0.2
check_every = "1s"
expect = { engine = "vllm", context_length = 4096, defaults = { top_k = 20 } }
exclude_drifted = false

[pools.slow]
backends = ["SLOW"]
engine = "sglang"
shared = true

[models.mock]
pool = "fast"
default = { max_tokens = 8 }
clamp = { max_tokens = { max = 64 } }
allow = { top_p = { min = 0.1, max = 1.0 } }
forbid = ["logit_bias"]

[models.mock.shadow]
force = { top_p = 0.9 }

[models.qwen3]
pool = ["fast"]
served_as = "mock"
preset = "qwen3"
force = { top_k = 10 }
thinking.default = { max_tokens = 6 }
non_thinking.default = { presence_penalty = 1.5 }

[models.slow]
pool = "slow"

[keys.team]
secrets = ["file:team.secret"]
models = ["mock", "qwen3", "slow"]
concurrency = 8
clamp = { n = { max = 2 } }

[keys.evals]
secrets = ["file:evals.secret"]
exact = true
rate = "1/min"
burst = 1

[experiments.cooler]
models = ["mock"]
surfaces = ["chat"]
unit = ["header:x-user-id", "body:user"]
enroll = 0.9
pin = true
isolate_cache = true
arms.control = { weight = 1, force = { temperature = 0.7 } }
arms.cool = { weight = 1.2, force = { temperature = 0.2 } }
"""

OTHER_KEYS = """\
listen = "127.0.0.1:8080"
admin = "127.0.0.1:8081"
admin_token = "file:admin.secret"
admin_hosts = ["gateway.invalid"]
pass_headers = ["x-data-parallel-rank"]
tls = { certificate = "certificate.pem", key = "key.pem", admin = true, trust = "certificate.pem" }
routing = { policy = "session_hash", session = ["header:x-session-id", "body:user", "key"] }
queue = { order = "fcfs" }
audit = { secret = "file:audit.secret", required = true, stdout = true, otlp = "http://collector.invalid:4318" }
traces = { endpoint = "http://collector.invalid:4318" }
share = { url = "redis://valkey.invalid:6379", password = "file:admin.secret", name = "prod" }

[pools.listed]
backends = ["gpu-1.invalid:8000/v1", "https://gpu-2.invalid"]
engine = "vllm@0.35.0"
api_key = "file:admin.secret"
exclude_drifted = true

[pools.listed.expect]
version = "0.35.0"
model = "Qwen/Qwen3-32B"
prefix_caching = true
block_size = 16
scheduling_policy = "fcfs"

[pools.by-name]
dns = "engines.invalid:8000"
engine = "sglang"

[pools.in-cluster]
kubernetes = { service = "engines", namespace = "serving", port = "http" }

[models."Qwen/Qwen3-32B"]
pool = "listed"
strict = true
mode = "thinking"
switch = { keys = ["enable_thinking"], effort = "high", text = true, ignores_effort = false, default = "thinking" }

[models.other]
pool = ["listed", "by-name"]

[models."*"]
clamp = { n = { max = 8 } }

[keys.team]
secrets = ["file:team.secret", "file:evals.secret"]
strict = true
default = { seed = 7 }
force = { frequency_penalty = 0.1 }
allow = { n = [1, 2] }
forbid = ["logit_bias"]

[experiments.moved]
models = ["other"]
keys = ["team"]
unit = ["key"]
blind = true
arms.here = { pool = "listed", served_as = "a" }
arms.there = { pool = ["by-name"], served_as = "b" }

[experiments.same]
models = ["Qwen/Qwen3-32B"]
unit = ["body:metadata.user_id"]
aa = true
arms.a = { mode = "non_thinking" }
arms.b = { mode = "non_thinking" }
"""  # noqa: E501

DECLARED = """\
[pools.a]
backends = ["gpu-1.invalid:8000"]
generation_config = "generation_config.json"
"""


class Server:
    def __init__(self, stack: contextlib.ExitStack, args: str) -> None:
        self.process = subprocess.Popen([BINARY, *args.split()], stderr=subprocess.PIPE, text=True)
        stack.callback(self.stop, signal.SIGKILL)
        assert self.process.stderr
        line = next(
            line for line in self.process.stderr if "listening on" in line or line.startswith("error")
        )
        self.address = re.findall(r"http://([\d.:]+)", line)[0]
        self.url = f"http://{self.address}"
        threading.Thread(target=self.process.stderr.read, daemon=True).start()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.process.send_signal(how)
        self.process.wait()

    def begin(self, path: str, body: dict[str, Any], **headers: str) -> http.client.HTTPConnection:
        headers = {"authorization": "Bearer zebrafinch-key", "content-type": "application/json", **headers}
        connection = http.client.HTTPConnection(self.address)
        connection.request(
            "POST", path, json.dumps(body), {k.replace("_", "-"): v for k, v in headers.items()}
        )
        return connection

    def post(self, path: str, body: dict[str, Any], **headers: str) -> str:
        reply = self.begin(path, body, **headers).getresponse()
        # The gateway breaks off a stream that has timed out.
        with contextlib.suppress(http.client.IncompleteRead):
            reply.read()
        return reply.getheader("x-tokenweir-id", "")


def chat(**fields: Any) -> dict[str, Any]:
    return {"model": "mock", "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}], **fields}


def run(args: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([BINARY, *args.split()], capture_output=True, check=False)


def send_traffic(gateway: Server, slow: Server) -> str:
    """Returns the id of a request that has feedback."""
    for number in range(30):
        user = f"user-{number}"
        rated = gateway.post(CHAT, chat(user=user, stream=number % 2 == 0), x_request_id=user)
        if number % 4 == 1:
            gateway.post(
                "/tokenweir/feedback", {"id": rated, "metric": "thumbs_up", "value": number % 3 == 0}
            )
    gateway.post(CHAT, chat(user="pinned"), x_tokenweir_arm="cooler=cool")
    gateway.post(CHAT, chat(user="user-1", top_k=1))
    gateway.post(CHAT, chat(topP=1, n=3, stop=["secret"], seed=2**53 + 1, max_tokens=99), x_request_id="=odd")
    gateway.post(CHAT, chat(model="qwen3", chat_template_kwargs={"enable_thinking": True}))
    gateway.post("/v1/completions", {"model": "mock", "prompt": "Hi", "temperature": 0})
    gateway.post("/v1/responses", {"model": "mock", "input": "Hi"})
    gateway.post("/v1/messages", chat())
    gateway.post("/tokenize", {"model": "mock", "prompt": "Hi"})
    gateway.post("/version", {"model": "mock"})
    gateway.post(CHAT, chat(min_tokens=50))
    gateway.post(CHAT, chat(logit_bias={"1": 1}))
    gateway.post(CHAT, chat(model="absent"))
    gateway.post(CHAT, chat(), authorization="Bearer wrong")
    for _ in range(2):
        gateway.post(CHAT, chat(user="exact"), authorization="Bearer made-up-evals-key")
    # The slow engine takes 2 s for each token, and the gateway waits 1 s for the first.
    gateway.post(CHAT, chat(model="slow", stream=True))
    abandoned = gateway.begin(CHAT, chat(model="slow"))
    time.sleep(0.3)
    abandoned.close()
    broken = gateway.begin(CHAT, chat(model="slow"))
    time.sleep(0.3)
    slow.stop(signal.SIGKILL)
    broken.getresponse().read()
    time.sleep(3)
    gateway.post(CHAT, chat(model="slow"))
    return rated


def write_log(stack: contextlib.ExitStack) -> str:
    fast = Server(stack, "mock-engine --listen 127.0.0.1:0")
    slow = Server(stack, "mock-engine --listen 127.0.0.1:0 --engine sglang --model slow --token-ms 2000")
    run(f"init --backend {fast.url} --backend {slow.url} --output init.toml")
    config = GATEWAY.replace("FAST", fast.url).replace("SLOW", slow.url)
    Path("gateway.toml").write_text(config.replace("concurrency = 8", "concurrency = 4"))

    Server(stack, "serve --config gateway.toml").stop()
    a_year_ago = time.time() - 365 * 86400
    for segment in Path("audit").glob("*.jsonl"):
        os.utime(segment, (a_year_ago, a_year_ago))

    gateway = Server(stack, "serve --config gateway.toml")
    for text in ["not toml", config]:
        Path("gateway.toml").write_text(text)
        gateway.process.send_signal(signal.SIGHUP)
        time.sleep(1)
    rated = send_traffic(gateway, slow)
    time.sleep(1)
    gateway.stop(signal.SIGKILL)

    gateway = Server(stack, "serve --config gateway.toml")
    time.sleep(1)
    os.rename("audit", "away")
    gateway.post(CHAT, chat())
    time.sleep(1)
    os.rename("away", "audit")
    time.sleep(2)
    gateway.post(CHAT, chat())
    time.sleep(1)
    gateway.stop()
    for exchange in sorted(Path("content").glob("*/*.json"))[2:]:
        exchange.unlink()
    return rated


def write_output(rated: str) -> None:
    commands = []
    Path("printed").mkdir()
    for name, args in {
        "list.txt": "audit list",
        "list-filtered.txt": "audit list --arm cooler=cool --outcome ok --param temperature<0.5",
        "export.csv": "audit export",
        "verify.txt": "audit verify --config gateway.toml",
        "verify.json": "audit verify --json",
        "checkpoint.jsonl": "audit checkpoint",
        "show.txt": f"audit show {rated}",
        "show-by-clients-id.txt": "audit show =odd",
        "report.txt": "report cooler --dir audit",
        "report.json": "report cooler --dir audit --json",
    }.items():
        done = run(args)
        assert done.stdout and not done.stderr, done
        Path("printed", name).write_bytes(done.stdout)
        commands.append({"args": args, "status": done.returncode, "printed": name})
    Path("commands.json").write_text(json.dumps(commands, indent=2) + "\n")


def write_digests() -> None:
    certify = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out certificate.pem"
    )
    subprocess.run(certify.split(), capture_output=True, check=True)
    digests = {}
    for name in ["gateway.toml", "init.toml", "other-keys.toml", "declared.toml"]:
        done = run(f"check --json --config {name}")
        assert done.returncode < 2, done
        digests[name] = {"config": json.loads(done.stdout)["config"], "status": done.returncode}
    Path("digests.json").write_text(json.dumps(digests, indent=2) + "\n")
    os.remove("key.pem")
    os.remove("certificate.pem")


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    os.chdir(FOLDER)
    Path("team.secret").write_text("zebrafinch-key\n")
    for name in ["evals", "admin", "audit"]:
        Path(f"{name}.secret").write_text(f"made-up-{name}-key\n")
    Path("generation_config.json").write_text(
        '{"temperature": 0.6, "top_k": 20, "max_new_tokens": 512, "repetition_penalty": 1.05}\n'
    )
    Path("other-keys.toml").write_text(OTHER_KEYS)
    Path("declared.toml").write_text(DECLARED)
    with contextlib.ExitStack() as stack:
        rated = write_log(stack)
    write_output(rated)
    write_digests()


if __name__ == "__main__":
    main()
