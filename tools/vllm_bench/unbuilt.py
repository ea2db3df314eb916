"""Lets vLLM's Python tree run on a GPU without its compiled extensions."""

import os
import sys
from types import ModuleType
from typing import Any

import torch

_EXTENSIONS = ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C")
_KERNEL_QUESTIONS = ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8")


def _flash_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **call: Any
) -> torch.Tensor:
    """vLLM's FlashAttention-2 over unpaged sequences, by torch's copy of that kernel."""
    lengths = [call[f"{kind}_{side}"] for kind in ("cu_seqlens", "max_seqlen") for side in "qk"]
    out: torch.Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *lengths, 0.0, call["causal"], False, scale=call["softmax_scale"]
    )[0]
    return out


def stand_in_for_extensions() -> None:
    """Call this before importing vLLM."""
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    sys.modules.update({name: ModuleType(name) for name in _EXTENSIONS})
    for question in _KERNEL_QUESTIONS:
        setattr(torch.ops._C, question, lambda capability: False)
    # A layer looks this up even if it will never call it.
    vars(torch.ops._C).update(silu_and_mul=None)
    # An engine calls this when it stops, and torch 2.11 lacks it.
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)

    from vllm.utils import platform_utils, torch_utils

    # Mapping host memory takes a compiled operator. vLLM then copies instead.
    vars(platform_utils).update(is_uva_available=lambda: False)
    # So does freeing a graph's output early, which only saves memory.
    vars(torch_utils).update(weak_ref_tensor=lambda tensor: tensor)

    from vllm.v1.attention.backends import turboquant_attn
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    vars(turboquant_attn).update(flash_attn_varlen_func=_flash_attention)
    # torch's FlashAttention cannot read pages, so uncompressed layers get vLLM's Triton kernel.
    register_backend(AttentionBackendEnum.FLASH_ATTN, AttentionBackendEnum.TRITON_ATTN.get_path())
