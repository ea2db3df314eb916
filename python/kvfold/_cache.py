"""A paged KV cache and the calls on it."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, overload

from kvfold._arrays import (
    Array,
    Device,
    SameKind,
    call_operator,
    held,
    is_compiling,
    kind_of,
    kind_on,
    source_of_gradient,
    without_gradient,
)
from kvfold._balance import KeyBalance
from kvfold._functions import device_name, slot_bytes
from kvfold._library import BoundFunctions, call, native

_NO_TAIL = (None, None, None)
_BOUND_ATTRIBUTES = ("format", "head_dim", "pages", "values")


class ExactTail(NamedTuple):
    """Each sequence's last tokens uncompressed, which `attend` reads in place of the cache."""

    keys: Array
    """[tail_tokens, kv_heads, head_dim]."""
    values: Array
    starts: Array | None = None
    """int32 [batch + 1] offsets into them, or [batch, 2] begins and ends. By default, q's."""


class PagedCache:
    """Keys and values in pages of packed bytes.

    Slot `s` is token `s % page_size` of page `s // page_size`. Arrays pass with no copy, and must
    be on the cache's device with a last stride of 1. Results are of the same kind as the first
    argument, NumPy or torch. On CUDA, calls only enqueue work on torch's current stream.

    Attributes:
        format: A preset, a "key/value" pair of codecs, or one codec for both.
        pages: uint8 [pages, kv_heads, page_size, bytes]: whole slots, or else the keys.
        values: The values, if they were wrapped apart from the keys.
    """

    format: str
    head_dim: int
    pages: Array
    values: Array | None

    def __init__(
        self,
        format: str,
        *,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        device: Device = "cpu",
        key_scale: Array | None = None,
        value_scale: Array | None = None,
        key_balance: KeyBalance | None = None,
    ) -> None:
        """Allocates zeroed pages: a NumPy array on the CPU, and a torch tensor on CUDA."""
        native.check_shape(num_pages, num_kv_heads, page_size)
        shape = (num_pages, num_kv_heads, page_size, slot_bytes(format, head_dim))
        device_name(device)
        pages = kind_on(device).zeros(shape, "uint8", device)
        self._bind(format, pages, None, head_dim, key_scale, value_scale, key_balance)

    @classmethod
    def wrap(
        cls,
        format: str,
        pages: Array,
        values: Array | None = None,
        *,
        head_dim: int,
        key_scale: Array | None = None,
        value_scale: Array | None = None,
        key_balance: KeyBalance | None = None,
    ) -> PagedCache:
        """A cache over the caller's memory.

        Args:
            pages: uint8 [pages, kv_heads, page_size, bytes], with any strides on the first three.
                It holds whole slots, as in vLLM, or only keys if there are `values`, as in ggml.
            key_scale, value_scale: float32 [1] or [kv_heads]. An FP8 side holds `x / scale`.
                Like `key_balance`, they are read whenever a call runs.
        """
        cache = cls.__new__(cls)
        cache._bind(format, pages, values, head_dim, key_scale, value_scale, key_balance)
        return cache

    def _bind(
        self,
        format: str,
        pages: Array,
        values: Array | None,
        head_dim: int,
        key_scale: Array | None,
        value_scale: Array | None,
        key_balance: KeyBalance | None,
    ) -> None:
        self.format, self.head_dim, self.pages, self.values = format, head_dim, pages, values
        self._health = kind_of("pages", pages).zeros((2,), "int64", pages.device)
        offset, gain = (None, None) if key_balance is None else key_balance
        self._arrays = (pages, values, key_scale, value_scale, offset, gain, self._health)
        self._hold_arrays()

    def _hold_arrays(self) -> None:
        self._arguments = (self.format, self.head_dim, *map(held, self._arrays))
        self._functions = BoundFunctions(self._arguments)
        self._functions["attend"]  # Checks the cache.

    def _call(self, name: str, arguments: tuple[Any, ...]) -> None:
        if is_compiling():
            call_operator(name, self._arguments + arguments)
        else:
            call(name, arguments, self._functions[name])

    def __setattr__(self, name: str, value: Any) -> None:
        # The calls would go on using the old one.
        if name in _BOUND_ATTRIBUTES and getattr(self, name, value) is not value:
            raise AttributeError(f"{name}: cannot be replaced. Write into the cache, or wrap anew")
        super().__setattr__(name, value)

    # A copy of a held view would no longer share memory with the copy of its array.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_arguments": None, "_functions": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold_arrays()

    @property
    def num_pages(self) -> int:
        return self.pages.shape[0]

    @property
    def num_kv_heads(self) -> int:
        return self.pages.shape[1]

    @property
    def page_size(self) -> int:
        return self.pages.shape[2]

    @property
    def device(self) -> str:
        return str(self.pages.device)

    def __repr__(self) -> str:
        return (
            f"PagedCache({self.format!r}, num_pages={self.num_pages}, page_size={self.page_size}, "
            f"num_kv_heads={self.num_kv_heads}, head_dim={self.head_dim}, device={self.device!r})"
        )

    def store(self, k: Array, v: Array, slots: Array) -> None:
        """Encodes token `i` into `slots[i]`, or skips it if that is negative.

        Args:
            k, v: [tokens, kv_heads, head_dim], both float16, bfloat16 or float32.
            slots: int32 or int64 [tokens].
        """
        self._call("store", (k, v, slots))

    def load(self, slots: SameKind) -> tuple[SameKind, SameKind]:
        """Decodes the keys and values of `slots` as float32. A negative slot gives zeros."""
        kind = kind_of("slots", slots)
        shape = (*slots.shape[:1], self.num_kv_heads, self.head_dim)
        k, v = kind.empty_floats(slots, shape), kind.empty_floats(slots, shape)
        self._call("load", (slots, k, v))
        return k, v

    @overload
    def attend(
        self, q: SameKind, page_table: Array, seq_lens: Array, query_starts: Array | None = ...,
        scale: float | None = ..., causal: bool = ..., window: int | None = ...,
        softcap: float | None = ..., sinks: Array | None = ..., alibi: Array | None = ...,
        out: SameKind | None = ..., return_lse: Literal[False] = ..., tail: ExactTail | None = ...,
    ) -> SameKind: ...  # fmt: skip

    @overload
    def attend(
        self, q: SameKind, page_table: Array, seq_lens: Array, query_starts: Array | None = ...,
        scale: float | None = ..., causal: bool = ..., window: int | None = ...,
        softcap: float | None = ..., sinks: Array | None = ..., alibi: Array | None = ...,
        out: SameKind | None = ..., *, return_lse: Literal[True], tail: ExactTail | None = ...,
    ) -> tuple[SameKind, SameKind]: ...  # fmt: skip

    def attend(
        self,
        q: Array,
        page_table: Array,
        seq_lens: Array,
        query_starts: Array | None = None,
        scale: float | None = None,
        causal: bool = True,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        alibi: Array | None = None,
        out: Array | None = None,
        return_lse: bool = False,
        tail: ExactTail | None = None,
    ) -> Any:
        """Attention over the cache. A sequence's n queries stand at its last n positions.

        Args:
            q: [tokens, query_heads, head_dim], float16, bfloat16 or float32.
            page_table: int32 [batch, max_pages].
            seq_lens: int32 [batch], the new tokens included.
            query_starts: int32 [batch + 1] offsets into `q`. Rows outside them are not written. By
                default each sequence has one query.
            scale: Multiplies the logits. By default `head_dim ** -0.5`.
            window: How many keys a query sees, its own included.
            softcap: Scaled logits x become `softcap * tanh(x / softcap)`.
            sinks: float32 [query_heads]: one more logit in each softmax, whose value is zero.
            alibi: float32 [query_heads]: slope times distance is subtracted from each logit.
            out: Where to write, in any of the float types. By default a new array like `q`.
            return_lse: Also return float32 [tokens, query_heads], the log of the softmax's sum.
            tail: The last tokens uncompressed, whether or not they were stored.
        """
        if out is None:
            out = kind_of("q", q).empty_like(q)
        lse = kind_of("q", q).empty_floats(q, q.shape[:2]) if return_lse else None
        tail_keys, tail_values, tail_starts = _NO_TAIL if tail is None else tail
        arguments = (
            q, page_table, seq_lens, out, lse, query_starts, scale, causal, window, softcap,
            sinks, alibi, tail_keys, tail_values, tail_starts,
        )  # fmt: skip
        self._call("attend", arguments)
        if (source := source_of_gradient(q, tail_keys, tail_values, sinks, alibi)) is not None:
            out, lse = without_gradient(out, source), without_gradient(lse, source)
        return (out, lse) if return_lse else out

    def check(self) -> None:
        """Raises ValueError if a GPU call since the last check met a bad index, length or scale.

        Such a call cannot raise without waiting for the GPU, so it skips the access and makes the
        affected rows NaN. This waits for the current stream. CPU calls raise at once.
        """
        faults = int(self._health[1])
        self._health[1] = 0
        native.check_faults(faults)

    @property
    def saturated_vectors(self) -> int:
        """How many keys and values were too large for their codec, and were stored clipped."""
        return int(self._health[0])
