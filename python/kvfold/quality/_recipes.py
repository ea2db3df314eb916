"""The ways to cache that are compared, each filled from one recorded reading of the prompt."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from kvfold import PagedCache, pair_name, slot_bytes
from kvfold.transformers import KvfoldCache
from kvfold.transformers._exact import ExactTokens, plain_codec
from kvfold.transformers._layer import KvfoldLayer
from kvfold.transformers._view import View
from kvfold.vllm.formats import is_preset

_QUERY_STRIDE = 16
_BOUNDARY_LAYERS = 2


class _RecordingLayer(KvfoldLayer):
    """Keeps every token exact, and some of the queries."""

    def __init__(self, like: KvfoldLayer) -> None:
        super().__init__(like.recipe, like.window)
        self._queries: list[torch.Tensor] = []
        self._scale: float | None = None

    def _pack(self, queries: torch.Tensor, scale: float | None) -> None:
        self._queries.append(queries[::_QUERY_STRIDE].clone())
        self._scale = scale

    def states(self) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._exact.keys, self._exact.values
        return keys[:, : self._columns].transpose(1, 2), values[:, : self._columns].transpose(1, 2)

    def replay(self, layer: KvfoldLayer) -> None:
        """`layer` packs at once, and so never writes to the recorded tokens."""
        layer.lazy_initialization(*self.states())
        layer.take(self._exact, self._columns, self._padding, torch.cat(self._queries), self._scale)


class _UpstreamLayer(DynamicLayer):
    """Packs every token as it is before attention reads it, as upstream does when it decodes."""

    def __init__(self, format: str, window: int | None, capacity: int) -> None:
        super().__init__()
        self.format, self.window, self.capacity = format, window, capacity
        self.is_sliding = window is not None
        self.tokens = 0

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        heads, tokens, head_dim = key_states.shape[1:]
        if self.tokens == 0:
            self.pages = PagedCache(
                self.format,
                num_pages=1,
                page_size=self.capacity,
                num_kv_heads=heads,
                head_dim=head_dim,
                device=key_states.device,
            )
        keys, values = key_states.transpose(1, 2), value_states.transpose(1, 2)
        slots = torch.arange(self.tokens, self.tokens + tokens, device=keys.device)
        self.pages.store(keys[0], values[0], slots)
        self.tokens += tokens
        view = View(self.pages, ExactTokens(keys[:, :0], values[:, :0]), count=0, dropped=0)
        return view, view

    def get_seq_length(self) -> int:
        return self.tokens

    @property
    def nbytes(self) -> int:
        tokens = min(self.tokens, self.window or self.tokens)
        return tokens * self.pages.num_kv_heads * slot_bytes(self.format, self.pages.head_dim)


@dataclass
class Filled:
    cache: Cache
    nbytes: Callable[[], int]
    widened_layers: Callable[[], list[int]] = list


class Prompt:
    """A prompt is read exactly in every recipe, so `cache` records it once for all of them."""

    def __init__(self, config: PreTrainedConfig, context: int) -> None:
        self.config, self.context = config, context
        self.cache = KvfoldCache(config)
        self._recorded = {
            index: _RecordingLayer(layer)
            for index, layer in enumerate(self.cache.layers)
            if isinstance(layer, KvfoldLayer)
        }
        for index, layer in self._recorded.items():
            self.cache.layers[index] = layer

    def uncompressed(self) -> Filled:
        cache = self._with_other_layers(DynamicCache(config=self.config))
        layers: list[Any] = [cache.layers[index] for index in self._recorded]
        for layer, recorded in zip(layers, self._recorded.values(), strict=True):
            layer.update(*recorded.states())
        elements = lambda: sum(layer.keys.numel() + layer.values.numel() for layer in layers)  # noqa: E731
        return Filled(cache, lambda: elements() * torch.bfloat16.itemsize)

    def with_kvfold(self, format: str) -> Filled:
        cache = KvfoldCache(self.config, format)
        for index, recorded in self._recorded.items():
            layer = cache.layers[index]
            assert isinstance(layer, KvfoldLayer)
            recorded.replay(layer)

        def widened() -> list[int]:
            return [i for i, name in cache.formats.items() if pair_name(name) != pair_name(format)]

        return Filled(self._with_other_layers(cache), lambda: cache.nbytes, widened)

    def as_upstream(self, format: str) -> Filled:
        cache, layers = KvfoldCache(self.config), []
        is_hybrid = any(cache.is_linear)
        # oracle[plugin-boundary-layers]: config.py:204-212
        spared = _BOUNDARY_LAYERS if is_preset(format) and not is_hybrid else 0
        for index, recorded in self._recorded.items():
            keys, values = recorded.states()
            name = format if spared <= index < len(cache) - spared else plain_codec(keys.dtype)
            layers.append(_UpstreamLayer(name, recorded.window, self.context))
            layers[-1].update(keys, values)
            cache.layers[index] = layers[-1]
        return Filled(self._with_other_layers(cache), lambda: sum(x.nbytes for x in layers))

    def _with_other_layers(self, cache: Cache) -> Cache:
        for index, layer in enumerate(self.cache.layers):
            if index not in self._recorded:
                cache.layers[index] = copy.deepcopy(layer)
        return cache
