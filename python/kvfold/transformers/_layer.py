"""One attention layer's tokens: the first and the most recent ones exact, and the rest packed."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from kvfold import PagedCache
from kvfold.transformers._key_choice import KeyChoice, Sample
from kvfold.transformers._mask import Mask
from kvfold.transformers._pages import RowPages
from kvfold.transformers._view import View, no_pages

# Tokens are packed once this many more than `exact_recent` have gathered.
BLOCK_TOKENS = 128
_SAMPLE_KEYS = 256
_SAMPLE_QUERIES = 64


@dataclass(frozen=True)
class Recipe:
    """KvfoldCache's options, for one layer."""

    format: str
    exact_first: int
    exact_recent: int
    balance_keys: bool
    max_logit_noise: float | None


class KvfoldLayer(CacheLayerMixin):
    """A column is a position of the left-padded batch.

    A row's exact tokens are its `_first` first ones, then the columns from `_boundary` on. While it
    has fewer before the boundary, padding stands in front of them. Its page holds the columns from
    `_origins()` up to the boundary. Attention does not mind that the first tokens follow the page.
    """

    is_croppable = True
    supports_early_init = False

    def __init__(self, recipe: Recipe, window: int | None) -> None:
        super().__init__()
        self.recipe, self.window, self.is_sliding = recipe, window, window is not None
        self._first = 0 if self.is_sliding else recipe.exact_first
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self._keys = self._values = torch.empty(0)  # [batch, tokens, kv_heads, head_dim]
        self._pages: RowPages | None = None
        self._readable: PagedCache | None = None
        self._padding: list[int] = []
        self._columns = 0
        self._boundary = self._first
        self._dropped = 0
        self._last_crop: int | None = None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        if key_states.shape != value_states.shape:
            raise ValueError(
                f"config: kvfold cannot honour keys of shape {list(key_states.shape)} with values "
                f"of shape {list(value_states.shape)}, as in latent attention"
            )
        self._keys, self._values = (x.transpose(1, 2)[:, :0] for x in (key_states, value_states))
        self._readable = no_pages(self._keys)
        self._padding = [0] * len(key_states)
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if key_states.shape[0] != len(self._padding):
            raise ValueError(
                f"past_key_values: holds {len(self._padding)} rows, but the batch has "
                f"{key_states.shape[0]}. Use a new cache, or its batch_repeat_interleave"
            )
        assert self._readable is not None
        # The layer takes these over only after attention, so a refused call leaves it as it was.
        keys = torch.cat((self._keys, key_states.transpose(1, 2)), dim=1)
        values = torch.cat((self._values, value_states.transpose(1, 2)), dim=1)

        def after_attention(queries: torch.Tensor, mask: Mask, scale: float | None) -> None:
            self._check(mask)
            self.take(keys, values, mask.padding)
            self.pack_if_due(queries, scale)

        view = View(self._readable, keys, values, self._dropped, after_attention)
        return view, view

    def _check(self, mask: Mask) -> None:
        if mask.window != self.window:
            raise ValueError(
                f"sliding_window: the model uses {mask.window} in a layer for which the cache's "
                f"config says {self.window}"
            )
        if mask.padding != self._padding and self._padding_within(mask.padding) != self._padding:
            raise ValueError("attention_mask: the padding of cached tokens has changed")

    def _padding_within(self, padding: list[int]) -> list[int]:
        return [min(columns, self._columns) for columns in padding]

    def take(self, keys: torch.Tensor, values: torch.Tensor, padding: list[int]) -> None:
        """Takes the exact tokens with new ones appended."""
        self._columns += keys.shape[1] - self._keys.shape[1]
        if keys.requires_grad or values.requires_grad:
            keys, values = keys.detach(), values.detach()
        self._keys, self._values, self._padding = keys, values, padding

    def pack_if_due(self, queries: torch.Tensor, scale: float | None) -> None:
        """`queries` is [batch * tokens, heads, head_dim], taken to stand at the last columns."""
        if self._columns - self._boundary >= self.recipe.exact_recent + BLOCK_TOKENS:
            self._pack(self._columns - self.recipe.exact_recent, queries.detach(), scale)

    def _origins(self, dropped: int) -> list[int]:
        return [max(padding + self._first, dropped) for padding in self._padding]

    def _droppable(self) -> int:
        """The columns that no later query sees, even after a crop of a block's length."""
        if self.window is None:
            return 0
        shortest = self._columns - BLOCK_TOKENS
        if self._last_crop is not None:
            shortest = min(shortest, self._last_crop)
        return max(self._dropped, shortest - self.window + 1)

    def _pack(self, boundary: int, queries: torch.Tensor, scale: float | None) -> None:
        dropped = min(self._droppable(), boundary)
        origins = self._origins(dropped)
        columns = torch.arange(self._keys.shape[1]) + self._boundary - self._first
        offsets = columns - torch.tensor(origins)[:, None]
        if (capacity := boundary - min(origins)) > 0:
            choice = self._choose(offsets >= 0, queries, scale)
            offsets[:, (columns < self._boundary) | (columns >= boundary)] = -1
            pages = self._pages_with(choice, origins, capacity, offsets)
            if pages.cache.saturated_vectors:
                pages = self._pages_with(choice._replace(format="bf16"), origins, capacity, offsets)
            self._pages, self._readable = pages, pages.cache
        self._dropped = dropped
        self._move_boundary(boundary)

    def _choose(
        self, usable: torch.Tensor, queries: torch.Tensor, scale: float | None
    ) -> KeyChoice:
        recipe = self.recipe
        new_tokens = len(queries) // len(usable)
        usable[:, : self._first] = False
        sample = Sample(
            _spread(self._keys.flatten(0, 1), usable, _SAMPLE_KEYS),
            _spread(queries, usable[:, -new_tokens:], _SAMPLE_QUERIES),
            scale,
        )
        if self._pages is not None:
            choice = self._pages.choice
        else:
            choice = KeyChoice(recipe.format, None)
            if recipe.balance_keys:
                choice = choice.balanced_for(sample)
        # Checked for every block, since keys can drift away from the balance.
        if recipe.max_logit_noise is None:
            return choice
        return choice.widened_for(sample, recipe.max_logit_noise)

    def _pages_with(
        self, choice: KeyChoice, origins: list[int], capacity: int, offsets: torch.Tensor
    ) -> RowPages:
        """New pages, with the packed tokens that stay and the exact ones that have an offset."""
        if self._pages is None:
            batch, _, heads, head_dim = self._keys.shape
            pages = RowPages.empty(choice, (batch, capacity, heads, head_dim), self._keys.device)
        else:
            kept = [
                range(new - old, max(new, self._boundary) - old)
                for old, new in zip(self._origins(self._dropped), origins, strict=True)
            ]
            pages = self._pages.moved(choice, kept, capacity)
        pages.store(self._keys, self._values, offsets)
        return pages

    def _move_boundary(self, boundary: int) -> None:
        """Leaves exact each row's first tokens, and the columns from `boundary` on."""
        first, padding = self._first, torch.tensor(self._padding)[:, None]
        firsts = padding.clamp(max=boundary - first) + torch.arange(first)
        held = firsts - padding.clamp(max=self._boundary - first)
        shift = self._boundary - first
        places = torch.where(firsts < self._boundary, held.clamp(min=0), firsts - shift)
        recent = torch.arange(boundary, max(boundary, self._columns)) - shift
        places = torch.cat((places, recent.expand(len(places), -1)), dim=1)[:, : self._columns]
        index = torch.arange(len(places))[:, None], places
        self._keys, self._values, self._boundary = self._keys[index], self._values[index], boundary

    def length_after_crop(self, tokens: int) -> int:
        """A negative count is removed. A positive one is the most to keep, as in transformers."""
        columns = min(tokens, self._columns) if tokens > 0 else max(0, self._columns + tokens)
        if self._dropped and self.window and columns - self.window + 1 < self._dropped:
            raise ValueError(
                f"crop: a sliding window has let go of tokens that length {columns} needs. Call "
                f"activate_past_recording() first to crop more than {BLOCK_TOKENS} tokens"
            )
        return columns

    def crop(self, tokens_to_remove: int) -> None:
        columns = self.length_after_crop(tokens_to_remove)
        if self._last_crop is not None:
            self._last_crop = columns
        if columns < self._columns:
            self._columns = columns
            self._move_boundary(max(self._first, min(self._boundary, columns)))
            self._padding = self._padding_within(self._padding)

    def activate_past_recording(self) -> None:
        """Keeps what a sliding window would let go of, until each next crop."""
        self._last_crop = self._columns

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if not self.is_initialized:
            return
        self._padding = torch.tensor(self._padding)[torch.as_tensor(indices).cpu()].tolist()
        indices = torch.as_tensor(indices, device=self._keys.device)
        self._keys, self._values = self._keys[indices], self._values[indices]
        if self._pages is not None:
            self._pages = self._pages.rows(indices)
            self._readable = self._pages.cache

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._padding)).repeat_interleave(repeats))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._columns + query_length, 0

    def get_seq_length(self) -> int:
        return self._columns

    def get_max_length(self) -> int:
        return self.window or -1

    @property
    def format(self) -> str:
        return self.recipe.format if self._pages is None else self._pages.choice.format

    @property
    def nbytes(self) -> int:
        packed = 0 if self._pages is None else self._pages.nbytes
        return self._keys.nbytes + self._values.nbytes + packed


def _spread(rows: torch.Tensor, usable: torch.Tensor, count: int) -> torch.Tensor:
    """Up to `count` of the usable rows, evenly spaced, on the CPU."""
    indices = usable.flatten().nonzero()[:, 0]
    picks = torch.linspace(0, len(indices) - 1, min(count, len(indices)), dtype=torch.float64)
    return rows[indices[picks.long()]].cpu()
