"""Measures tokenweir binaries with many keys, models and backends, and prints a column for each.

Every backend lists every model, and answers at once as a vLLM without the render route. Keys have no rules,
and all models have the same clamp. Ten experiments of two arms, each on another parameter, cover all
traffic. Everything else is at its default. Requests take keys, models and users in rotation.

Waits are those of a trickle: one request at a time, every 5 ms. The reload changes one model's clamp and one
arm's value. Then half of the backends close their ports, and open them again. Meanwhile a second trickle goes
straight to a backend. Its longest wait is the noise of the machine and of this benchmark, and stands in
brackets. The backends run in other processes, ten to each. All sockets are on loopback.
"""

import argparse
import gc
import json
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from backends import CHAT, HOST, message_length, model_name


@dataclass(frozen=True)
class Size:
    keys: int
    models: int
    backends: int


SIZES = {"small": Size(200, 50, 20), "large": Size(2000, 500, 200), "wide": Size(200, 50, 1000)}
BACKENDS_PER_PROCESS = 10
# Each experiment's parameter, and its value in the two arms.
EXPERIMENTS = {
    "temperature": (0.7, 0.9),
    "top_p": (0.8, 0.95),
    "top_k": (20, 40),
    "min_p": (0.01, 0.05),
    "presence_penalty": (0.1, 0.5),
    "frequency_penalty": (0.1, 0.5),
    "repetition_penalty": (1.05, 1.1),
    "seed": (1, 2),
    "max_tokens": (256, 512),
    "min_tokens": (1, 2),
}

TRICKLE_INTERVAL_SECONDS = 0.005
# This is longer than the 5 s between two inspections of a backend, so that each window has one.
WINDOW_SECONDS = 6
IDLE_SECONDS = 10
CPU_REQUESTS = 5000
CPU_MAX_SECONDS = 20

READY = "ready after"
IDLE = "idle, share of a core"
MEMORY = "resident memory, idle"
PEAK_MEMORY = "resident memory, peak"
CPU = "CPU a request"
RELOAD = "a reload takes"
WAIT_QUIET = "longest wait: quiet"
WAIT_RELOAD = "longest wait: reload"
WAIT_AWAY = "longest wait: backends go away"
WAIT_RETURN = "longest wait: backends return"
FAILED = "requests not answered with 200"
GAVE_UP = "given up"
ROWS = [
    READY,
    IDLE,
    MEMORY,
    PEAK_MEMORY,
    CPU,
    RELOAD,
    WAIT_QUIET,
    WAIT_RELOAD,
    WAIT_AWAY,
    WAIT_RETURN,
    FAILED,
]


class GaveUpError(Exception):
    """The binary cannot be measured any further."""


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="benches/scale/run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binaries", metavar="BINARY", type=Path, nargs="+")
    parser.add_argument("--size", choices=SIZES, help="only this size (default: all)")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=60,
        help="give up on a binary whose start, reload or reply takes longer (default: 60)",
    )
    parser.add_argument("--scoped", action="store_true", help="let each experiment cover only one model")
    args = parser.parse_args()
    for binary in args.binaries:
        if not binary.is_file() or not os.access(binary, os.X_OK):
            parser.error(f"{binary} is not a program")
    # A collection would pass for a wait.
    gc.disable()
    for name in [args.size] if args.size else SIZES:
        size = SIZES[name]
        columns = [measure(binary, size, args.timeout, args.scoped) for binary in args.binaries]
        print_table(size, args.binaries, columns)


def measure(binary: Path, size: Size, timeout: float, scoped: bool) -> dict[str, str]:
    """Returns the figures by row. Where it gives up, it returns those that it has, and the reason."""
    print(f"measuring {binary} with {size.keys:,} keys", file=sys.stderr)
    figures: dict[str, str] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenweir-scale-")))
        processes = size.backends // BACKENDS_PER_PROCESS
        groups = [stack.enter_context(backend_group(size.models)) for _ in range(processes)]
        ports = [port for group in groups for port in group.ports]
        for key in range(size.keys):
            (folder / f"key-{key}").write_text(secret(key))
        config = folder / "gateway.toml"
        config.write_text(configuration(size, ports, scoped, changed=False))
        try:
            gateway = stack.enter_context(closing(Gateway(binary, config, size.backends, timeout)))
            figures[READY] = f"{gateway.wait_until_ready():.2f} s"
            client = Client(gateway, size, control_port=ports[0])
            measure_cost(gateway, client, size, figures)
            figures[WAIT_QUIET] = client.trickle_until_up(size.backends)
            config.write_text(configuration(size, ports, scoped, changed=True))
            measure_reload(gateway, client, figures)
            leaving = groups[processes // 2 :]
            staying = size.backends - len(leaving) * BACKENDS_PER_PROCESS
            figures[WAIT_AWAY] = client.trickle_until_up(staying, lambda: command_all(leaving, "down"))
            figures[WAIT_RETURN] = client.trickle_until_up(size.backends, lambda: command_all(leaving, "up"))
            figures[PEAK_MEMORY] = gateway.memory("VmHWM")
            figures[FAILED] = f"{client.failed} of {client.sent:,}"
        except TimeoutError:
            figures[GAVE_UP] = f"no reply within {timeout:g} s"
        except (GaveUpError, ConnectionError) as error:
            figures[GAVE_UP] = str(error)
    return figures


def measure_cost(gateway: "Gateway", client: "Client", size: Size, figures: dict[str, str]) -> None:
    gateway.wait_for(lambda: gateway.backends_up() == size.backends, "not all backends up")
    # The work of starting may go on for a moment.
    time.sleep(2)
    cpu_before = gateway.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    idle_share = (gateway.cpu_seconds() - cpu_before) / IDLE_SECONDS
    figures[IDLE] = f"{idle_share:.1%}"
    figures[MEMORY] = gateway.memory("VmRSS")

    cpu_before = gateway.cpu_seconds()
    started = time.monotonic()
    with closing(gateway.connect()) as connection:
        while client.sent < CPU_REQUESTS and time.monotonic() - started < CPU_MAX_SECONDS:
            client.chat(connection)
    busy_seconds = gateway.cpu_seconds() - cpu_before - idle_share * (time.monotonic() - started)
    if client.failed:
        raise GaveUpError(f"a request got {client.first_failure}")
    figures[CPU] = f"{busy_seconds / client.sent * 1e6:,.0f} µs"


def measure_reload(gateway: "Gateway", client: "Client", figures: dict[str, str]) -> None:
    with closing(gateway.connect_admin()) as admin:
        started = time.monotonic()
        answered: float | None = None

        # What a reload sets off may go on after its reply.
        def is_over() -> bool:
            nonlocal answered
            if answered is None and admin.is_readable():
                answered = time.monotonic()
            if answered is None and time.monotonic() - started > gateway.timeout:
                raise GaveUpError(f"no reload within {gateway.timeout:g} s")
            return answered is not None and time.monotonic() - answered > WINDOW_SECONDS

        figures[WAIT_RELOAD] = str(client.trickle(lambda: admin.send("POST", "/api/reload"), is_over))
        status, body = admin.receive()
    if status != 200 or not json.loads(body)["changes"] or answered is None:
        raise GaveUpError(f"the reload got {status} {body[:200].decode(errors='replace')}")
    figures[RELOAD] = f"{answered - started:.2f} s"


def configuration(size: Size, ports: list[int], scoped: bool, changed: bool) -> str:
    lines = ["[pools.p]", f"backends = {[f'http://{HOST}:{port}' for port in ports]}"]
    for model in range(size.models):
        limit = 2048 if changed and model == 0 else 1024
        lines += [f'[models."{model_name(model)}"]', f"clamp.max_tokens.max = {limit}"]
    for key in range(size.keys):
        lines += [f"[keys.k{key}]", f'secrets = ["file:key-{key}"]']
    for number, (parameter, (control, treatment)) in enumerate(EXPERIMENTS.items()):
        if changed and parameter == "temperature":
            treatment += 0.1
        lines += [f"[experiments.e{number}]", 'unit = ["header:x-user-id"]']
        if scoped:
            lines.append(f'models = ["{model_name(number)}"]')
        lines.append(f"arms.control.force.{parameter} = {control}")
        lines.append(f"arms.treatment.force.{parameter} = {treatment}")
    return "\n".join(lines) + "\n"


def secret(key: int) -> str:
    return f"secret-{key:020}"


def print_table(size: Size, binaries: list[Path], columns: list[dict[str, str]]) -> None:
    names = [*ROWS, GAVE_UP] if any(GAVE_UP in column for column in columns) else ROWS
    rows = [[f"{size.keys:,} keys, {size.models} models, {size.backends} backends", *map(str, binaries)]]
    rows += [[name, *(column.get(name, "-") for column in columns)] for name in names]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
    print(flush=True)


class Connection:
    """A keep-alive HTTP/1.1 connection that costs a few system calls a request."""

    def __init__(self, host: str, port: int, timeout: float) -> None:
        self.host = host
        self.socket = socket.create_connection((host, port), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, method: str, path: str, headers: str = "", body: str = "") -> None:
        head = f"{method} {path} HTTP/1.1\r\nhost: {self.host}\r\n{headers}content-length: {len(body)}"
        self.socket.sendall(f"{head}\r\ncontent-type: application/json\r\n\r\n{body}".encode())

    def receive(self) -> tuple[int, bytes]:
        """Returns the status and the body of a reply that states its length."""
        received = b""
        while message_length(received) is None:
            more = self.socket.recv(1 << 20)
            if not more:
                raise ConnectionResetError("a connection closed before its reply")
            received += more
        head, _, body = received.partition(b"\r\n\r\n")
        if b"transfer-encoding" in head:
            raise GaveUpError("a reply came in chunks, which this client does not read")
        return int(head.split()[1]), body

    def is_readable(self) -> bool:
        return bool(select.select([self.socket], [], [], 0)[0])

    def close(self) -> None:
        self.socket.close()


class Gateway:
    def __init__(self, binary: Path, config: Path, backends: int, timeout: float) -> None:
        self.backends = backends
        self.timeout = timeout
        self.log = config.with_name("stderr")
        self.port = 0
        self.admin_port = 0
        command = [binary.resolve(), "serve", "--config", config]
        command += ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
        environment = {name: value for name, value in os.environ.items() if name != "RUST_LOG"}
        # The backends give one canned reply, and have nothing to measure.
        environment["TOKENWEIR_MEASURE"] = "false"
        self.started = time.monotonic()
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, cwd=config.parent, env=environment, stderr=log)

    def wait_until_ready(self) -> float:
        """Returns the seconds from the start of the process."""

        def is_ready() -> bool:
            ports = re.search(r"listening on \S+:(\d+), admin on \S+:(\d+),", self.log.read_text())
            if not ports:
                return False
            self.port, self.admin_port = map(int, ports.groups())
            return self.get("/readyz")[0] == 200

        self.wait_for(is_ready, "not ready")
        return time.monotonic() - self.started

    def wait_for(self, condition: Callable[[], bool], failure: str) -> None:
        deadline = time.monotonic() + self.timeout
        while not condition():
            if self.process.poll() is not None:
                raise GaveUpError(f"it ended: {' '.join(self.log.read_text().split())[-300:]}")
            if time.monotonic() > deadline:
                raise GaveUpError(f"{failure} within {self.timeout:g} s")
            time.sleep(0.02)

    def connect(self) -> Connection:
        return Connection("127.0.0.1", self.port, self.timeout)

    def connect_admin(self) -> Connection:
        return Connection("127.0.0.1", self.admin_port, self.timeout)

    def get(self, path: str) -> tuple[int, bytes]:
        with closing(self.connect_admin()) as admin:
            admin.send("GET", path)
            return admin.receive()

    def backends_up(self) -> int:
        # /api/state would say it too, but its reply has every model of every backend, and would set the peak
        # of memory.
        findings = json.loads(self.get("/api/findings")[1])
        return self.backends - sum(finding["code"] == "backend_down" for finding in findings)

    def cpu_seconds(self) -> float:
        """Returns the user and system time of all its threads."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(") ")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def memory(self, field: str) -> str:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return f"{int(status.split(f'{field}:')[1].split()[0]) * 1024 / 1e6:.0f} MB"

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class LongestWaits:
    gateway_seconds: float = 0
    control_seconds: float = 0

    def __str__(self) -> str:
        return f"{self.gateway_seconds * 1e3:,.1f} ms ({self.control_seconds * 1e3:,.1f})"


class Client:
    def __init__(self, gateway: Gateway, size: Size, control_port: int) -> None:
        self.gateway = gateway
        self.size = size
        self.control_port = control_port
        self.sent = 0
        self.failed = 0
        self.first_failure = ""

    def chat(self, connection: Connection) -> None:
        number = self.sent
        self.sent += 1
        # The extra step after each round of the keys gives a key another model each time.
        model = model_name((number + number // self.size.keys) % self.size.models)
        headers = f"authorization: Bearer {secret(number % self.size.keys)}\r\nx-user-id: u{number}\r\n"
        body = {"model": model, "messages": [{"role": "user", "content": f"{number}: say something short"}]}
        connection.send("POST", CHAT, headers, json.dumps(body))
        status, reply = connection.receive()
        if status != 200:
            self.failed += 1
            self.first_failure = self.first_failure or f"{status} {reply[:200].decode(errors='replace')}"

    def trickle_until_up(self, backends: int, event: Callable[[], None] = lambda: None) -> str:
        """Trickles through `event`, in whole windows, until the gateway says that so many backends are up."""
        deadline = time.monotonic() + self.gateway.timeout
        longest = self.trickle(event, has_elapsed(WINDOW_SECONDS))
        # The gateway is asked between windows, so that the question itself makes no request wait.
        while (up := self.gateway.backends_up()) != backends:
            if time.monotonic() > deadline:
                raise GaveUpError(f"{up} backends up, not {backends}, after {self.gateway.timeout:g} s")
            longest = self.trickle(lambda: None, has_elapsed(WINDOW_SECONDS), longest)
        return str(longest)

    def trickle(
        self, event: Callable[[], None], is_over: Callable[[], bool], before: LongestWaits | None = None
    ) -> LongestWaits:
        """Sets off `event`, which must not block, and trickles until `is_over`."""
        before = before or LongestWaits()
        stop = threading.Event()
        with (
            closing(self.gateway.connect()) as connection,
            closing(Connection(HOST, self.control_port, self.gateway.timeout)) as direct,
            ThreadPoolExecutor(1) as thread,
        ):

            def ask_directly() -> None:
                direct.send("POST", CHAT)
                direct.receive()

            control = thread.submit(longest_wait, ask_directly, stop.is_set)
            try:
                event()
                longest = longest_wait(lambda: self.chat(connection), is_over)
            finally:
                stop.set()
        return LongestWaits(
            max(before.gateway_seconds, longest), max(before.control_seconds, control.result())
        )


def longest_wait(request: Callable[[], None], is_over: Callable[[], bool]) -> float:
    longest = 0.0
    while not is_over():
        started = time.monotonic()
        request()
        waited = time.monotonic() - started
        longest = max(longest, waited)
        time.sleep(max(0, TRICKLE_INTERVAL_SECONDS - waited))
    return longest


def has_elapsed(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


@dataclass
class BackendGroup:
    """One process of `backends.py`."""

    commands: IO[str]
    ports: list[int]


@contextmanager
def backend_group(models: int) -> Iterator[BackendGroup]:
    script = Path(__file__).with_name("backends.py")
    command = [sys.executable, script, str(BACKENDS_PER_PROCESS), str(models)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdin and process.stdout
            yield BackendGroup(process.stdin, [int(port) for port in process.stdout.readline().split()])
        finally:
            process.kill()


def command_all(groups: list[BackendGroup], command: str) -> None:
    for group in groups:
        print(command, file=group.commands, flush=True)


if __name__ == "__main__":
    main()
