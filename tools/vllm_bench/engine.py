"""Whole engines with dummy weights."""

import itertools
import statistics
import time
from collections import Counter
from typing import Any

import torch
from vllm import LLM, SamplingParams

from tools.vllm_bench.models import LLAMA_3_8B, weightless

_SEQUENCES, _PROMPT_TOKENS, _NEW_TOKENS = 32, 8192, 96
_COMPILED_OPERATORS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding")


def uncompiled(graphs: str, sequences: int) -> dict[str, Any]:
    """Settings that need neither vLLM's compiled operators nor the torch that it was built for."""
    return {
        "compilation_config": {
            "mode": "NONE",
            "custom_ops": ["none"],
            "cudagraph_mode": graphs,
            "decode_cudagraph_capture_request_sizes": [sequences],
        },
        "kernel_config": {
            "ir_op_priority": {name: ["native"] for name in _COMPILED_OPERATORS},
            "enable_jit_warmup": False,
            "enable_cutedsl_warmup": False,
        },
    }


def measure(cache_dtype: str, backend: str | None) -> dict[str, Any]:
    """Times decoding at Llama 3 8B's shape."""
    llm = LLM(
        **weightless(LLAMA_3_8B),
        kv_cache_dtype=cache_dtype,
        attention_backend=backend,
        max_model_len=_PROMPT_TOKENS + _NEW_TOKENS,
        max_num_seqs=_SEQUENCES,
        max_num_batched_tokens=_PROMPT_TOKENS,
        gpu_memory_utilization=0.85,
        **uncompiled("FULL_DECODE_ONLY", _SEQUENCES),
    )
    engine = llm.llm_engine
    sampling = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True)
    for index, prompt in enumerate(torch.randint(1000, (_SEQUENCES, _PROMPT_TOKENS)).tolist()):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)

    start, full_steps = time.perf_counter(), []
    while engine.has_unfinished_requests():
        if len(engine.step()) == _SEQUENCES:
            full_steps.append(time.perf_counter())
    config: Any = engine.vllm_config
    layers = config.compilation_config.static_forward_context.values()
    return {
        "cache": cache_dtype,
        "layers": Counter(type(layer.impl).__name__ for layer in layers),
        "cache tokens": config.cache_config.num_gpu_blocks * config.cache_config.block_size,
        "seconds for the prompts": full_steps[0] - start,
        "timed steps": len(full_steps) - 1,
        "milliseconds per output token": statistics.median(
            1000 * (after - before) for before, after in itertools.pairwise(full_steps)
        ),
    }


def _randomize(model: torch.nn.Module) -> None:
    """Dummy weights are too small for attention to matter."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(*((0, 0.04) if parameter.dim() > 1 else (1, 0)))


def compare_drafts(cache_dtype: str) -> dict[str, Any]:
    """A small model with draft tokens under full CUDA graphs, against the same with no graphs."""
    model = LLAMA_3_8B | {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 512}
    model |= {"vocab_size": 32, "sliding_window": 128}
    prompts: Any = [{"prompt_token_ids": torch.randint(32, [n]).tolist()} for n in (300, 9, 70, 41)]
    sampling = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    drafts = {"method": "ngram_gpu", "num_speculative_tokens": 3}

    def run(graphs: str) -> list[int]:
        llm = LLM(
            **weightless(model),
            kv_cache_dtype=cache_dtype,
            speculative_config=drafts | {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
            max_model_len=512,
            max_num_seqs=len(prompts),
            max_num_batched_tokens=128,
            kv_cache_memory_bytes=1 << 28,
            gpu_memory_utilization=0.1,
            **uncompiled(graphs, len(prompts)),
        )
        llm.apply_model(_randomize)
        results = llm.generate(prompts, sampling, use_tqdm=False)
        return [token for result in results for token in result.outputs[0].token_ids]

    eager, graphs = run("NONE"), run("FULL")
    same = sum(a == b for a, b in zip(eager, graphs, strict=True))
    return {"tokens": len(eager), "distinct": len(set(eager)), "the same under graphs": same}
