"""Decides, layer by layer, between kvfold and the backend that vLLM would choose."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from kvfold.vllm.formats import is_preset

NAME = "KVFOLD"
# vLLM imports these only in a process that builds a model.
_BACKEND = "kvfold.vllm.backend.KvfoldBackend"
_WINDOWED_BACKEND = "kvfold.vllm.backend.WindowedKvfoldBackend"

_logger = init_logger(f"vllm.{__name__}")


def install() -> AttentionBackendEnum:
    """Returns the name under which users select kvfold. Later calls change nothing."""
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, _BACKEND)
        # A spawned engine unpickles its configuration before it loads plugins.
        vars(AttentionBackendEnum[NAME])["__reduce_ex__"] = lambda protocol: (install, ())
        # Replacing TURBOQUANT in the registry would do less: the CPU platform never looks there,
        # and a layer that kvfold cannot serve would have no way back to the stock backend.
        stock = current_platform.get_attn_backend_cls
        vars(current_platform)["get_attn_backend_cls"] = partial(_choose, stock)
    return AttentionBackendEnum[NAME]


def may_serve(config: VllmConfig) -> bool:
    """Whether any layer of an engine can be kvfold's. All of its processes agree."""
    selected = [config.attention_config.backend, *config.attention_config.backend_per_kind.values()]
    return is_preset(config.cache_config.cache_dtype) or AttentionBackendEnum[NAME] in selected


def _choose(
    stock: Callable[..., str],
    selected_backend: AttentionBackendEnum | None,
    attn_selector_config: Any,
    num_heads: int | None = None,
) -> str:
    layer, config = attn_selector_config, get_current_vllm_config()
    selected = selected_backend.name if selected_backend else None
    if layer.attn_type == "decoder" and _is_wanted(selected_backend, layer.kv_cache_dtype, config):
        from kvfold.vllm.backend import KvfoldBackend

        obstacles = "; ".join(KvfoldBackend.obstacles(layer))
        if not obstacles:
            return _WINDOWED_BACKEND if _pads_pages(config) else _BACKEND
        layers = f"{layer.kv_cache_dtype} layers of head size {layer.head_size} in {layer.dtype}"
        if selected == NAME:
            raise ValueError(f"kvfold cannot serve {layers}: {obstacles}")
        _logger.warning_once("kvfold leaves %s to vLLM: %s", layers, obstacles)
    others = None if selected == NAME else selected_backend
    return stock(others, attn_selector_config=layer, num_heads=num_heads)


def _is_wanted(
    selected: AttentionBackendEnum | None, cache_dtype: str | None, config: VllmConfig
) -> bool:
    # vLLM forces one of its other backends on some models, but none of those can read a preset.
    if selected and selected.name != "TURBOQUANT" and not selected.get_path().startswith("vllm."):
        return selected.name == NAME
    if is_preset(cache_dtype):
        return True
    # Beside a preset, uncompressed layers keep their backend, unless they may have to read another
    # layer's pages or to fit theirs to the packed ones. The CPU's would take the preset for FP8.
    shares_pages = getattr(config.model_config.hf_text_config, "num_kv_shared_layers", 0)
    needs_all = bool(shares_pages or _pads_pages(config) or current_platform.is_cpu())
    return is_preset(config.cache_config.cache_dtype) and needs_all


def _pads_pages(config: VllmConfig) -> bool:
    return bool(
        is_preset(config.cache_config.cache_dtype)
        and config.model_config.get_sliding_window()
        and not config.model_config.is_hybrid
        and not config.scheduler_config.disable_hybrid_kv_cache_manager
    )
