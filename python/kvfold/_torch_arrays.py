"""Allocating and passing torch tensors. _numpy_arrays.py has the same names."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling

from kvfold import _library

for _name in ("store", "load", "attend", "merge"):
    torch.library.define(f"kvfold::{_name}", f"({_library.SIGNATURES[_name]}) -> ()")
    torch.library.impl(f"kvfold::{_name}", ("cpu", "cuda"), getattr(_library.native, _name))
    torch.library.register_fake(f"kvfold::{_name}", lambda *_: None)


def call(function: str, arguments: tuple[Any, ...]) -> None:
    # torch's dispatcher costs more than the call itself, so only a compiler gets the operator.
    if is_compiling():
        getattr(torch.ops.kvfold, function)(*arguments)
    else:
        _library.call(function, arguments)


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def empty_floats(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def zeros(shape: Sequence[int], dtype: str, device: Any) -> torch.Tensor:
    # A tensor made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, result: torch.Tensor, _source: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError("backward: kvfold is for inference, and has no gradients")


def without_gradient(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Makes a backward pass through `result` fail, where it would silently leave attention out."""
    if source.requires_grad and not is_compiling():
        return _RefuseBackward.apply(result, source)  # type: ignore[no-any-return]
    return result
