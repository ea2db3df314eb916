"""Allocating torch tensors."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch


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


def refuse_backward(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Makes a backward pass through `result` fail, where it would silently leave attention out."""
    return _RefuseBackward.apply(result, source)  # type: ignore[no-any-return]
