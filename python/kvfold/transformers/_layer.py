"""One attention layer's tokens: the first and the most recent ones exact, and the rest packed."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from kvfold import PagedCache
from kvfold.transformers._exact import ExactTokens
from kvfold.transformers._key_choice import KeyChoice, Sample
from kvfold.transformers._mask import Mask
from kvfold.transformers._pages import RowPages
from kvfold.transformers._view import View, no_pages

# Tokens are packed once this many more than `exact_recent` have gathered.
BLOCK_TOKENS = 128
# How many keys and queries fit a balance, and how many check each later block.
_FIT_SAMPLE, _CHECK_SAMPLE = (256, 64), (32, 8)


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
        self._exact = ExactTokens(*torch.empty(2, 0, 0, 0, 0))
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
        batch, heads, _, head_dim = key_states.shape
        self._exact = ExactTokens(*key_states.new_empty(2, batch, 0, heads, head_dim))
        self._readable = no_pages(self._exact.keys)
        self._padding = [0] * len(key_states)
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        batch, _heads, tokens, _head_dim = key_states.shape
        exact, count = self._exact, self._exact_count()
        if batch != exact.batch:
            raise ValueError(
                f"past_key_values: holds {exact.batch} rows, but the batch has "
                f"{batch}. Use a new cache, or its batch_repeat_interleave"
            )
        assert self._readable is not None
        if count + tokens > exact.capacity:
            exact = exact.grown(count, count + tokens + BLOCK_TOKENS)
        pending = (key_states, value_states), self._after_attention
        view = View(self._readable, exact, count + tokens, self._dropped, pending)
        return view, view

    def _exact_count(self) -> int:
        return self._columns - self._boundary + self._first

    def _after_attention(
        self, view: View, queries: torch.Tensor, mask: Mask, scale: float | None
    ) -> None:
        """The layer changes only now, so that a refused call leaves it as it was."""
        if mask.window != self.window:
            raise ValueError(
                f"sliding_window: the model uses {mask.window} in a layer for which the cache's "
                f"config says {self.window}"
            )
        if mask.padding != self._padding and self._padding_within(mask.padding) != self._padding:
            raise ValueError("attention_mask: the padding of cached tokens has changed")
        self.take(view.exact, mask.columns, mask.padding, queries, scale)

    def _padding_within(self, padding: list[int]) -> list[int]:
        return [min(columns, self._columns) for columns in padding]

    def take(
        self,
        exact: ExactTokens,
        columns: int,
        padding: list[int],
        queries: torch.Tensor,
        scale: float | None,
    ) -> None:
        """Takes the exact tokens with new ones appended, and packs those that are no longer recent.

        `queries` is [batch * tokens, heads, head_dim], taken to stand at the last columns.
        """
        self._exact, self._columns, self._padding = exact, columns, padding
        if columns - self._boundary >= self.recipe.exact_recent + BLOCK_TOKENS:
            self._pack(queries.detach(), scale)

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

    def _pack(self, queries: torch.Tensor, scale: float | None) -> None:
        boundary = self._columns - self.recipe.exact_recent
        dropped = min(self._droppable(), boundary)
        origins = self._origins(dropped)
        columns = torch.arange(self._exact.capacity) + self._boundary - self._first
        offsets = columns - torch.tensor(origins)[:, None]
        if (capacity := boundary - min(origins)) > 0:
            choice = self._choose((offsets >= 0) & (columns < self._columns), queries, scale)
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
        keys, count = self._exact.rows[0], self._exact_count()
        usable[:, : self._first] = False
        usable_queries = usable[:, count - len(queries) // len(usable) : count]
        sizes = _FIT_SAMPLE if self._pages is None else _CHECK_SAMPLE
        sample = Sample(
            _spread(keys, usable, sizes[0]), _spread(queries, usable_queries, sizes[1]), scale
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
            batch, _, heads, head_dim = self._exact.keys.shape
            shape = (batch, capacity, heads, head_dim)
            pages = RowPages.empty(choice, shape, self._exact.keys.device)
        else:
            kept = [
                range(new - old, max(new, self._boundary) - old)
                for old, new in zip(self._origins(self._dropped), origins, strict=True)
            ]
            pages = self._pages.moved(choice, kept, capacity)
        pages.store(*self._exact.rows, offsets)
        return pages

    def _move_boundary(self, boundary: int) -> None:
        """Leaves exact each row's first tokens, and the columns from `boundary` on."""
        first, padding = self._first, torch.tensor(self._padding)[:, None]
        firsts = padding.clamp(max=boundary - first) + torch.arange(first)
        held = firsts - padding.clamp(max=self._boundary - first)
        shift = self._boundary - first
        places = torch.where(firsts < self._boundary, held, firsts - shift)
        recent = torch.arange(boundary, max(boundary, self._columns) + BLOCK_TOKENS) - shift
        places = torch.cat((places, recent.expand(len(places), -1)), dim=1)
        # Places out of range stand for padding, or make room for a block more.
        places = places.clamp(0, self._exact.capacity - 1)
        self._exact = self._exact.select((torch.arange(len(places))[:, None], places))
        self._boundary = boundary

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
        columns = self.length_after_crop(int(tokens_to_remove))  # It may be a tensor.
        if self._last_crop is not None:
            self._last_crop = columns
        if columns < self._columns:
            self._columns = columns
            if (boundary := max(self._first, columns)) < self._boundary:
                self._move_boundary(boundary)
            self._padding = self._padding_within(self._padding)

    def activate_past_recording(self, **_: Any) -> None:
        """Keeps what a sliding window would let go of, until each next crop."""
        self._last_crop = self._columns

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if not self.is_initialized:
            return
        self._padding = torch.tensor(self._padding)[torch.as_tensor(indices).cpu()].tolist()
        indices = torch.as_tensor(indices, device=self._exact.keys.device)
        self._exact = self._exact.select(indices)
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
        return 2 * self._exact.keys.nbytes + packed


def _spread(rows: torch.Tensor, usable: torch.Tensor, count: int) -> torch.Tensor:
    """Up to `count` of the usable rows, evenly spaced, on the CPU."""
    indices = usable.flatten().nonzero()[:, 0]
    picks = torch.linspace(0, len(indices) - 1, min(count, len(indices)), dtype=torch.float64)
    return rows[indices[picks.long()]].cpu()
