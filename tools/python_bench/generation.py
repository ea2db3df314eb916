"""Speed and peak memory of `generate` on a GPU: KvfoldCache beside transformers' stock cache.

The model has the shape of Llama 3 8B, and random bf16 weights.
"""

import argparse
import time
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from kvfold.transformers import KvfoldCache

_WARM_UP_TOKENS = 8


class _Clock:
    """A streamer that notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _generate(
    model: Any, cache: Any, ids: torch.Tensor, tokens: int
) -> list[float]:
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
def _measure(model: Any, cache: Any, options: argparse.Namespace, batch: int) -> str:
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, options.context), device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start, first_token = _generate(model, cache, ids, 1)
    prompt_peak = torch.cuda.max_memory_allocated()
    # Every row gets the same prompt, which is then read only once.
    cache.batch_repeat_interleave(batch)
    ids = torch.cat((ids, ids[:, -1:]), dim=1).repeat(batch, 1)
    torch.cuda.reset_peak_memory_stats()
    times = _generate(model, cache, ids, _WARM_UP_TOKENS + options.tokens)[_WARM_UP_TOKENS:]
    return (
        f"one prompt {first_token - start:5.2f} s, peak {prompt_peak / 2**30:5.1f} GiB; "
        f"decode {batch * options.tokens / (times[-1] - times[0]):6.1f} tokens/s, "
        f"peak {torch.cuda.max_memory_allocated() / 2**30:5.1f} GiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=128, help="128 covers packing one block")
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
    # cuDNN, which torch prefers on Hopper, makes a new plan for every length.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for batch in options.batches:
            for attention, make_cache in (("sdpa", DynamicCache), ("kvfold", KvfoldCache)):
                model.set_attn_implementation(attention)
                _generate(model, make_cache(config=config), torch.ones(1, 512).long().cuda(), 2)
                result = _measure(model, make_cache(config=config), options, batch)
                print(f"batch {batch:2} {attention:6} {result}", flush=True)


if __name__ == "__main__":
    main()
