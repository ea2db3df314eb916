"""What kvfold tells vLLM that it can do, and how its pages are shaped."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

import kvfold
from kvfold.vllm import formats
from kvfold.vllm.attention import KvfoldImpl
from kvfold.vllm.builder import KvfoldBuilder, device_name
from kvfold.vllm.selection import NAME

# Any page size works, but whole tiles are copied faster.
_TILE_TOKENS = 16
# The presets' slots are 2.6 to 5 times smaller than uncompressed ones.
_TYPICAL_COMPRESSION = 4


class KvfoldBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[Any]] = ["auto", *formats.ALL]

    @classmethod
    def obstacles(cls, layer: Any) -> list[str]:
        """Why kvfold cannot serve an AttentionSelectorConfig on this worker's device."""
        if not (current_platform.is_cuda() or current_platform.is_cpu()):
            return [f"the platform is {current_platform.device_name}, not CUDA or a CPU"]
        dtype = layer.kv_cache_dtype
        compresses = formats.is_preset(get_current_vllm_config().cache_config.cache_dtype)
        if dtype == "auto" and layer.dtype == torch.float32 and not compresses:
            return ["it has no float32 cache"]
        try:
            device_name()
            kvfold.slot_bytes(dtype if formats.is_preset(dtype) else "f16", layer.head_size)
        except (RuntimeError, ValueError) as error:
            return [str(error)]
        return cls.validate_configuration(**layer._asdict() | {"device_capability": None})

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[KvfoldImpl]:
        return KvfoldImpl

    @staticmethod
    def get_builder_cls() -> type[KvfoldBuilder]:
        return KvfoldBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.head_size_v != spec.head_size:
            sizes = f"{spec.head_size} and {spec.head_size_v}"
            raise ValueError(f"kvfold needs keys and values of one size, but they have {sizes}")
        if spec.dtype == torch.float32:
            # A float32 model's uncompressed layers, beside a preset.
            return replace(spec, dtype=torch.bfloat16)
        preset = spec.kv_quant_mode.name.lower()
        if not formats.is_preset(preset):
            return spec
        slot_bytes = kvfold.slot_bytes(preset, spec.head_size)
        return replace(spec, state_content_bytes=slot_bytes)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        return [MultipleOf(_TILE_TOKENS)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # Stock TurboQuant's, and the one that some backends of uncompressed layers need.
        return (KVCacheLayout.LBNHC, KVCacheLayout.LBHNC)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class WindowedKvfoldBackend(KvfoldBackend):
    """For a preset on a model with sliding windows, where vLLM pads all pages to one size.

    A packed page with as many tokens as an uncompressed one would be padded to its size.
    So uncompressed pages hold fewer tokens, and the two kinds come out about equal.
    """

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        config = get_current_vllm_config()
        head_size = config.model_config.get_head_size()
        packed = kvfold.slot_bytes(config.cache_config.cache_dtype, head_size)
        return _TILE_TOKENS * math.ceil(kvfold.slot_bytes("f16", head_size) / packed)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if not spec.kv_quant_mode.is_turboquant and spec.block_size > _TILE_TOKENS:
            tiles = max(1, spec.block_size // _TILE_TOKENS // _TYPICAL_COMPRESSION)
            spec = replace(spec, block_size=tiles * _TILE_TOKENS)
        return super().customize_spec(spec)
