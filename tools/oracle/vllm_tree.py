"""Imports vLLM's kernels from a source tree, without building or installing the engine."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language

from tools.anchor_lint.blobs import blob_id

# These run unchanged. Every other vllm module is engine plumbing, and is replaced.
REAL_MODULES = (
    "vllm.model_executor.layers.quantization.turboquant.centroids",
    "vllm.model_executor.layers.quantization.turboquant.config",
    "vllm.utils.torch_utils",
    "vllm.v1.attention.backends.turboquant_attn",
    "vllm.v1.attention.ops.triton_attention_helpers",
    "vllm.v1.attention.ops.triton_decode_attention",
    "vllm.v1.attention.ops.triton_merge_attn_states",
    "vllm.v1.attention.ops.triton_reshape_and_cache_flash",
    "vllm.v1.attention.ops.triton_turboquant_decode",
    "vllm.v1.attention.ops.triton_turboquant_store",
    "vllm.v1.attention.ops.triton_unified_attention",
    "vllm.v1.kv_cache_interface",
)


class _InertType(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Inert

    def __getitem__(cls, _: object) -> type:
        return cls


class _Inert(metaclass=_InertType):
    """Stands for any base class, logger or setting that has no effect on a kernel's result."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(_Inert, name)


class Platform:
    """The questions that the kernels' launchers ask about the machine: a recent NVIDIA GPU."""

    # The Triton store writes whichever FP8 type the platform names.
    fp8 = torch.float8_e4m3fn

    def fp8_dtype(self) -> torch.dtype:
        return self.fp8

    def has_device_capability(self, capability: int) -> bool:
        return bool(torch.cuda.get_device_capability() >= divmod(capability, 10))

    def is_device_capability_family(self, capability: int) -> bool:
        return bool(torch.cuda.get_device_capability()[0] == capability // 10)

    def is_cuda_alike(self) -> bool:
        return True

    def is_rocm(self) -> bool:
        return False

    def is_xpu(self) -> bool:
        return False


class VllmTree(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, root: Path) -> None:
        self.platform = Platform()
        self._root = root
        self._paths = {name: name.replace(".", "/") + ".py" for name in REAL_MODULES}
        self.blobs = {path: blob_id((root / path).read_bytes()) for path in self._paths.values()}
        self._replacements = {
            "current_platform": self.platform,
            "triton": triton,
            "tl": triton.language,
            "get_fp8_min_max": lambda: (-448.0, 448.0),
            "is_workspace_manager_initialized": lambda: False,
            # Releases after the pin ask for these.
            "is_flydsl_available": lambda: False,
            "is_torch_equal_or_newer": lambda _: False,
            "triton_kernel_dispatcher_with_warmup": lambda *_, **__: lambda function: function,
        }
        sys.meta_path.insert(0, self)

    def module(self, last_name: str) -> Any:
        (name,) = (name for name in REAL_MODULES if name.endswith("." + last_name))
        return importlib.import_module(name)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in self._paths:
            source = self._root / self._paths[fullname]
            return importlib.util.spec_from_file_location(fullname, source)
        if fullname.partition(".")[0] == "vllm":
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._replacements, __getattr__=lambda name: getattr(_Inert, name))
