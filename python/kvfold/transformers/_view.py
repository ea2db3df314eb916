"""What a layer's queries read in one forward call."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from kvfold import ExactTail, PagedCache
from kvfold.transformers._mask import Mask

AfterAttention = Callable[[torch.Tensor, Mask, float | None], None]


class View:
    """Each row's packed page, followed by its exact tokens.

    A KvfoldCache hands this to the model in place of keys and values. It stays valid while the
    cache moves on, since some models read it again in later layers.

    Attributes:
        keys, values: [batch, tokens, kv_heads, head_dim], each row ending with its newest token.
        dropped: How many of the first columns a sliding window has let go.
    """

    __slots__ = ("after_attention", "dropped", "keys", "pages", "values")

    def __init__(
        self,
        pages: PagedCache,
        keys: torch.Tensor,
        values: torch.Tensor,
        dropped: int,
        after_attention: AfterAttention | None = None,
    ) -> None:
        self.pages, self.keys, self.values, self.dropped = pages, keys, values, dropped
        self.after_attention = after_attention

    def attend(
        self,
        query: torch.Tensor,
        mask: Mask,
        scale: float | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Takes [batch, heads, tokens, head_dim], and gives [batch, tokens, heads, head_dim]."""
        batch, heads, tokens, head_dim = query.shape
        q = query.transpose(1, 2).flatten(0, 1)
        page_table, seq_lens, query_starts, tail_starts = self._upload(mask, tokens)
        tail = ExactTail(self.keys.flatten(0, 1), self.values.flatten(0, 1), tail_starts)
        out = self.pages.attend(
            q,
            page_table,
            seq_lens,
            query_starts if tokens > 1 else None,
            scale=scale,
            window=mask.window,
            softcap=softcap,
            sinks=sinks,
            tail=tail,
        )
        after_attention, self.after_attention = self.after_attention, None
        if after_attention is not None:
            after_attention(q, mask, scale)
        return out.view(batch, tokens, heads, head_dim)

    def _upload(self, mask: Mask, queries: int) -> tuple[torch.Tensor, ...]:
        batch, exact = self.keys.shape[:2]
        key = (self.keys.device, queries, exact, self.dropped, self.pages.num_pages)
        if key not in mask.uploads:
            parts = [
                [row % self.pages.num_pages for row in range(batch)],
                [mask.columns - max(padding, self.dropped) for padding in mask.padding],
                [row * queries for row in range(batch + 1)],
                [row * exact for row in range(batch + 1)],
            ]
            numbers = [number for part in parts for number in part]
            joined = torch.tensor(numbers, dtype=torch.int32).to(key[0], non_blocking=True)
            pages, *rest = joined.split([len(part) for part in parts])
            mask.uploads[key] = (pages[:, None], *rest)
        return mask.uploads[key]

    def to(self, device: torch.device) -> "View":
        if device != self.keys.device:
            raise ValueError(f"device_map: layers that share keys must be on {self.keys.device}")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_misuse(name))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        raise ValueError(_misuse(function.__name__))


def _misuse(operation: str) -> str:
    return (
        f"past_key_values: the model used `{operation}` on a KvfoldCache's keys or values, which "
        'only kvfold\'s attention can read. Load it with attn_implementation="kvfold"; if it is, '
        "it works on cached keys outside attention, which kvfold cannot honour"
    )


def no_pages(keys: torch.Tensor) -> PagedCache:
    """Stands in until a token of these [batch, tokens, kv_heads, head_dim] keys is packed."""
    format = "bf16" if keys.dtype == torch.bfloat16 else "f16"
    return _unused_cache(format, keys.shape[2], keys.shape[3], keys.device)


@functools.cache
def _unused_cache(format: str, heads: int, head_dim: int, device: torch.device) -> PagedCache:
    return PagedCache(
        format, num_pages=1, page_size=16, num_kv_heads=heads, head_dim=head_dim, device=device
    )
