"""Times kvfold's CPU attention beside torch's SDPA and ggml's flash attention, in one run.

The contenders take turns for several rounds. A figure is the least of the rounds' medians.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from tools.peers.ggml import Ggml, InitParams

Times = Iterator[tuple[str, float]]  # A contender's name, and its seconds per call.


@dataclass(frozen=True)
class Problem:
    query_heads: int
    kv_heads: int
    head_dim: int
    context: int
    queries: int
    threads: int
    seconds: float

    def median(self, call: Callable[[], object]) -> float:
        """Samples for self.seconds. A first call that is shorter than that only warms up."""
        samples: list[float] = []
        while sum(samples) < self.seconds:
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
        return statistics.median(samples[1:] or samples)

    def random_queries(self) -> torch.Tensor:
        return torch.randn(1, self.query_heads, self.queries, self.head_dim)

    def random_cache(self) -> torch.Tensor:
        return torch.randn(1, self.kv_heads, self.context, self.head_dim)


def time_kvfold(problem: Problem, command: Path, formats: str) -> Times:
    options = {
        "device": "cpu",
        "shape": f"{problem.query_heads}/{problem.kv_heads}/{problem.head_dim}",
        "size": f"1x{problem.context}:{problem.queries}",
        "format": formats,
        "threads": problem.threads,
        "seconds": problem.seconds,
    }
    arguments = [f"--{name}={value}" for name, value in options.items()]
    result = subprocess.run(
        [command, "bench", "--json", "--no-baseline", *arguments], capture_output=True, text=True
    )
    if result.returncode != 0:
        sys.exit(f"{command} failed: {result.stderr}")
    for row in json.loads(result.stdout)["rows"]:
        yield f"kvfold {row['format']}", row["time_us"] * 1e-6


def time_torch(problem: Problem, dtype: str) -> Times:
    """A mask that is not square would slow SDPA down, so then it attends to every key."""
    q, k, v = (
        x.to(getattr(torch, dtype))
        for x in (problem.random_queries(), problem.random_cache(), problem.random_cache())
    )
    sdpa = torch.nn.functional.scaled_dot_product_attention
    name = f"torch {dtype}"
    is_causal = problem.queries == problem.context
    yield name, problem.median(lambda: sdpa(q, k, v, is_causal=is_causal, enable_gqa=True))
    if not is_causal:
        # With a group's heads as more queries, it reads each key once.
        grouped = q.view(1, problem.kv_heads, -1, problem.head_dim)
        yield name, problem.median(lambda: sdpa(grouped, k, v))


class CpuGgml(Ggml):
    def _tensor(self, context: int, type_name: str, values: torch.Tensor) -> int:
        kind = self._type(type_name)
        tensor = self._call("new_tensor_4d", context, kind, *reversed(values.shape))
        rows, dim = values[..., 0].numel(), values.shape[-1]
        data = self._call("get_data", tensor)
        self._call("quantize_chunk", kind, values.data_ptr(), data, 0, rows, dim, 0)
        return tensor

    def time(self, problem: Problem, type_name: str) -> Times:
        """It gets no mask, and turbo types skip the rotations that llama.cpp adds around it."""
        q, cache = problem.random_queries(), problem.random_cache()
        size = 4 * q.nbytes + 2 * cache.nbytes + (1 << 28)
        context = self._call("init", InitParams(size, None, False))
        inputs = [self._tensor(context, "f32", q)]
        inputs += [self._tensor(context, type_name, cache) for _ in "kv"]
        scalars = map(ctypes.c_float, (problem.head_dim**-0.5, 0, 0))
        out = self._call("flash_attn_ext", context, *inputs, 0, *scalars)
        graph = self._call("new_graph", context)
        self._call("build_forward_expand", graph, out)
        backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", backend, problem.threads)

        def compute() -> None:
            if ctypes.c_int(self._call("backend_graph_compute", backend, graph)).value != 0:
                sys.exit(f"ggml could not attend to {type_name}")

        yield f"ggml {type_name}", problem.median(compute)
        self._call("backend_free", backend)
        self._call("free", context)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--kvfold", type=Path, required=True, help="the kvfold command")
    parser.add_argument("--ggml", type=Path, help="your build of libggml-cpu.so")
    parser.add_argument("--format", default="presets", help="as in kvfold bench")
    parser.add_argument(
        "--ggml-types",
        nargs="+",
        default=["f16"],
        choices=["f16", "bf16", "q8_0", "q4_0", "turbo2", "turbo3", "turbo4"],
        help="the turbo types need the TurboQuant fork",
    )
    parser.add_argument(
        "--torch-types",
        nargs="+",
        default=["bfloat16", "float32"],
        choices=["bfloat16", "float16", "float32"],
        help="of the queries, keys and values",
    )
    parser.add_argument(
        "--shape",
        type=int,
        nargs=3,
        default=[32, 8, 128],
        metavar=("QUERY_HEADS", "KV_HEADS", "HEAD_DIM"),
        help="of one layer",
    )
    parser.add_argument("--context", type=int, default=32768, help="tokens, queries included")
    parser.add_argument("--queries", type=int, default=1, help="1 is decode")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for all")
    parser.add_argument("--seconds", type=float, default=0.5, help="of samples in each round")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    arguments = parser.parse_args()
    for path in (arguments.kvfold, arguments.ggml):
        if path is not None and not path.is_file():
            parser.error(f"{path} is not a file")
    if min(arguments.seconds, arguments.rounds, arguments.threads) <= 0:
        parser.error("--seconds, --rounds and --threads must be positive")
    return arguments


def main() -> None:
    args = parse_arguments()
    query_heads, kv_heads, head_dim = args.shape
    problem = Problem(
        query_heads, kv_heads, head_dim, args.context, args.queries, args.threads, args.seconds
    )
    torch.set_num_threads(problem.threads)
    ggml = CpuGgml(args.ggml) if args.ggml else None

    def one_round() -> Times:
        yield from time_kvfold(problem, args.kvfold.resolve(), args.format)
        for dtype in args.torch_types:
            yield from time_torch(problem, dtype)
        if ggml is not None:
            for type_name in args.ggml_types:
                yield from ggml.time(problem, type_name)

    best: dict[str, float] = {}
    for index in range(args.rounds):
        print(f"round {index + 1} of {args.rounds}", file=sys.stderr)
        for name, seconds in one_round():
            best[name] = min(seconds, best.get(name, seconds))

    peers = [name for name in best if not name.startswith("kvfold")]
    print(f"{problem}, torch {torch.__version__}")
    print(f"{'':28}{'ms':>10}" + "".join(f"{'vs ' + peer:>20}" for peer in peers))
    for name, seconds in best.items():
        ratios = [] if name in peers else [best[peer] / seconds for peer in peers]
        print(f"{name:28}{seconds * 1e3:10.3f}" + "".join(f"{x:19.2f}x" for x in ratios))


if __name__ == "__main__":
    main()
