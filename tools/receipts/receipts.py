"""Runs tests and builds, keeps their receipts in specs/receipts and regenerates the matrices."""

import argparse
import dataclasses
import json
import os
import platform
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.receipts.matrices import render_matrices
from tools.receipts.receipt import RECEIPTS, VLLM_RECEIPTS, Receipt, Result, Sources, VllmReceipt
from tools.receipts.reports import gpu_of, read_audit, read_bundle, read_gtest
from tools.receipts.vllm_runs import LEVELS, PLUGIN, read_pytest

_SUITES = ("tests/backend", "tests/parity")
_BUNDLE = "dist/gpu"
# Written with a bundle and carried back with its results, which may arrive after further edits.
_STAMP = "sources.json"


class Workspace:
    def __init__(self, root: Path, output_base: str | None) -> None:
        self._root = root
        self._startup = [f"--output_base={output_base}"] if output_base else []

    def _bazel(self, *args: str) -> str:
        command = [str(self._root / "tools/bazel"), *self._startup, *args]
        return subprocess.check_output(command, cwd=self._root, text=True)

    def _sources(self, target: str, backend: str) -> Sources:
        # The library links both back ends, but a call runs only one.
        other = "src/cuda/" if backend == "cpu" else "src/cpu/"
        labels = self._bazel("query", f"kind('source file', deps({target}))").split()
        paths = (label[2:].replace(":", "/").lstrip("/") for label in labels if label[:2] == "//")
        return Sources.of(self._root, sorted(path for path in paths if not path.startswith(other)))

    def _keep(
        self,
        name: str,
        target: str,
        backend: str,
        sources: Sources,
        run: Callable[[], list[Result]],
    ) -> None:
        path = self._root / RECEIPTS / f"{name}.json"
        path.unlink(missing_ok=True)  # A failure must not leave an earlier pass standing.
        if results := run():
            Receipt(target, backend, results, sources).write(path)
            print(f"wrote {path}")

    def _test_on_cpu(self, suite: str) -> list[Result]:
        self._bazel("test", "--test_sharding_strategy=disabled", f"//{suite}:cpu_test")
        report = Path(self._bazel("info", "bazel-testlogs").strip(), suite, "cpu_test/test.xml")
        models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return [read_gtest(report, platform.machine(), models[0])]

    def cpu(self) -> None:
        for suite in _SUITES:
            target, run = f"//{suite}:cpu_test", partial(self._test_on_cpu, suite)
            self._keep(f"{Path(suite).name}-cpu", target, "cpu", self._sources(target, "cpu"), run)

    def fat(self) -> None:
        def audit() -> list[Result]:
            return read_audit(
                self._bazel("run", "--config=fat", "//tools/fat_audit", "--", "--json")
            )

        self._keep("fat", "//src/cuda", "cuda", self._sources("//src/cuda", "cuda"), audit)

    def bundle(self) -> None:
        stamp = {s: dataclasses.asdict(self._sources(f"//{s}:cuda_test", "cuda")) for s in _SUITES}
        self._bazel("run", "//tools/gpu_bundle", "--", f"--out={_BUNDLE}", *self._startup)
        results = self._root / _BUNDLE / "results"
        results.mkdir()
        (results / _STAMP).write_text(json.dumps(stamp))
        print(f"On a GPU machine: cd {_BUNDLE} && ./run. Then pass its results/ as --gpu-results")

    def gpu(self) -> None:
        self.bundle()
        # Its verdicts are read from its summary.
        subprocess.run(["./run"], cwd=self._root / _BUNDLE, check=False)
        self.import_gpu(self._root / _BUNDLE / "results")

    def import_gpu(self, results: Path) -> None:
        if not (results / _STAMP).exists():
            raise ValueError(f"{results} has no {_STAMP}: it is not from the `bundle` step")
        architecture, _ = gpu_of(results)
        for suite, sources in json.loads((results / _STAMP).read_text()).items():
            name, read = Path(suite).name, partial(read_bundle, results, f"{suite}/cuda_test")
            target = f"//{suite}:cuda_test"
            self._keep(f"{name}-{architecture}", target, "cuda", Sources(**sources), read)

    def import_vllm(self, reports: list[Path]) -> None:
        """Replaces the receipt of each vLLM version and back end that the reports ran on."""
        plugin, runs = self._root / PLUGIN, defaultdict(list)
        for report in reports:
            for test in read_pytest(report, plugin):
                runs[test.version, test.backend].append(test)
        sources = Sources.of(self._root, sorted(f"{PLUGIN}/{f.name}" for f in plugin.glob("*.py")))
        for (version, backend), tests in runs.items():
            shown = (pair for test in tests for pair in test.features.items())
            features = dict(sorted(shown, key=lambda pair: (pair[0], LEVELS.index(pair[1]))))
            path = self._root / VLLM_RECEIPTS / f"{backend}-{version}.json"
            receipt = VllmReceipt(version, backend, tests[0].device, len(tests), features, sources)
            receipt.write(path)
            print(f"wrote {path}")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="receipts", description=__doc__)
    parser.add_argument(
        "steps",
        nargs="*",
        choices=["cpu", "fat", "gpu", "bundle"],
        help="cpu and gpu run the tests here, fat audits the fat build, and bundle prepares "
        f"{_BUNDLE} for a GPU elsewhere (default: cpu fat)",
    )
    parser.add_argument("--gpu-results", metavar="DIR", help="a bundle's results folder to read")
    parser.add_argument(
        "--vllm-reports",
        metavar="XML",
        nargs="+",
        help="JUnit reports of tests/python/vllm to read",
    )
    parser.add_argument("--output_base", help="Bazel's --output_base, if you use your own")
    args = parser.parse_args(argv)
    root = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
    workspace = Workspace(root, args.output_base)
    try:
        here = Path(os.environ["BUILD_WORKING_DIRECTORY"])
        if args.gpu_results:
            workspace.import_gpu(here / args.gpu_results)
        if args.vllm_reports:
            workspace.import_vllm([here / report for report in args.vllm_reports])
        for step in args.steps or ([] if args.gpu_results or args.vllm_reports else ["cpu", "fat"]):
            getattr(workspace, step)()
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        print(f"receipts: {error}", file=sys.stderr)
        return 1
    finally:
        for path, text in render_matrices(root).items():
            (root / path).write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
