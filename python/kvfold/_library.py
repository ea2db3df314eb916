"""The compiled library, whose functions are in python/binding/functions.cc."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

native: Any = tvm_ffi.load_module(str(Path(__file__).with_name("_native.so")))

_VERSIONED_DLPACK = (1, 0)

_CACHE_OPTIONS = (
    "Tensor? key_scale, Tensor? value_scale, Tensor? key_offset, Tensor? key_gain, "
    "Tensor(h!) health"
)
_READ_CACHE = f"str format, int head_dim, Tensor pages, Tensor? values, {_CACHE_OPTIONS}"
_WRITTEN_CACHE = f"str format, int head_dim, Tensor(p!) pages, Tensor(v!)? values, {_CACHE_OPTIONS}"

# The parameters of the functions on arrays, in torch's notation: "!" marks those that are written.
# bind_NAME takes a cache, and returns the function NAME.
SIGNATURES = {
    "bind_store": _WRITTEN_CACHE,
    "store": "Tensor k, Tensor v, Tensor slots",
    "bind_load": _READ_CACHE,
    "load": "Tensor slots, Tensor(a!) k, Tensor(b!) v",
    "bind_attend": _READ_CACHE,
    "attend": (
        "Tensor q, Tensor page_table, Tensor seq_lens, Tensor(a!) out, Tensor(b!)? lse, "
        "Tensor? query_starts, float? scale, bool causal, int? window, float? softcap, "
        "Tensor? sinks, Tensor? alibi, Tensor? tail_keys, Tensor? tail_values, Tensor? tail_starts"
    ),
    "merge": (
        "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse"
    ),
    "fit_key_balance": "Tensor k, Tensor q, Tensor(a!) offset, Tensor(b!) gain",
    "logit_noise": (
        "str format, Tensor k, Tensor q, Tensor? key_offset, Tensor? key_gain, float? scale"
    ),
}


def call(name: str, arguments: Sequence[Any], bound: Callable[..., Any] | None = None) -> Any:
    function = getattr(native, name) if bound is None else bound
    try:
        return function(*arguments)
    except BufferError:
        # tvm-ffi asks NumPy for unversioned DLPack, which cannot describe a read-only array.
        return function(*map(_export, SIGNATURES[name].split(", "), arguments))


def _export(parameter: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    name = parameter.split()[-1]
    if "!" in parameter and not value.flags.writeable:
        raise ValueError(f"{name}: is read-only") from None
    try:
        return tvm_ffi.from_dlpack(value.__dlpack__(max_version=_VERSIONED_DLPACK))
    except BufferError as error:
        raise TypeError(f"{name}: {error}") from None


class BoundFunctions(dict[str, Callable[..., None]]):
    """The functions on one cache, each bound when it is first used."""

    def __init__(self, cache: Sequence[Any]) -> None:
        self.cache = cache

    def __missing__(self, name: str) -> Callable[..., None]:
        self[name] = call(f"bind_{name}", self.cache)
        return self[name]
