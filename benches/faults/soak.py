#!/usr/bin/env python3
"""Keeps a gateway under traffic while backends, clients and the audit log's disk fail and the configuration
is reloaded, then checks that nothing was lost and nothing has grown. Needs Linux and Python 3.11."""

import argparse
import asyncio
import random
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import audit_disk
from rig import Rig, Server, built_binary, parser_for, prepare_process, rig_for
from saboteur import Saboteur, sabotaged
from soak_checks import check_gauges, check_growth, check_log
from soak_clients import KEY, TIMEOUT_SECONDS, Clients
from soak_faults import MOCK_FLAGS, TIMED_FLAGS, Faults, Fleet

# Each loop of faults has had a turn by this time.
LEAST_SECONDS = 100


async def soak(rig: Rig, args: argparse.Namespace) -> bool:
    async with sabotaged(await rig.mock(*MOCK_FLAGS)) as saboteur:
        checks = await run(rig, saboteur, args)
    for claim, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'} {claim}")
    return all(checks.values())


async def run(rig: Rig, saboteur: Saboteur, args: argparse.Namespace) -> dict[str, bool]:
    mocks = [await rig.mock(*MOCK_FLAGS) for _ in range(3)]
    fleet = Fleet(saboteur, mocks, await rig.mock("--model", "fast"), await rig.mock(*TIMED_FLAGS))
    (rig.folder / "key").write_text(KEY)
    gateway = await rig.gateway(fleet.config())
    await asyncio.sleep(2)
    idle_files = await settled_files(gateway)
    clients = Clients(gateway, random.Random(args.seed))
    began = time.monotonic()
    faults = Faults(rig, fleet, gateway, clients, random.Random(args.seed), began + args.seconds)
    loops = [faults.break_backends, faults.sabotage, faults.reload, faults.overload, faults.flood]
    loops += [faults.rename_segments] if args.no_full_disk else [faults.rename_segments, faults.fill_disk]
    samples = []
    try:
        async with asyncio.TaskGroup() as tasks:
            for loop in loops:
                tasks.create_task(loop())
            tasks.create_task(clients.traffic(args.rate, args.seconds))
            while time.monotonic() < faults.end:
                samples.append((gateway.megabytes(), gateway.open_files()))
                await asyncio.sleep(1)
    except ExceptionGroup:
        print(f"The gateway's last words:\n{gateway.stderr.read_text()[-4000:]}", file=sys.stderr)
        raise
    seconds = time.monotonic() - began
    # Idle connections to the backends take 4 to 8 s to go.
    await asyncio.sleep(12)
    last_files = await settled_files(gateway)
    metrics = await gateway.scrape()
    peak = gateway.megabytes("VmHWM")
    gateway.signal(signal.SIGTERM)
    status = await asyncio.to_thread(gateway.process.wait, TIMEOUT_SECONDS)
    print(f"{args.seconds} s at {args.rate:.0f} requests a second, seed {args.seed}: {dict(faults.counts)}")
    return {
        **check_log(faults, metrics, seconds),
        **check_gauges(metrics),
        **check_growth(samples, peak),
        # A backend that was down at one of the two moments had no connection.
        f"open files when idle: {idle_files} before, {last_files} after": last_files
        <= idle_files + len(mocks),
        f"the gateway exits with {status}, and without a panic": (
            status == 0 and "panicked" not in gateway.stderr.read_text()
        ),
    }


async def settled_files(gateway: Server) -> int:
    counts = []
    for _ in range(5):
        await asyncio.sleep(0.2)
        counts.append(gateway.open_files())
    return min(counts)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--mock-binary", type=Path, help="the tokenweir that runs the mocks (default: the same)"
    )
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--rate", type=float, default=40, help="requests a second")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--no-full-disk", action="store_true", help="leave out the fault that needs `unshare`"
    )
    args = parser.parse_args()
    if args.seconds < LEAST_SECONDS or args.rate <= 0:
        parser.error(f"give at least {LEAST_SECONDS} seconds, and a rate above 0")
    binary = args.binary or built_binary()
    if not args.no_full_disk:
        audit_disk.enter_own_mounts()
    prepare_process()
    # A record is under 3 KB, and a segment is on the disk twice after a rename.
    megabytes = 32 + round(args.seconds * args.rate * 0.006)
    with (
        rig_for(binary, args.mock_binary) as rig,
        nullcontext() if args.no_full_disk else audit_disk.mounted(rig.folder / "audit", megabytes),
    ):
        sys.exit(not asyncio.run(soak(rig, args)))


if __name__ == "__main__":
    main()
