"""Follows a guide as its reader would: pastes each `sh` block into one bash, in an empty folder.

A `text` block after an `sh` block is an excerpt of what that prints, and is compared with it. The guide's
addresses are replaced by those of servers on loopback. Nothing else in a command is changed, except that
`LAUNCHER` keeps `tokenweir` off its default ports.
"""

import contextlib
import json
import os
import re
import select
import shlex
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import NoReturn

import pytest

from gateway import Json
from pages import Block, blocks
from servers import Listener, mock

CLIENTS, ADMIN = "127.0.0.1:8080", "127.0.0.1:8081"
MODEL = "Qwen/Qwen3-32B"
BLOCK_SECONDS = 120
ADDRESS = re.compile(r"(?<![\w.-])(?:[a-z][\w.-]*|\d+(?:\.\d+){3}):\d{4,5}\b")
# What differs from run to run: any word with a digit that is long enough for an id, and any number.
VARYING = re.compile(r"(?=\w*\d)\w{12,}|\d+(?:[.,]\d+)*")
# The trap also sees a failure inside `$(…)`, which `set -e` lets pass if it is only an argument.
STRICT = """set -Eeuo pipefail
shopt -s inherit_errexit
trap 'echo "status $? from: $BASH_COMMAND" >> {failures}' ERR
"""
# `check --live` announces its prompts at the admin port that the file names.
LAUNCHER = """#!/bin/sh
case "$*" in
serve*) set -- "$@" --listen {clients} --admin {admin} ;;
check*--live*) grep -q '^admin =' "$3" || sed -i '1i admin = "{admin}"' "$3" || exit ;;
esac
exec {binary} "$@"
"""


class Reader:
    def __init__(self, page: Path, tokenweir: Path, root: Path, stack: contextlib.ExitStack) -> None:
        """Its shell and its engines end with `stack`."""
        self.page, self.tokenweir, self.root, self.stack = page, tokenweir, root, stack
        self.remaining = blocks(page.read_text())
        self.folder, self.bin, self.failures = root / "work", root / "bin", root / "failures"
        self.folder.mkdir()
        self.bin.mkdir()
        clients, admin = self.reserve(), self.reserve()
        # By the guide's address, the one that stands in for it.
        self.addresses = {CLIENTS: clients, ADMIN: admin}
        launcher = self.bin / "tokenweir"
        launcher.write_text(LAUNCHER.format(binary=shlex.quote(str(tokenweir)), clients=clients, admin=admin))
        launcher.chmod(0o755)
        # A reader's gateway measures its backends, as it does by default.
        env = {name: value for name, value in os.environ.items() if name != "TOKENWEIR_MEASURE"}
        env["PATH"] = f"{self.bin}:{env['PATH']}"
        pipe = subprocess.PIPE
        bash = subprocess.Popen(["bash"], cwd=self.folder, env=env, stdin=pipe, stdout=pipe, process_group=0)
        self.bash = stack.enter_context(bash)
        stack.callback(self.close)
        self.type(STRICT.format(failures=shlex.quote(str(self.failures))))

    def reserve(self) -> str:
        """An address that a gateway can listen on, and that no request for a free port gets meanwhile."""
        held = self.stack.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{held.getsockname()[1]}"

    def engine(self, host: str, *args: str) -> Listener:
        """Starts a mock engine for `host:8000`. A later one for the same host takes the same port."""
        listen = self.addresses.get(f"{host}:8000", "127.0.0.1:0")
        args = ("--model", MODEL, "--log", f"{host}.jsonl", *args)
        engine = self.stack.enter_context(mock(self.tokenweir, self.root, *args, listen=listen))
        self.stand_in(f"{host}:8000", engine.url)
        return engine

    def stand_in(self, address: str, url: str) -> None:
        self.addresses[address] = url.split("://")[1]

    def follow(self, until: str | None = None) -> str:
        """Runs the blocks before the section `until`, or all that remain. Returns what they printed."""
        sections = [block.section for block in self.remaining]
        assert until is None or until in sections, f"no block remains under the heading {until!r}"
        printed = ""
        while self.remaining and self.remaining[0].section != until:
            block = self.remaining.pop(0)
            if block.language != "sh":
                self.fail(block, "only `sh` blocks are run, each with at most one `text` block after it")
            output = self.run(block)
            if self.remaining and self.remaining[0].language == "text":
                self.compare(self.remaining.pop(0), output)
            printed += output
        return printed

    def pass_over(self, commands: str) -> None:
        """Leaves out the next block, which must be exactly these commands."""
        assert self.remaining.pop(0).text == commands

    def assert_finished(self) -> None:
        if self.remaining:
            self.fail(self.remaining[0], "this block was never run")

    def run(self, block: Block) -> str:
        if unknown := set(ADDRESS.findall(block.text)) - self.addresses.keys():
            self.fail(block, f"nothing stands in for {', '.join(sorted(unknown))}")
        script, log = self.root / f"line-{block.line}.sh", self.root / f"line-{block.line}.log"
        script.write_text(ADDRESS.sub(lambda match: self.addresses[match[0]], block.text))
        self.type(f"source {shlex.quote(str(script))} < /dev/null &> {shlex.quote(str(log))}; echo\n")
        assert self.bash.stdout
        if not select.select([self.bash.stdout], [], [], BLOCK_SECONDS)[0]:
            self.fail(block, f"it has not ended after {BLOCK_SECONDS} s\n{log.read_text()}")
        if not self.bash.stdout.readline() or self.failures.exists():
            why = self.failures.read_text() if self.failures.exists() else "it ended the shell\n"
            self.fail(block, why + log.read_text())
        originals = {ours: theirs for theirs, ours in self.addresses.items()}
        return ADDRESS.sub(lambda match: originals.get(match[0], match[0]), log.read_text())

    def compare(self, excerpt: Block, output: str) -> None:
        """Its lines must come in order. Numbers, ids and spacing may differ, and `…` is any text."""
        rest = outline(output)
        for part in filter(str.strip, re.split("[…\n]", excerpt.text)):
            _, found, rest = rest.partition(outline(part))
            if not found:
                self.fail(excerpt, f"the output lacks {part!r}:\n{output}")

    def logged(self, kind: str, count: int = 0) -> list[Json]:
        """The audit log's lines of one type. It waits for `count`, as they are written after the replies."""
        deadline = time.monotonic() + BLOCK_SECONDS
        while True:
            files = sorted(self.folder.glob("audit/*.jsonl"))
            found = [line for file in files for line in whole_lines(file) if line["type"] == kind]
            if len(found) >= count:
                return found
            assert time.monotonic() < deadline, f"the log has {len(found)} of {count} `{kind}` lines"
            time.sleep(0.05)

    def sampled(self, record: Json) -> Json:
        """The values that the engine says it ran the request with."""
        lines = whole_lines(self.root / f"{self.host(record)}.jsonl")
        sent_id = record.get("request_id", record["id"])
        [params] = [line["params"] for line in lines if line["request_id"] == sent_id]
        return dict(params)

    def host(self, record: Json) -> str:
        """The guide's name for the host that served the request."""
        [address] = [theirs for theirs, ours in self.addresses.items() if record["backend"].endswith(ours)]
        return address.split(":")[0]

    def type(self, text: str) -> None:
        assert self.bash.stdin
        self.bash.stdin.write(text.encode())
        self.bash.stdin.flush()

    def fail(self, block: Block, why: str) -> NoReturn:
        pytest.fail(f"{self.page.name}, line {block.line}, in {self.folder}: {why}", pytrace=False)

    def close(self) -> None:
        """Ends the shell and whatever it has left running."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.bash.pid, signal.SIGKILL)


def whole_lines(file: Path) -> list[Json]:
    """Leaves out a last line that is still being written."""
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]


def outline(text: str) -> str:
    return " ".join(VARYING.sub("0", text).split())
