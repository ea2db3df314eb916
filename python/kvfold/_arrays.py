"""Chooses between NumPy and torch, which is optional."""

import re
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from kvfold import _numpy_arrays

HAS_TORCH = find_spec("torch") is not None
if TYPE_CHECKING or HAS_TORCH:
    import torch
    from torch.compiler import is_compiling as is_compiling

    from kvfold import _torch_arrays
    from kvfold._operators import call_operator as call_operator
else:
    call_operator = None

    def is_compiling() -> bool:
        return False


Array: TypeAlias = "np.ndarray[Any, Any] | torch.Tensor"
SameKind = TypeVar("SameKind", "np.ndarray[Any, Any]", "torch.Tensor")
Device: TypeAlias = "str | torch.device"


def kind_of(name: str, array: object) -> ModuleType:
    """The module that allocates arrays like this argument."""
    if HAS_TORCH and isinstance(array, torch.Tensor):
        return _torch_arrays
    if isinstance(array, np.ndarray):
        return _numpy_arrays
    raise TypeError(f"{name}: must be a NumPy array or a torch tensor, not {type(array).__name__}")


def kind_on(device: Device) -> ModuleType:
    """The module that allocates a cache's memory on this device."""
    if gpu_index(device) is None:
        return _numpy_arrays
    if not HAS_TORCH:
        raise ValueError("device: CUDA memory comes from torch, which is not installed")
    return _torch_arrays


def gpu_index(device: Device) -> int | None:
    """None for the CPU."""
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d+))?", str(device))
    if match is None:
        raise ValueError(f"device: is {device!r}, but must be 'cpu', 'cuda' or 'cuda:N'")
    if match[2] is not None:
        return int(match[2])
    if match[1] is None:
        return None
    return torch.cuda.current_device() if HAS_TORCH and torch.cuda.is_available() else 0


def source_of_gradient(*inputs: Any) -> Any:
    """The first of a call's inputs that requires gradients, or None."""
    for array in inputs:
        if array is not None and getattr(array, "requires_grad", False):
            return array
    return None


def without_gradient(result: Any, source: Any) -> Any:
    """Takes a `source` that requires gradients."""
    if is_compiling() or not isinstance(result, torch.Tensor):
        return result
    return _torch_arrays.refuse_backward(result, source)


def held(array: Any) -> Any:
    """An array as a cache keeps it: as a tensor where torch can view it, for torch.compile."""
    if HAS_TORCH and isinstance(array, torch.Tensor):
        # The alias keeps the memory alive, even if the caller gives `array` other memory.
        return array.detach()
    viewable = (
        HAS_TORCH
        and isinstance(array, np.ndarray)
        and array.flags.behaved
        and array.dtype in (np.uint8, np.int64, np.float32)
        and min(array.strides, default=0) >= 0
    )
    return torch.from_numpy(array) if viewable else array
