"""What reached an engine's sampler, read from inside the engine: the tests' oracle.

Entries are as the engine gave them. Each has the sampling parameters under "params".
"""

import json
import urllib.request
from pathlib import Path
from typing import Any

Entry = dict[str, Any]


class RecordFile:
    """The JSON lines that the vLLM plugin and the SGLang launcher append, one per sequence."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0

    def take(self) -> list[Entry]:
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(self.offset)
            # A line without its newline is still being written.
            whole, newline, _ = file.read().rpartition(b"\n")
        self.offset += len(whole) + len(newline)
        return [json.loads(line) for line in whole.splitlines()]


class Slots:
    """llama.cpp's /slots. A slot keeps only its last request, so take after every request."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.last_task = -1

    def take(self) -> list[Entry]:
        with urllib.request.urlopen(f"{self.url}/slots", timeout=60) as reply:
            slots: list[Entry] = [s for s in json.load(reply) if s.get("id_task", -1) > self.last_task]
        slots.sort(key=lambda slot: slot["id_task"])
        if slots:
            self.last_task = slots[-1]["id_task"]
        return slots
