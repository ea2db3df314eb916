"""Compares vLLM on kvfold with stock vLLM on a GPU. Each result is one line of JSON."""

import argparse
import json
import os

from kvfold.vllm import formats, register
from tools.vllm_bench.models import LOOPBACK_ONLY
from tools.vllm_bench.unbuilt import stand_in_for_extensions


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.vllm_bench", description=__doc__)
    parser.add_argument("--unbuilt", action="store_true", help="vLLM is a bare source tree")
    commands = parser.add_subparsers(dest="command", required=True)
    step = commands.add_parser("steps", help="compare and time the two attention backends")
    step.add_argument("--presets", nargs="+", choices=formats.PRESETS, default=formats.PRESETS)
    whole = commands.add_parser("engine", help="time an engine; set KVFOLD_VLLM=0 for stock")
    whole.add_argument("--kv-cache-dtype", default="auto")
    whole.add_argument("--attention-backend")
    drafts = commands.add_parser("drafts", help="check speculative decoding under full graphs")
    drafts.add_argument("--kv-cache-dtype", default="turboquant_k8v4")
    args = parser.parse_args()

    os.environ.update(LOOPBACK_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    if args.unbuilt:
        stand_in_for_extensions()
    register()
    from tools.vllm_bench import engine, steps

    if args.command == "steps":
        for result in steps.measure(args.presets):
            print(json.dumps(result), flush=True)
    elif args.command == "drafts":
        print(json.dumps(engine.compare_drafts(args.kv_cache_dtype)))
    else:
        print(json.dumps(engine.measure(args.kv_cache_dtype, args.attention_backend)))


if __name__ == "__main__":
    main()
