"""Paged attention straight from FP8 and TurboQuant KV caches, on NumPy arrays or torch tensors."""

from kvfold._balance import KeyBalance, fit_key_balance, logit_noise
from kvfold._cache import ExactTail, PagedCache
from kvfold._functions import (
    MAX_WORKSPACE_BYTES,
    device_name,
    merge,
    pair_name,
    set_threads,
    slot_bytes,
)

__all__ = [
    "MAX_WORKSPACE_BYTES",
    "ExactTail",
    "KeyBalance",
    "PagedCache",
    "device_name",
    "fit_key_balance",
    "logit_noise",
    "merge",
    "pair_name",
    "set_threads",
    "slot_bytes",
]
