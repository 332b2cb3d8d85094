"""What the command line chooses, as each benchmark needs it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rig import Rig, Server, rig_for

T = TypeVar("T")
MODES = {"streamed": True, "whole": False}


@dataclass(frozen=True)
class Options:
    binary: Path
    mock_binary: Path | None
    only: list[str]
    jobs: int
    rounds: int

    def rig(self) -> AbstractContextManager[Rig]:
        return rig_for(self.binary, self.mock_binary)

    def pick(self, cases: Mapping[str, T]) -> dict[str, T]:
        picked = {name: case for name, case in cases.items() if all(word in name for word in self.only)}
        if not picked:
            raise SystemExit(f"no case has {self.only} in its name. There are: {'; '.join(cases)}")
        return picked


def config(engines: list[Server], rest: str = "") -> str:
    """Confirmation is off, because its requests would count as the engines' load."""
    return f"[pools.p]\nbackends = {[engine.url for engine in engines]}\nconfirm = 0\n{rest}\n"


QUEUE_OFF = "[queue]\norder = 'off'"
