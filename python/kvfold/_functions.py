"""The calls that need no cache."""

from kvfold._arrays import (
    Device,
    SameKind,
    call_operator,
    gpu_index,
    is_compiling,
    kind_of,
    source_of_gradient,
    without_gradient,
)
from kvfold._library import call, native

MAX_WORKSPACE_BYTES: int = native.max_workspace_bytes()
"""The most scratch memory that one `attend` takes, whatever the context length."""


def merge(
    out_a: SameKind, lse_a: SameKind, out_b: SameKind, lse_b: SameKind
) -> tuple[SameKind, SameKind]:
    """Joins two results of `attend(..., return_lse=True)` over different keys.

    Returns the output and the log-sum-exp of attention over the keys of both. Give `sinks` to one
    part only.
    """
    kind = kind_of("out_a", out_a)
    out, lse = kind.empty_like(out_a), kind.empty_floats(out_a, out_a.shape[:2])
    (call_operator if is_compiling() else call)("merge", (out_a, lse_a, out_b, lse_b, out, lse))
    if (source := source_of_gradient(out_a, lse_a, out_b, lse_b)) is not None:
        out, lse = without_gradient(out, source), without_gradient(lse, source)
    return out, lse


def slot_bytes(format: str, head_dim: int) -> int:
    """The bytes that one token of one KV head takes, key and value together."""
    return int(native.slot_bytes(format, head_dim))


def pair_name(format: str) -> str:
    """A format as "key codec/value codec"."""
    return str(native.pair_name(format))


def device_name(device: Device = "cpu") -> str:
    """The processor's model name. A RuntimeError says why kvfold cannot use the device."""
    return str(native.device_name(gpu_index(device)))


def set_threads(threads: int) -> None:
    """Limits the threads of every later CPU call. 0, the default, means every allowed core."""
    native.set_threads(threads)
