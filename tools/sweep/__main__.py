"""Times random cases with `kvfold bench`, and ranks them by time over target.

Options that are not listed here, such as --device or --seconds, go to `kvfold bench`.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from typing import Any

from tools.sweep import rankings
from tools.sweep.draw import GROWTH, WORK_WEIGHTS, Layer, draw
from tools.sweep.targets import Row, work_of


def _parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "python3 -m tools.sweep", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--kvfold", required=True, help="the kvfold command")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--before", help="another build of it, to time on the same cases")
    mode.add_argument(
        "--growth", action="store_true", help=f"rank by the cost of {GROWTH} times the context"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--work", nargs="+", choices=WORK_WEIGHTS, default=list(WORK_WEIGHTS))
    parser.add_argument("--cases", type=Path, help="time these lines instead: a ranking will do")
    parser.add_argument("--list", action="store_true", help="only print the cases")
    args, options = parser.parse_known_args()
    if args.count < 1:
        parser.error("--count must be positive")
    if args.growth:
        args.work = [work for work in args.work if work != "store"]
    if not args.work:
        parser.error("a store has no context to grow")
    return args, options


def _rows(kvfold: str, words: str) -> Any:
    return json.loads(subprocess.check_output([kvfold, *words.split(), "--json"]))["rows"]


def _layers(kvfold: str) -> list[Layer]:
    """The command's own models, from the smallest benchmark that has a row for each."""
    words = "bench -m all -f bf16 -s 1x1 --page-size 1 --seconds 0 --device cpu"
    return [Layer(row["model"], *map(int, row["shape"].split("/"))) for row in _rows(kvfold, words)]


def _slot_bytes(kvfold: str) -> dict[str, int]:
    rows = _rows(kvfold, "formats --shape 1/1/128 -f all")
    return {row["format"]: row["bytes_per_token"] for row in rows}


def _bench(kvfold: str, lines: list[str], options: list[str]) -> tuple[list[Row], bool]:
    """The rows with a sound output, and whether all had one. The command names the others."""
    if not any(option.startswith("--seconds") for option in options):
        options = [*options, "--seconds=0.01"]
    run = subprocess.run(
        [kvfold, "bench", "--json", "--no-baseline", "--cases=-", *options],
        input="\n".join(lines),
        stdout=subprocess.PIPE,
        text=True,
    )
    rows = [
        {**row, "options": report["options"], "work": work_of(report["op"], row)}
        for report in map(json.loads, run.stdout.splitlines())
        for row in report["rows"]
        if row["output_ok"]
    ]
    return rows, run.returncode == 0


def main() -> None:
    args, options = _parse_arguments()
    start = time.monotonic()
    slot_bytes = _slot_bytes(args.kvfold)
    if args.cases:
        lines = args.cases.read_text().splitlines()
    else:
        drawn = draw(args.seed, args.work, _layers(args.kvfold), slot_bytes, args.growth)
        lines = list(islice(drawn, args.count))
    if args.list:
        print(*lines, sep="\n")
        return
    rows, sound = _bench(args.kvfold, lines, options)
    before, was_sound = _bench(args.before, lines, options) if args.before else ([], True)
    ranking = (
        rankings.by_growth(rows) if args.growth else rankings.by_target(rows, before, slot_bytes)
    )
    print(*ranking, f"# {len(rows)} cases in {time.monotonic() - start:.0f} s", sep="\n")
    sys.exit(0 if sound and was_sound else 1)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"sweep: {error}")
