"""A batch's uncompressed tokens, with room for more after each row's."""

from functools import cached_property
from typing import Any

import torch

from kvfold import PagedCache

_CODECS = {torch.float16: "f16", torch.bfloat16: "bf16"}


def plain_codec(dtype: torch.dtype) -> str:
    """The 16-bit codec that is nearest to a model's own numbers."""
    return _CODECS.get(dtype, "f16")


class ExactTokens:
    """`keys` and `values` are dense [batch, capacity, kv_heads, head_dim]."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.keys, self.values = keys, values
        self.batch, self.capacity = keys.shape[:2]
        self.rows = keys.flatten(0, 1), values.flatten(0, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExactTokens, (self.keys, self.values)

    @torch.inference_mode()
    def grown(self, count: int, capacity: int) -> "ExactTokens":
        shape = (self.batch, capacity, *self.keys.shape[2:])
        grown = ExactTokens(self.keys.new_empty(shape), self.values.new_empty(shape))
        grown.keys[:, :count], grown.values[:, :count] = (
            self.keys[:, :count],
            self.values[:, :count],
        )
        return grown

    def select(self, index: Any) -> "ExactTokens":
        return ExactTokens(self.keys[index], self.values[index])

    def write(
        self, start: int, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
    ) -> None:
        """Takes [batch, kv_heads, tokens, head_dim]. `slots` has each row's `start` in `rows`."""
        if keys.shape[2] == 1 and self._cache is not None:
            # Decoding is bound by the host, and one store costs it less than two copies.
            self._cache.store(keys.squeeze(2), values.squeeze(2), slots)
            return
        with torch.inference_mode():
            for held, new in ((self.keys, keys), (self.values, values)):
                held[:, start : start + new.shape[2]] = new.transpose(1, 2)

    @cached_property
    def _cache(self) -> PagedCache | None:
        if self.keys.dtype not in _CODECS:
            return None
        keys, values = (x.view(torch.uint8).transpose(1, 2) for x in (self.keys, self.values))
        return PagedCache.wrap(_CODECS[self.keys.dtype], keys, values, head_dim=self.keys.shape[3])
