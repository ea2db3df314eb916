"""transformers' masks, reduced to what the kernels take: left padding and a window."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from inspect import getclosurevars
from typing import Any

import torch
from transformers import masking_utils

MaskFunction = Callable[..., Any]

_ALL = slice(None)
_AND_CODE = masking_utils.and_masks().__code__
_WINDOW_CODE = masking_utils.sliding_window_overlay(1).__code__


@dataclass
class Mask:
    """One forward call's causal mask. A column is a position of the padded batch."""

    columns: int
    """The cached columns and the new ones."""
    padding: list[int]
    """How many of each row's first columns are padding."""
    window: int | None
    uploads: dict[Hashable, Any] = field(default_factory=dict)
    """Lengths and offsets on the device, which the layers share."""

    def __getitem__(self, index: object) -> "Mask":
        """A model may keep only the last queries, which then still stand at the last columns."""
        match index:
            case (rows, heads, slice(stop=None, step=None), keys) if rows == heads == keys == _ALL:
                return self
        raise ValueError(f"attention_mask: kvfold cannot honour this model's slice {index} of it")


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    **_: Any,
) -> Mask:
    columns = kv_offset + kv_length
    if isinstance(q_offset, torch.Tensor) or q_offset + q_length != columns:
        raise ValueError("past_key_values: kvfold's attention cannot read a static cache")
    window = _window_of(mask_function)
    if attention_mask is None:
        return Mask(columns, [0] * batch_size, window)
    if attention_mask.shape != (batch_size, columns):
        raise ValueError(
            f"attention_mask: has shape {list(attention_mask.shape)}, but must be "
            f"{[batch_size, columns]}, to cover the cached tokens and the new ones"
        )
    return Mask(columns, _left_padding(attention_mask), window)


def _left_padding(visible: torch.Tensor) -> list[int]:
    if visible.all():
        return [0] * len(visible)
    if (visible[:, :-1] > visible[:, 1:]).any():
        raise ValueError(
            "attention_mask: hides tokens after a row's first one, but kvfold takes only left "
            "padding. Tokenize with padding_side='left', and pass the mask"
        )
    return (~visible).sum(dim=1).tolist()


def _factors(function: MaskFunction) -> Iterator[MaskFunction]:
    if getattr(function, "__code__", None) is _AND_CODE:
        for factor in getclosurevars(function).nonlocals["mask_functions"]:
            yield from _factors(factor)
    else:
        yield function


def _window_of(function: MaskFunction) -> int | None:
    windows, causal = [], False
    for factor in _factors(function):
        if factor is masking_utils.causal_mask_function:
            causal = True
        elif getattr(factor, "__code__", None) is _WINDOW_CODE:
            windows.append(getclosurevars(factor).nonlocals["sliding_window"])
        else:
            name = getattr(factor, "__qualname__", repr(factor)).partition(".<locals>")[0]
            raise ValueError(f"attention_mask: kvfold cannot honour this model's {name}")
    if not causal:
        raise ValueError("attention_mask: kvfold takes only causal masks")
    return min(windows, default=None)
