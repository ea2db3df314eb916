"""Allocating and passing NumPy arrays. _torch_arrays.py has the same names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfold import _library

call = _library.call


def empty_like(array: NDArray[Any]) -> NDArray[Any]:
    return np.empty(array.shape, array.dtype)


def empty_floats(_like: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    return np.empty(shape, np.float32)


def zeros(shape: Sequence[int], dtype: str, _device: object) -> NDArray[Any]:
    return np.zeros(shape, dtype)


def without_gradient(result: NDArray[Any], _source: NDArray[Any]) -> NDArray[Any]:
    return result
