"""Turns vLLM's description of a step into a Batch, without reading the device."""

from collections import Counter
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

import kvfold
from kvfold.vllm.attention import KvfoldImpl, is_served
from kvfold.vllm.batch import Batch
from kvfold.vllm.context_parallel import ShardLengths

_logger = init_logger(f"vllm.{__name__}")


def device_name() -> str:
    on_cpu = current_platform.is_cpu()
    return kvfold.device_name("cpu" if on_cpu else f"cuda:{torch.cuda.current_device()}")


class KvfoldBuilder(AttentionMetadataBuilder[Batch]):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        _check_sharing(layers)
        _announce([layer.impl for layer in layers.values() if is_served(layer)])
        sharded = layers[layer_names[0]].impl.dcp_world_size > 1
        self._shard_lengths = ShardLengths(vllm_config, device) if sharded else None
        self.supports_draft_decode_metadata_update = not sharded

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        step = common_attn_metadata
        if not isinstance(step.causal, bool):
            raise NotImplementedError("kvfold cannot mix causal and other requests in one batch")
        batch = Batch(
            num_actual_tokens=step.num_actual_tokens,
            block_table=step.block_table_tensor[: step.num_reqs],
            seq_lens=step.seq_lens[: step.num_reqs],
            query_starts=None if self._only_decodes(step) else step.query_start_loc,
            causal=step.causal,
        )
        if self._shard_lengths is not None:
            batch.query_lens, batch.local_context_lens = self._shard_lengths.update(step)
        return batch

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """There is nothing to derive: the kernels read the lengths that the drafter advances."""

    def _only_decodes(self, step: CommonAttentionMetadata) -> bool:
        """Whether this step, and any replay of it, can do without the prefill kernel's launch."""
        config = self.vllm_config
        return bool(
            step.max_query_len == 1
            and step.num_actual_tokens == step.num_reqs
            and config.speculative_config is None
            and config.compilation_config.cudagraph_mode != CUDAGraphMode.FULL
        )


def _check_sharing(layers: dict[str, Any]) -> None:
    for name, layer in layers.items():
        owner = getattr(layer, "kv_sharing_target_layer_name", None)
        if owner and is_served(layer) != is_served(layers[owner]):
            raise ValueError(
                f"{name} reads the cache of {owner}, but only one of them runs on kvfold. "
                "Pass --attention-backend KVFOLD"
            )


def _announce(impls: list[KvfoldImpl]) -> None:
    counts = Counter(impl.kv_cache_dtype for impl in impls)
    layers = ", ".join(f"{count} {dtype}" for dtype, count in counts.most_common())
    _logger.info_once("kvfold runs the attention of %s layers on %s.", layers, device_name())
