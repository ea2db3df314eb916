"""The cache that users pass as `past_key_values`."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from kvfold import pair_name
from kvfold.transformers._layer import KvfoldLayer, Recipe

DEFAULT_FORMAT = "turboquant_4bit_nc"


class KvfoldCache(Cache):
    """A KV cache that packs all but each sequence's first and most recent tokens.

    The model must be loaded with `attn_implementation="kvfold"`.

    Args:
        config: The model's config.
        format: One format, a list of one for each layer, or a dict from layer indices to formats,
            whose other layers get the default.
        exact_first: How many of each sequence's first tokens stay uncompressed.
        exact_recent: How many of the last tokens stay uncompressed, at least. Tokens are packed 128
            at a time, after the call that brought them has read them exactly.
        balance_keys: Centre and even out each layer's keys, as fitted when it first packs some.
        max_logit_noise: A layer whose key codec adds more error than this to its logits gets a
            wider one. None turns that off. A layer that its format would clip always becomes bf16.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        format: str | Sequence[str] | Mapping[int, str] = DEFAULT_FORMAT,
        *,
        exact_first: int = 4,
        exact_recent: int = 128,
        balance_keys: bool = True,
        max_logit_noise: float | None = 1.0,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config: must be a model's config, not {type(config).__name__}")
        if config.is_encoder_decoder:
            raise ValueError("config: kvfold cannot honour an encoder-decoder's cross-attention")
        for name, count in (("exact_first", exact_first), ("exact_recent", exact_recent)):
            if not isinstance(count, int) or count < 0:
                raise ValueError(f"{name}: is {count!r}, but must be a whole number, 0 or more")
        if max_logit_noise is not None and not max_logit_noise > 0:
            raise ValueError(f"max_logit_noise: is {max_logit_noise}, but must be positive or None")
        stock = DynamicCache(config=config).layers
        recipes = [
            Recipe(name, exact_first, exact_recent, balance_keys, max_logit_noise)
            for name in _format_of_each_layer(format, len(stock))
        ]
        super().__init__(layers=list(map(_replace, stock, recipes)))

    @property
    def formats(self) -> dict[int, str]:
        """Each attention layer's format now, after any widening of its keys."""
        return {index: layer.format for index, layer in self._attention_layers().items()}

    @property
    def nbytes(self) -> int:
        """The memory that the attention layers hold: pages, exact tokens and key balances."""
        return sum(layer.nbytes for layer in self._attention_layers().values())

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self._attention_layers().values():
            layer.length_after_crop(tokens_to_remove)  # A refusal must come before any change.
        super().crop(tokens_to_remove)

    def _attention_layers(self) -> dict[int, KvfoldLayer]:
        return {i: layer for i, layer in enumerate(self.layers) if isinstance(layer, KvfoldLayer)}


def _format_of_each_layer(
    format: str | Sequence[str] | Mapping[int, str], layers: int
) -> list[str]:
    if isinstance(format, Mapping):
        for index in format:
            if index not in range(layers):
                raise ValueError(f"format: names layer {index!r}, but layers are 0 to {layers - 1}")
        names = [format.get(index, DEFAULT_FORMAT) for index in range(layers)]
    elif isinstance(format, Sequence) and not isinstance(format, str):
        names = list(format)
    else:
        names = [format] * layers
    if len(names) != layers:
        raise ValueError(f"format: lists {len(names)} layers, but the model caches {layers}")
    for name in names:
        pair_name(name)  # Refuses a bad name now, rather than when tokens are first packed.
    return names


def _replace(stock: Any, recipe: Recipe) -> Any:
    if type(stock) is DynamicLayer:
        return KvfoldLayer(recipe, window=None)
    if type(stock) is DynamicSlidingWindowLayer:
        return KvfoldLayer(recipe, stock.sliding_window)
    # Later releases give a DummyLayer to each layer that reads another's keys.
    if type(stock) is LinearAttentionLayer or type(stock).__name__ == "DummyLayer":
        return stock
    raise ValueError(f"config: kvfold cannot honour layers that need a {type(stock).__name__}")
