"""The host time of Python's calls beside C's, on a cache of one token."""

import argparse
import subprocess
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

import kvfold

_CALLS, _ROUNDS = 200, 51


def _microseconds(call: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(_ROUNDS):
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        times.append((time.perf_counter() - start) / _CALLS * 1e6)
    return median(times)


def _calls(device: str, convert: Callable[[torch.Tensor], Any]) -> dict[str, Callable[[], object]]:
    cache = kvfold.PagedCache(
        "turboquant_4bit_nc", num_pages=1, page_size=16, num_kv_heads=1, head_dim=128, device=device
    )
    token, q, out = (convert(torch.zeros(1, n, 128, device=device).half()) for n in (1, 4, 4))
    slots, table, length = (
        convert(torch.tensor(x, device=device).int()) for x in ([0], [[0]], [1])
    )
    return {
        "store": lambda: cache.store(token, token, slots),
        "attend into out": lambda: cache.attend(q, table, length, out=out),
        "attend into a new array": lambda: cache.attend(q, table, length),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("c_call", help="the program built from c_call.c")
    parser.add_argument("device", choices=["cpu", "cuda"])
    options = parser.parse_args()
    lines = subprocess.check_output([options.c_call, options.device], text=True).splitlines()
    c_store, c_attend = (median(map(float, line.split())) for line in lines)
    kinds: dict[str, Callable[[torch.Tensor], Any]] = {"torch": torch.as_tensor}
    if options.device == "cpu":
        kinds["NumPy"] = torch.Tensor.numpy
    for kind, convert in kinds.items():
        for name, call in _calls(options.device, convert).items():
            c = c_store if name == "store" else c_attend
            python = _microseconds(call, options.device)
            print(f"{kind:6}{name:24} C {c:5.1f} µs, Python {python:5.1f}, {python - c:+.1f}")


if __name__ == "__main__":
    main()
