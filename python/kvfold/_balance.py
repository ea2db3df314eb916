"""Choosing a key balance and a key codec from samples of one layer's attention inputs."""

from typing import NamedTuple

from kvfold._arrays import Array, kind_of
from kvfold._library import call


class KeyBalance(NamedTuple):
    """Makes a cache hold `(k - offset) * gain`, which `load` and `attend` undo."""

    offset: Array
    """float32 [kv_heads, head_dim]."""
    gain: Array
    """The same, and positive."""


def fit_key_balance(k: Array, q: Array) -> KeyBalance:
    """The balance that makes a codec's error matter least to the logits.

    Args:
        k: [tokens, kv_heads, head_dim], on the CPU. A few hundred tokens are enough. Leave out
            each sequence's first ones, which are unlike the rest.
        q: [any tokens, query_heads, head_dim], on the CPU.
    """
    kind = kind_of("k", k)
    balance = KeyBalance(kind.empty_floats(k, k.shape[1:3]), kind.empty_floats(k, k.shape[1:3]))
    call("fit_key_balance", (k, q, *balance))
    return balance


def logit_noise(
    format: str,
    k: Array,
    q: Array,
    key_balance: KeyBalance | None = None,
    scale: float | None = None,
) -> float:
    """The root-mean-square error that a format adds to scaled logits, in the worst KV head.

    It takes samples as `fit_key_balance` does. Above about 1, a model's quality suffers.
    """
    return float(call("logit_noise", (format, k, q, *(key_balance or (None, None)), scale)))
