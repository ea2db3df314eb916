"""Drives vLLM's own attention layer, metadata builder and forward context, without an engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

DEVICE = torch.device(current_platform.device_type)


class Request(NamedTuple):
    context: int
    """Tokens that earlier steps stored."""
    new: int

    @property
    def length(self) -> int:
        return self.context + self.new


def shuffled_table(requests: Sequence[Request], page_size: int) -> torch.Tensor:
    """Page 0 is vLLM's null block, and is left out."""
    width = -(-max(request.length for request in requests) // page_size)
    pages = torch.randperm(len(requests) * width, generator=torch.Generator().manual_seed(0))
    return (pages + 1).view(len(requests), width).int()


def slots_of(pages: torch.Tensor, positions: torch.Tensor, page_size: int) -> torch.Tensor:
    return pages[positions // page_size].long() * page_size + positions % page_size


def describe(
    requests: Sequence[Request], table: torch.Tensor, page_size: int
) -> CommonAttentionMetadata:
    starts = torch.tensor([0] + [request.new for request in requests]).cumsum(0).int()
    lengths = torch.tensor([request.length for request in requests]).int()
    slots = [
        slots_of(pages, torch.arange(request.context, request.length), page_size)
        for pages, request in zip(table, requests, strict=True)
    ]
    return CommonAttentionMetadata(
        query_start_loc=starts.to(DEVICE),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(DEVICE, copy=True),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(requests),
        num_actual_tokens=int(starts[-1]),
        max_query_len=max(request.new for request in requests),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table.to(DEVICE),
        slot_mapping=torch.cat(slots).to(DEVICE),
    )


class Layer:
    """Unless `attn_backend` says otherwise, vLLM chooses the backend."""

    def __init__(self, config: Any, table: torch.Tensor, page_size: int, **attention: Any) -> None:
        self.config, self.table, self.page_size = config, table, page_size
        layers = config.compilation_config.static_forward_context
        # An index past the first two, which a preset leaves uncompressed.
        attention = {"prefix": f"rig{len(layers)}.layers.2.attn"} | attention
        self.name = attention["prefix"]
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            with DEVICE:
                self.attention: Any = Attention(cache_config=config.cache_config, **attention)
            backend = self.attention.get_attn_backend()
            spec = backend.customize_spec(self._spec())
            self.builder = backend.get_builder_cls()(spec, [self.name], config, DEVICE)
        shape = (table.numel() + 1, page_size, spec.num_kv_heads, spec.state_content_size_bytes)
        self.pages = torch.zeros(shape, dtype=torch.uint8, device=DEVICE)
        self.attention.kv_cache = self.pages.view(spec.dtype).transpose(1, 2)

    def _spec(self) -> AttentionSpec:
        return AttentionSpec(
            block_size=self.page_size,
            num_kv_heads=self.attention.num_kv_heads,
            head_size=self.attention.head_size,
            dtype=self.attention.kv_cache_torch_dtype,
            kv_quant_mode=get_kv_quant_mode(self.attention.kv_cache_dtype),
        )

    def store(self, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
        layer = self.attention
        layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, slots.to(DEVICE))

    def store_context(self, request: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        positions = torch.arange(len(keys))
        self.store(keys, values, slots_of(self.table[request], positions, self.page_size))

    def run(self, metadata: Any, slots: torch.Tensor, *qkv: torch.Tensor | None) -> torch.Tensor:
        """Stores and attends, as a model does. Tensors are [tokens, heads, head_dim]."""
        with set_forward_context(metadata, self.config, slot_mapping={self.name: slots}):
            out: torch.Tensor = self.attention(*qkv)
        return out.view(len(out), -1, self.attention.head_size)

    def step(self, step: CommonAttentionMetadata, *qkv: torch.Tensor | None) -> torch.Tensor:
        return self.run(self.builder.build(0, step), step.slot_mapping, *qkv)
