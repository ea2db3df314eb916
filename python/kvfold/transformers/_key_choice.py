"""Choosing a layer's key balance and key codec from the tokens that it sees."""

from typing import NamedTuple

import torch

from kvfold import KeyBalance, fit_key_balance, logit_noise, pair_name, slot_bytes

_PLAIN_CODECS = ("f16", "bf16")
_WIDER_CODECS = ("mse4", "q8_0", "f16")


class Sample(NamedTuple):
    """Keys and queries on the CPU, as `fit_key_balance` takes them."""

    keys: torch.Tensor
    queries: torch.Tensor
    scale: float | None


class KeyChoice(NamedTuple):
    format: str
    balance: KeyBalance | None
    """On the CPU."""

    def balanced_for(self, sample: Sample) -> "KeyChoice":
        if pair_name(self.format).partition("/")[0] in _PLAIN_CODECS:
            return self
        return KeyChoice(self.format, fit_key_balance(sample.keys, sample.queries))

    def widened_for(self, sample: Sample, max_noise: float) -> "KeyChoice":
        """This choice, or else the one with the smallest key codec that is accurate enough."""
        head_dim, format = sample.keys.shape[2], self.format
        for codec in _WIDER_CODECS:
            wider = f"{codec}/{pair_name(format).partition('/')[2]}"
            if slot_bytes(wider, head_dim) <= slot_bytes(format, head_dim):
                continue
            noise = logit_noise(format, sample.keys, sample.queries, self.balance, sample.scale)
            if noise <= max_noise:
                break
            format = wider
        return self if format == self.format else KeyChoice(format, self.balance)
