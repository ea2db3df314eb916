"""Audits the device code of the fat build: tools/bazel run --config=fat //tools/fat_audit"""

import argparse
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

from tools.fat_audit.audit import SIZE_BUDGET_BYTES, Report, audit, is_hot
from tools.fat_audit.cuobjdump import read_kernels


def print_table(report: Report) -> None:
    print("arch     kernels  hot  most registers  most static shared bytes")
    for name, arch in report.architectures.items():
        hot = sum(map(is_hot, arch.kernels))
        registers = max((kernel.registers for kernel in arch.kernels), default=0)
        shared = max((kernel.shared_bytes for kernel in arch.kernels), default=0)
        print(f"{name:8} {len(arch.kernels):7} {hot:4} {registers:15} {shared:25}")
    print(f"size: {report.size_bytes / 1e6:.1f} MB of {SIZE_BUDGET_BYTES / 1e6:.0f} MB")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fat_audit", description=__doc__)
    parser.add_argument("library", type=Path, help="the binary to audit; Bazel supplies it")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    args = parser.parse_args(argv)
    try:
        report = audit(read_kernels(args.library), args.library.stat().st_size)
    except subprocess.CalledProcessError:
        print(f"fat_audit: cuobjdump cannot read {args.library}", file=sys.stderr)
        return 2

    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        print_table(report)
    for problem in report.problems:
        print(f"error: {problem}", file=sys.stderr)
    for name, arch in report.architectures.items():
        for problem in arch.problems:
            print(f"error: {name}: {problem}", file=sys.stderr)
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
