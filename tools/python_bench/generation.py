"""Speed and peak memory of `generate` on a GPU: KvfoldCache beside transformers' stock cache.

The model has the shape of Llama 3 8B, and random bf16 weights.
"""

import argparse
import time
from contextlib import nullcontext
from itertools import pairwise
from statistics import mean, median
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from kvfold.transformers import KvfoldCache

_CACHES: dict[str, Any] = {"sdpa": DynamicCache, "kvfold": KvfoldCache}
_WARM_UP_TOKENS = 4
_TURN_TOKENS = 16


class _Clock:
    """A streamer that notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _generate(model: Any, cache: Any, ids: torch.Tensor, tokens: int) -> list[float]:
    clock = _Clock()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        max_new_tokens=tokens,
        streamer=clock,
    )
    return clock.times


@torch.inference_mode()
def _compare(model: Any, options: argparse.Namespace, batch: int) -> None:
    ids = torch.randint(model.config.vocab_size, (1, options.context), device="cuda")
    caches, prompts, steps = {}, {}, {name: list[float]() for name in _CACHES}
    for name, make_cache in _CACHES.items():
        model.set_attn_implementation(name)
        _generate(model, make_cache(config=model.config), ids[:, :512], 2)
        # The other cache is alive too, and must not count.
        others = torch.cuda.memory_allocated() - model.get_memory_footprint()
        torch.cuda.reset_peak_memory_stats()
        caches[name] = cache = make_cache(config=model.config)
        start, first_token = _generate(model, cache, ids, 1)
        cache.batch_repeat_interleave(batch)  # Every row has the same prompt, read only once.
        _continue(model, cache, batch, _WARM_UP_TOKENS)
        prompts[name] = first_token - start, (torch.cuda.max_memory_allocated() - others) / 2**30
    # In turns, because the host's speed drifts by more than the caches differ.
    for _ in range(options.tokens // _TURN_TOKENS):
        for name, cache in caches.items():
            model.set_attn_implementation(name)
            steps[name] += _continue(model, cache, batch, _TURN_TOKENS)
    for name, (seconds, peak) in prompts.items():
        print(
            f"batch {batch:2} {name:6} {batch / mean(steps[name]):6.1f} tokens/s, "
            f"median step {1e3 * median(steps[name]):5.2f} ms, "
            f"peak {peak:5.1f} GiB, one prompt {seconds:5.2f} s"
        )


def _continue(model: Any, cache: Any, batch: int, tokens: int) -> list[float]:
    """The seconds of each step. The first is left out, since it includes generate's set-up."""
    ids = torch.ones(batch, cache.get_seq_length() + 1, dtype=torch.long, device="cuda")
    times = _generate(model, cache, ids, tokens + 1)[1:]
    return [end - start for start, end in pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=256, help="a block is packed once in 128")
    parser.add_argument("--flash", action="store_true", help="choose FlashAttention for stock")
    options = parser.parse_args()
    config = LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=2 * options.context,
        eos_token_id=None,
        pad_token_id=0,
    )
    with torch.device("cuda"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if options.flash else nullcontext():
        for batch in options.batches:
            _compare(model, options, batch)


if __name__ == "__main__":
    main()
