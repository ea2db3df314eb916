"""What a layer's queries read in one forward call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from kvfold import ExactTail, PagedCache
from kvfold.transformers._exact import ExactTokens, plain_codec
from kvfold.transformers._mask import Mask

NewTokens = tuple[torch.Tensor, torch.Tensor]
AfterAttention = Callable[["View", torch.Tensor, Mask, float | None], None]


class _Batch(NamedTuple):
    page_table: torch.Tensor
    seq_lens: torch.Tensor
    query_starts: torch.Tensor
    exact_bounds: torch.Tensor
    new_slots: torch.Tensor


class View:
    """Each row's packed page, followed by its exact tokens.

    A KvfoldCache hands this to the model in place of keys and values. It stays valid while the
    cache moves on, since some models read it again in later layers.

    Attributes:
        count: Each row's exact tokens, the new ones included.
        dropped: How many of the first columns a sliding window has let go.
        pending: The new keys and values, until attention has written them and told their layer.
    """

    __slots__ = ("count", "dropped", "exact", "pages", "pending")

    def __init__(
        self,
        pages: PagedCache,
        exact: ExactTokens,
        count: int,
        dropped: int,
        pending: tuple[NewTokens, AfterAttention] | None = None,
    ) -> None:
        self.pages, self.exact, self.count = pages, exact, count
        self.dropped, self.pending = dropped, pending

    def attend(
        self,
        query: torch.Tensor,
        mask: Mask,
        scale: float | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Takes [batch, heads, tokens, head_dim], and gives [batch, tokens, heads, head_dim]."""
        rows, heads, tokens, head_dim = query.shape
        q = query.squeeze(2) if tokens == 1 else query.transpose(1, 2).flatten(0, 1)
        key = (
            query.device,
            tokens,
            self.count,
            self.exact.capacity,
            self.dropped,
            self.pages.num_pages,
        )
        batch = mask.uploads.get(key) or mask.uploads.setdefault(key, self._upload(mask, tokens))
        pending, self.pending = self.pending, None
        if pending is not None:
            self.exact.write(self.count - tokens, *pending[0], batch.new_slots)
        out = self.pages.attend(
            q,
            batch.page_table,
            batch.seq_lens,
            batch.query_starts if tokens > 1 else None,
            scale=scale,
            window=mask.window,
            softcap=softcap,
            sinks=sinks,
            tail=ExactTail(*self.exact.rows, batch.exact_bounds),
        )
        if pending is not None:
            pending[1](self, q, mask, scale)
        return out.view(rows, tokens, heads, head_dim)

    def _upload(self, mask: Mask, tokens: int) -> _Batch:
        rows, capacity = range(self.exact.batch), self.exact.capacity
        parts = [
            [row % self.pages.num_pages for row in rows],
            [mask.columns - max(padding, self.dropped) for padding in mask.padding],
            [row * tokens for row in range(len(rows) + 1)],
            [row * capacity + end for row in rows for end in (0, self.count)],
            [row * capacity + self.count - tokens for row in rows],
        ]
        numbers = torch.tensor([number for part in parts for number in part], dtype=torch.int32)
        uploaded = numbers.to(self.exact.keys.device, non_blocking=True)
        pages, lengths, starts, bounds, slots = uploaded.split([len(part) for part in parts])
        return _Batch(pages.view(-1, 1), lengths, starts, bounds.view(-1, 2), slots)

    def to(self, device: torch.device) -> "View":
        if device != (own := self.exact.keys.device):
            raise ValueError(f"device_map: layers that share keys must be on {own}")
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
    return _unused_cache(plain_codec(keys.dtype), keys.shape[2], keys.shape[3], keys.device)


@functools.cache
def _unused_cache(format: str, heads: int, head_dim: int, device: torch.device) -> PagedCache:
    return PagedCache(
        format, num_pages=1, page_size=16, num_kv_heads=heads, head_dim=head_dim, device=device
    )
