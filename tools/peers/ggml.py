"""What the CPU and GPU peers share of ggml's C interface."""

import ctypes
import sys
from pathlib import Path
from typing import Any


class InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Ggml:
    """In its calls, Python's int stands for an int64_t, a size or a pointer."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library.resolve()))
        self._library.ggml_type_name.restype = ctypes.c_char_p

    def _call(self, name: str, *arguments: Any) -> int:
        function = self._library[f"ggml_{name}"]
        function.restype = ctypes.c_int64
        return int(function(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments)))

    def _type(self, name: str) -> int:
        # The list of types has no end mark, so the one that is wanted must be in it.
        if name.startswith("turbo") and not hasattr(self._library, "ggml_turbo_wht"):
            sys.exit(f"this ggml has no {name}")
        kind = 0
        while self._library.ggml_type_name(kind) != name.encode():
            kind += 1
        return kind
