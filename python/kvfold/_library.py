"""The compiled library, whose functions are in python/binding/functions.cc."""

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
SIGNATURES = {
    "check_cache": _READ_CACHE,
    "store": f"{_WRITTEN_CACHE}, Tensor k, Tensor v, Tensor slots",
    "load": f"{_READ_CACHE}, Tensor slots, Tensor(a!) k, Tensor(b!) v",
    "attend": (
        f"{_READ_CACHE}, Tensor q, Tensor page_table, Tensor seq_lens, Tensor(a!) out, "
        "Tensor(b!)? lse, Tensor? query_starts, float? scale, bool causal, int? window, "
        "float? softcap, Tensor? sinks, Tensor? alibi, Tensor? tail_keys, Tensor? tail_values, "
        "Tensor? tail_starts"
    ),
    "fit_key_balance": "Tensor k, Tensor q, Tensor(a!) offset, Tensor(b!) gain",
    "logit_noise": (
        "str format, Tensor k, Tensor q, Tensor? key_offset, Tensor? key_gain, float? scale"
    ),
    "merge": (
        "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse"
    ),
}


def call(function: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return getattr(native, function)(*arguments)
    except BufferError:
        # tvm-ffi asks NumPy for unversioned DLPack, which cannot describe a read-only array.
        return getattr(native, function)(*map(_export, SIGNATURES[function].split(", "), arguments))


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
