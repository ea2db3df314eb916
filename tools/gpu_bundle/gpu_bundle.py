"""Makes a folder that runs the GPU tests on a machine that has a GPU but no Bazel."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

COMMAND = "//:kvfold"

# The default build is last, so that Bazel's output tree is left holding it.
BUILD_FLAGS = {"sm80_ptx": ["--config=sm80_ptx"], "default": []}

_HERE = Path(__file__).parent


def label_path(label: str) -> str:
    """Turns //tests/cuda:store_test into tests/cuda/store_test."""
    return label.removeprefix("//").replace(":", "/").removeprefix("/")


class Bundle:
    """The folder's layout, as run.sh expects it."""

    def __init__(self, root: Path) -> None:
        if root.exists():
            if any(root.iterdir()) and not (root / "tests.txt").exists():
                raise FileExistsError(f"{root} is neither empty nor an earlier bundle")
            shutil.rmtree(root)
        self.root = root
        (root / "runfiles/kvfold").mkdir(parents=True)
        (root / "tests.txt").touch()
        self._copy(_HERE / "run.sh", "run")
        self._copy(_HERE / "guard.sh", "bin/guard")
        self._copy(_HERE / "require_gpu", "bin/require_gpu")

    def add(self, build: str, label: str, bazel_bin: Path) -> None:
        """Adds a program. All builds share one copy of the data; the last one added wins."""
        path = label_path(label)
        self._copy(bazel_bin / path, f"{build}/{path}")
        runfiles = bazel_bin / f"{path}.runfiles/kvfold"
        for file in runfiles.rglob("*"):
            if file.is_file() and file != runfiles / path:
                self._copy(file, f"runfiles/kvfold/{file.relative_to(runfiles)}")
        if label != COMMAND:
            with (self.root / "tests.txt").open("a") as tests:
                print(f"{build}/{path}", file=tests)

    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.root.rglob("*") if file.is_file())

    def _copy(self, source: Path, name: str) -> None:
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        content = source.read_bytes()
        target.write_bytes(content)
        target.chmod(0o755 if os.access(source, os.X_OK) else 0o644)
        if content.startswith(b"\x7fELF"):
            subprocess.run([os.environ["STRIP"], target], check=True)


def make_bundle(root: Path, patterns: list[str], startup_flags: list[str]) -> None:
    workspace = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])

    def bazel(*args: str) -> list[str]:
        command = [str(workspace / "tools/bazel"), *startup_flags, *args]
        return subprocess.check_output(command, cwd=workspace, text=True).splitlines()

    scope = f"set({' '.join(patterns)})"
    gpu_tests = rf"attr(tags, '[\[ ]gpu[,\]]', kind(cc_test, {scope}))"
    labels = bazel("query", f"{gpu_tests} + filter('^{COMMAND}$', {scope})")
    if not labels:
        sys.exit(f"gpu_bundle: no cc_test in {' '.join(patterns)} is tagged gpu")
    bundle = Bundle(root)
    for build, flags in BUILD_FLAGS.items():
        bazel("build", *flags, *labels)
        (bazel_bin,) = bazel("info", "bazel-bin")
        for label in labels:
            bundle.add(build, label, Path(bazel_bin))
    print(f"{root}: {bundle.size_bytes() / 1e6:.1f} MB. Copy it to a GPU machine and start ./run")


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu_bundle", description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        default=["//..."],
        help=f"where to look for tests tagged gpu and for {COMMAND} (default: //...)",
    )
    parser.add_argument("--out", default="dist/gpu", help="the folder (default: %(default)s)")
    parser.add_argument("--output_base", help="Bazel's --output_base, if you use your own")
    args = parser.parse_args()
    root = Path(os.environ["BUILD_WORKING_DIRECTORY"], args.out)
    startup_flags = [f"--output_base={args.output_base}"] if args.output_base else []
    try:
        make_bundle(root, args.patterns, startup_flags)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"gpu_bundle: {error}")


if __name__ == "__main__":
    main()
