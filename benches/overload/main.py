"""Puts a gateway under more load than its engines can take. Exits with 1 if a figure misses its target."""

import asyncio
import sys
from pathlib import Path

import decode
import measuring
import mirrors
import peer_routers
import replicas
import slow
import teams
import unstreamed
import vllm_overload
from load import undisturbed
from options import Options
from rig import built_binary, parser_for, prepare_process

BENCHMARKS = {
    "decode": decode.run,
    "unstreamed": unstreamed.run,
    "slow": slow.run,
    "replicas": replicas.run,
    "floods": teams.floods,
    "weights": teams.weights,
    "mirrors": mirrors.run,
    "vllm": vllm_overload.run,
    "measuring": measuring.run,
}
NEED_REAL_ENGINES = ("vllm", "measuring")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: those on mocks alone)"
    )
    parser.add_argument(
        "--mock-binary", type=Path, help="the tokenweir that runs the mocks (default: the same)"
    )
    parser.add_argument("--only", nargs="+", default=[], help="the cases with all these words in their name")
    parser.add_argument("--jobs", type=int, default=2, help="cases that run side by side (default: 2)")
    parser.add_argument("--rounds", type=int, default=2, help="where cases repeat (default: 2)")
    args = parser.parse_args()
    if unknown := set(args.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    if min(args.jobs, args.rounds) < 1:
        parser.error("give at least one job and one round")
    prepare_process()
    options = Options(args.binary or built_binary(), args.mock_binary, args.only, args.jobs, args.rounds)
    names = args.names or [name for name in BENCHMARKS if name not in NEED_REAL_ENGINES]
    if {"floods", "weights"} & set(names):
        peer_routers.install("smg")
    misses = disturbed = 0
    for name in names:
        tables, is_valid = asyncio.run(undisturbed(BENCHMARKS[name](options)))
        disturbed += not is_valid
        for table in tables:
            table.print()
            misses += table.misses
    print(f"\n{misses} figures missed their targets, and {disturbed} benchmarks were disturbed")
    sys.exit(misses + disturbed > 0)


if __name__ == "__main__":
    main()
