"""Runs upstream's own code on seeded inputs and writes what it produced."""

import argparse
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from tools.oracle import ggml_goldens, golden, vllm_goldens
from tools.oracle.inputs import Tensors
from tools.oracle.vllm_kernels import Vllm


def _write_all(
    folder: Path,
    upstream: str,
    recipes: Mapping[str, Callable[[], Tensors]],
    provenance: Mapping[str, object],
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, recipe in recipes.items():
        try:
            golden.write(folder, upstream, name, recipe(), provenance)
        except Exception:  # One kernel that fails must not lose the other goldens.
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise ValueError(f"upstream failed on {', '.join(failed)}")


def _ggml(args: argparse.Namespace) -> None:
    ggml = ggml_goldens.Ggml(args.library)
    _write_all(args.out, "ggml", ggml_goldens.recipes(ggml), ggml.provenance)


def _vllm(args: argparse.Namespace) -> None:
    vllm = Vllm(args.tree)
    _write_all(args.out, "vllm", vllm_goldens.recipes(vllm), vllm.provenance)


def _live(args: argparse.Namespace) -> None:
    vllm = Vllm(args.tree)
    with tempfile.TemporaryDirectory() as folder:
        recipes = vllm_goldens.live_recipes(vllm, args.vectors)
        _write_all(Path(folder), "vllm", recipes, vllm.provenance)
        command = [args.test.resolve(), "--gtest_filter=*StoreParity*"]
        subprocess.run(command, env=os.environ | {"KVFOLD_GOLDENS": folder}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m tools.oracle", description=__doc__)
    commands = parser.add_subparsers(required=True)
    ggml = commands.add_parser("ggml", help="write the llama.cpp fork's goldens")
    vllm = commands.add_parser("vllm", help="write vLLM's goldens, on a GPU")
    live = commands.add_parser("live", help="compare a large store with vLLM's, on a GPU")
    ggml.add_argument("library", type=Path, help="libggml-base.so, built at the pin")
    for command in (vllm, live):
        command.add_argument("tree", type=Path, help="vLLM's source tree at the pin")
    for command in (ggml, vllm):
        command.add_argument("--out", type=Path, default=Path("tests/goldens"))
    live.add_argument("test", type=Path, help="the built //tests/parity:cuda_test")
    live.add_argument("--vectors", type=int, default=2**20, help="keys, and values, per format")
    ggml.set_defaults(run=_ggml)
    vllm.set_defaults(run=_vllm)
    live.set_defaults(run=_live)

    args = parser.parse_args()
    try:
        args.run(args)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"oracle: {error}")


if __name__ == "__main__":
    main()
