"""One layer's store and attend."""

import os
from functools import cached_property
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
from vllm.v1.attention.backend import AttentionImpl

import kvfold
from kvfold.vllm import context_parallel, formats, protection
from kvfold.vllm.batch import Batch

# Wider heads have no prefill kernel, and the decode kernel is slow over a long exact tail.
_WIDEST_EXACT_HEAD = 256


class KvfoldImpl(AttentionImpl[Batch]):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self._config = get_current_vllm_config()
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.sliding_window, self.sinks = sliding_window, sinks
        self.logits_soft_cap = logits_soft_cap or None
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        half = self._config.model_config.dtype == torch.float16
        self._plain_dtype = "float16" if half else "bfloat16"
        self.kv_cache_dtype = self._plain_dtype if kv_cache_dtype == "auto" else kv_cache_dtype
        self.unprotected: tuple[Any, torch.nn.Module] | None = None
        """The layer and the module that feeds it, until their weights have been examined."""
        self.guard: protection.Guard | None = None
        # A view lives as long as vLLM's tensor, so it never holds memory that vLLM has let go.
        self._views = WeakIdKeyDictionary()

        if self.dcp_world_size > 1 and (sliding_window or alibi_slopes is not None):
            raise NotImplementedError(
                "kvfold has no decode context parallelism for sliding windows or ALiBi"
            )
        if self.dcp_world_size > 1 and kv_sharing_target_layer_name:
            raise NotImplementedError("kvfold has no decode context parallelism for shared caches")
        if current_platform.is_cpu():
            kvfold.set_threads(torch.get_num_threads())

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self.examine_weights()

    def examine_weights(self) -> None:
        """Only the first weights count: by a reload, pages and graphs depend on the outcome."""
        if self.unprotected is None:
            return
        (layer, parent), self.unprotected = self.unprotected, None
        exempt = self.kv_cache_dtype in formats.PLAIN or layer.kv_sharing_target_layer_name
        if not exempt and os.environ.get("KVFOLD_VLLM_PROTECT") != "0":
            choices = formats.wider(self.kv_cache_dtype, self._plain_dtype)
            self.guard = protection.Guard(choices, layer, parent, self._config)
            self.follow_guard(layer)

    def follow_guard(self, layer: Any) -> None:
        """Call this before vLLM asks the layer for the size of its pages."""
        assert self.guard is not None
        dtype = self.guard.choice.cache_dtype
        if dtype != self.kv_cache_dtype:
            self.kv_cache_dtype = layer.kv_cache_dtype = dtype
            layer.kv_cache_torch_dtype = STR_DTYPE_TO_TORCH_DTYPE[dtype]

    @cached_property
    def key_balance(self) -> kvfold.KeyBalance | None:
        """Copied at first use, since sleep mode discards what is allocated with the weights."""
        if self.guard is None or self.guard.key_balance is None:
            return None
        device = current_platform.device_type
        return kvfold.KeyBalance(
            *(torch.as_tensor(part, device=device) for part in self.guard.key_balance)
        )

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel() > 0:
            tokens = slot_mapping.shape[0]
            self._view(layer, kv_cache).store(key[:tokens], value[:tokens], slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("kvfold does not quantize attention's output")
        if attn_metadata is None:
            self._take_memory(query)
            return output.zero_()

        batch, tokens = attn_metadata, attn_metadata.num_actual_tokens
        cache = self._view(layer, kv_cache)
        sinks = None if self.sinks is None else self.sinks.float()
        options: dict[str, Any] = {"scale": self.scale, "softcap": self.logits_soft_cap}
        if key is None or value is None or layer.kv_sharing_target_layer_name:
            tail = None
        else:
            tail = kvfold.ExactTail(key[:tokens], value[:tokens])

        if self.dcp_world_size > 1:
            assert tail is not None
            result = context_parallel.attend(cache, query[:tokens], tail, batch, sinks, **options)
            output[:tokens] = result
            return output
        exact = formats.is_preset(self.kv_cache_dtype) and self.head_size <= _WIDEST_EXACT_HEAD
        cache.attend(
            query[:tokens],
            batch.block_table,
            batch.seq_lens,
            batch.query_starts,
            causal=batch.causal,
            window=self.sliding_window,
            sinks=sinks,
            alibi=self.alibi_slopes,
            tail=tail if exact else None,
            out=output[:tokens],
            **options,
        )
        return output

    def _take_memory(self, query: torch.Tensor) -> None:
        """Takes what a real step would, since vLLM sizes the cache from a step with no metadata."""
        _ = self.key_balance
        if not query.is_cuda or torch.cuda.is_current_stream_capturing():
            return
        scratch = kvfold.MAX_WORKSPACE_BYTES
        if self.dcp_world_size > 1:
            scratch += context_parallel.scratch_bytes(query, self.dcp_world_size)
        query.new_empty(scratch, dtype=torch.uint8)

    def _view(self, layer: Any, kv_cache: torch.Tensor) -> kvfold.PagedCache:
        view: kvfold.PagedCache | None = self._views.get(kv_cache)
        if view is None:
            layers = self._config.compilation_config.static_forward_context
            owner = layers[layer.kv_sharing_target_layer_name or layer.layer_name]
            view = self._views[kv_cache] = _wrap(owner, kv_cache)
        return view


def _wrap(layer: Any, kv_cache: torch.Tensor) -> kvfold.PagedCache:
    impl: KvfoldImpl = layer.impl
    scaled = impl.kv_cache_dtype in formats.FP8
    return kvfold.PagedCache.wrap(
        formats.format_of(impl.kv_cache_dtype),
        kv_cache.view(torch.uint8),
        head_dim=impl.head_size,
        # A checkpoint's scale is for keys that are not balanced.
        key_scale=layer._k_scale.view(-1) if scaled and impl.key_balance is None else None,
        value_scale=layer._v_scale.view(-1) if scaled else None,
        key_balance=impl.key_balance,
    )


def is_served(layer: object) -> bool:
    return isinstance(layer, Attention) and isinstance(layer.impl, KvfoldImpl)


def _meet_parent(parent: torch.nn.Module, name: str, child: Any) -> None:
    """vLLM shows a backend no weights, but torch tells us when a model adopts one of our layers."""
    if is_served(child):
        child.impl.unprotected = (child, parent)


register_module_module_registration_hook(_meet_parent)
