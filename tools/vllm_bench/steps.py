"""Compares kvfold's backend with stock TurboQuant on the same steps, and times both."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import EngineArgs
from vllm.v1.attention.backends.turboquant_attn import TurboQuantAttentionBackend
from vllm.v1.worker.workspace import init_workspace_manager

from kvfold.vllm.backend import KvfoldBackend
from tools.vllm_bench.models import LLAMA_3_8B, weightless
from tools.vllm_bench.rig import DEVICE, Layer, Request, describe, shuffled_table

_BACKENDS = {"stock": TurboQuantAttentionBackend, "kvfold": KvfoldBackend}
_HEADS, _KV_HEADS, _DIM, _PAGE_SIZE = 32, 8, 128, 32
_SHAPE = {"num_heads": _HEADS, "num_kv_heads": _KV_HEADS, "head_size": _DIM, "scale": _DIM**-0.5}
# A step goes through layers whose caches add up to this, so that L2 is cold.
_COLD_BYTES = 250 << 20

# Stock wants the decodes first.
_COMPARED = {
    "decode": Request(8191, 1),
    "short decode": Request(1000, 1),
    "draft tokens": Request(4000, 4),
    "continued prompt": Request(3000, 700),
    "first chunk": Request(0, 500),
}
_TIMED = {
    "decode 32x8k": [Request(8191, 1)] * 32,
    "decode 1x32k": [Request(32767, 1)],
    "4 draft tokens 32x8k": [Request(8188, 4)] * 32,
    "31 decodes and 2048 over 8k": [Request(8191, 1)] * 31 + [Request(6144, 2048)],
}


def _vectors(tokens: int, heads: int) -> torch.Tensor:
    return torch.randn(tokens, heads, _DIM, dtype=torch.bfloat16, device=DEVICE)


def _inputs(tokens: int) -> tuple[torch.Tensor, ...]:
    """Slices of one tensor, as a fused projection gives them."""
    return tuple(_vectors(tokens, _HEADS + 2 * _KV_HEADS).split([_HEADS, _KV_HEADS, _KV_HEADS], 1))


def _filled(config: Any, backend: type, requests: list[Request]) -> Layer:
    torch.manual_seed(0)
    table = shuffled_table(requests, _PAGE_SIZE)
    layer = Layer(config, table, _PAGE_SIZE, attn_backend=backend, **_SHAPE)
    for index, (context, _) in enumerate(requests):
        layer.store_context(index, _vectors(context, _KV_HEADS), _vectors(context, _KV_HEADS))
    return layer


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def compare(config: Any) -> dict[str, float]:
    requests = list(_COMPARED.values())
    stock, ours = (_filled(config, backend, requests) for backend in _BACKENDS.values())
    step = describe(requests, stock.table, _PAGE_SIZE)
    inputs = _inputs(step.num_actual_tokens)
    sizes = [request.new for request in requests]
    outputs = [layer.step(step, *inputs).split(sizes) for layer in (ours, stock)]
    distances = {name: _distance(*pair) for name, *pair in zip(_COMPARED, *outputs, strict=True)}
    written = stock.pages.bool().any(-1)
    return distances | {
        "differing bytes": float((ours.pages != stock.pages)[written].float().mean())
    }


def _microseconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)


def _check_manners(layer: Layer, step: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    """A step never waits for the GPU, and takes no more memory than the one that vLLM profiles."""
    peaks = []
    for build in (lambda: None, lambda: layer.builder.build(0, step)):
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("error")
        layer.run(build(), step.slot_mapping, *inputs)
        torch.cuda.set_sync_debug_mode("default")
        peaks.append(torch.cuda.max_memory_allocated())
    profiled, real = peaks
    assert real <= profiled, f"A step took {real - profiled} bytes more than was profiled."


def check_and_time(config: Any, backend: type, requests: list[Request]) -> dict[str, float]:
    layers = [_filled(config, backend, requests)]
    while len(layers) < 4 or len(layers) * layers[0].pages.nbytes < _COLD_BYTES:
        layers.append(_filled(config, backend, requests))
    step = describe(requests, layers[0].table, _PAGE_SIZE)
    inputs = _inputs(step.num_actual_tokens)

    def run() -> list[torch.Tensor]:
        metadata = layers[0].builder.build(0, step)
        return [layer.run(metadata, step.slot_mapping, *inputs) for layer in layers]

    expected = run()
    if backend is KvfoldBackend:
        _check_manners(layers[0], step, inputs)
    result = {"eager": _microseconds(run) / len(layers)}
    # Stock reads the lengths of anything but decodes on the host, so a graph would freeze them.
    if backend is KvfoldBackend or step.max_query_len == 1:
        lengths, graph = step.seq_lens.clone(), torch.cuda.CUDAGraph()
        step.seq_lens.copy_(step.query_start_loc.diff())
        with torch.cuda.graph(graph):
            replayed = run()
        step.seq_lens.copy_(lengths)
        result["graph"] = _microseconds(graph.replay) / len(layers)
        torch.testing.assert_close(replayed, expected, rtol=0, atol=0)
    config.compilation_config.static_forward_context.clear()
    return result


def prepare(preset: str) -> Any:
    init_workspace_manager(DEVICE)
    arguments = weightless(LLAMA_3_8B)
    arguments.update(kv_cache_dtype=preset, max_model_len=32768, max_num_seqs=32)
    return EngineArgs(**arguments).create_engine_config()


def measure(presets: list[str]) -> Iterator[dict[str, Any]]:
    for preset in presets:
        config = prepare(preset)
        yield {"preset": preset, "distance from stock": compare(config)}
        for case, requests in _TIMED.items():
            times = {
                name: check_and_time(config, backend, requests)
                for name, backend in _BACKENDS.items()
            }
            yield {"preset": preset, "case": case, "microseconds per layer": times}
