"""Allocating NumPy arrays. _torch_arrays.py has these names too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def empty_like(array: NDArray[Any]) -> NDArray[Any]:
    return np.empty(array.shape, array.dtype)


def empty_floats(_like: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    return np.empty(shape, np.float32)


def zeros(shape: Sequence[int], dtype: str, _device: object) -> NDArray[Any]:
    return np.zeros(shape, dtype)
