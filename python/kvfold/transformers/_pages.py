"""A batch's packed tokens: one page for each row, filled from its start."""

from collections.abc import Sequence

import torch

from kvfold import KeyBalance, PagedCache, slot_bytes
from kvfold.transformers._key_choice import KeyChoice

# Pages of whole tiles take the kernels' fastest copies.
_TILE_TOKENS = 16
# Bounds the float32 copy that re-encoding makes.
_RECODED_TOKENS = 4096


class RowPages:
    def __init__(self, choice: KeyChoice, memory: torch.Tensor, head_dim: int) -> None:
        self.choice, self.memory = choice, memory
        balance = None
        if choice.balance is not None:
            balance = KeyBalance(
                *(torch.as_tensor(x, device=memory.device) for x in choice.balance)
            )
        self.cache = PagedCache.wrap(choice.format, memory, head_dim=head_dim, key_balance=balance)

    @classmethod
    def empty(
        cls, choice: KeyChoice, shape: tuple[int, int, int, int], device: torch.device
    ) -> "RowPages":
        """`shape` is (batch, tokens, kv_heads, head_dim)."""
        batch, tokens, heads, head_dim = shape
        page_size = max(1, -(-tokens // _TILE_TOKENS)) * _TILE_TOKENS
        size = (batch, heads, page_size, slot_bytes(choice.format, head_dim))
        return cls(choice, torch.empty(size, dtype=torch.uint8, device=device), head_dim)

    def moved(self, choice: KeyChoice, kept: Sequence[range], capacity: int) -> "RowPages":
        """New pages, each starting with the kept tokens of its row.

        Growing by a copy needs no spare memory, and costs little beside the attention between two.
        """
        shape = (len(kept), capacity, self.cache.num_kv_heads, self.cache.head_dim)
        pages = RowPages.empty(choice, shape, self.memory.device)
        for row, tokens in enumerate(kept):
            if choice is self.choice:
                source = self.memory[row, :, tokens.start : tokens.stop]
                pages.memory[row, :, : len(tokens)] = source
            else:
                self._recode(row, tokens, pages.cache)
        return pages

    def _recode(self, row: int, tokens: range, target: PagedCache) -> None:
        for start in range(tokens.start, tokens.stop, _RECODED_TOKENS):
            stop = min(start + _RECODED_TOKENS, tokens.stop)
            part = torch.arange(start, stop, device=self.memory.device)
            keys, values = self.cache.load(row * self.cache.page_size + part)
            target.store(keys, values, row * target.page_size + part - tokens.start)

    def store(self, keys: torch.Tensor, values: torch.Tensor, offsets: torch.Tensor) -> None:
        """Puts each row's token i at offsets[row, i] of its page, unless that is negative."""
        starts = torch.arange(len(offsets))[:, None] * self.cache.page_size
        slots = torch.where(offsets < 0, -1, starts + offsets).flatten().to(keys.device)
        self.cache.store(keys, values, slots)

    def rows(self, indices: torch.Tensor) -> "RowPages":
        return RowPages(self.choice, self.memory[indices], self.cache.head_dim)

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes + sum(x.nbytes for x in self.choice.balance or ())
