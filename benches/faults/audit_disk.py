"""A small disk for the audit log that can be filled: a tmpfs that only this process and its children see."""

import errno
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
IS_INSIDE = "TOKENWEIR_OWN_MOUNTS"


def enter_own_mounts() -> None:
    """Runs this program again in a mount namespace of its own, which needs no root."""
    if IS_INSIDE in os.environ:
        return
    if subprocess.run([*UNSHARE, "true"]).returncode:
        sys.exit("this machine allows no user namespaces: give --no-full-disk")
    os.execvpe("unshare", [*UNSHARE, sys.executable, *sys.argv], os.environ | {IS_INSIDE: "1"})


@contextmanager
def mounted(folder: Path, megabytes: int) -> Iterator[None]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(filler: Path) -> None:
    if not filler.parent.is_mount():
        raise RuntimeError(f"{filler.parent} is not a disk of its own")
    with filler.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
