"""Times kvfold's GPU kernels beside cuDNN, FlashAttention-2, FlashInfer, vLLM and llama.cpp."""

import argparse
import json
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import get_args

from tools.peers.gpu import lineup, report
from tools.peers.gpu.cases import Work
from tools.peers.gpu.ours import time_ours
from tools.peers.gpu.workers import time_peers

_PACKAGES = ("torch", "triton", "flashinfer-python", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def _existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m tools.peers.gpu", description=__doc__)
    parser.add_argument("--kvfold", type=_existing, required=True, help="the kvfold command")
    parser.add_argument("--flashinfer", action="store_true", help="time the installed FlashInfer")
    parser.add_argument(
        "--vllm", type=_existing, nargs="+", action="extend", default=[], help="vLLM's source trees"
    )
    parser.add_argument("--ggml", type=_existing, help="the fork's libggml-cuda.so, at the pin")
    works = get_args(Work)
    parser.add_argument("--work", nargs="+", choices=works, default=works, help="default: all")
    parser.add_argument("--json", type=Path, help="also write every attempt to this file")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for one step")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"{args.json.parent} is not a folder")
    if not args.timeout > 0:
        parser.error("--timeout must be positive")
    if len({tree.name for tree in args.vllm}) < len(args.vllm):
        parser.error("--vllm: the folders' names must differ, since they label the rows")
    if not args.vllm and set(args.work) == {"store"}:
        parser.error("only vLLM has a store to compare with: give --vllm")
    return args


def main() -> None:
    args = _parse_arguments()
    entrants = [
        replace(entrant, tasks=tasks)
        for entrant in lineup.entrants(args.flashinfer, args.vllm, args.ggml)
        if (tasks := [task for task in entrant.tasks if task.case.work in args.work])
    ]
    print("compiling the peers", file=sys.stderr)
    timings = time_peers(entrants, args.timeout)
    print("timing kvfold", file=sys.stderr)
    ours = time_ours(args.kvfold, (timing.task for timing in timings), args.timeout)

    summary = report.summarize(timings, ours)
    print(report.table(summary))
    if args.json:
        versions = {
            package.name: package.version
            for package in metadata.distributions()
            if package.name in _PACKAGES
        }
        args.json.write_text(json.dumps({"versions": versions, **summary}, indent=2) + "\n")
    sys.exit(1 if summary["failures"] else 0)


if __name__ == "__main__":
    main()
