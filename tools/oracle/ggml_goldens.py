"""Runs the llama.cpp fork's reference quantizers from its libggml-base."""

import ctypes
import itertools
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from tools.oracle import inputs
from tools.oracle.golden import in_case, pin_of
from tools.oracle.inputs import Tensors

# Each codec's writer and reader. ggml's type names are the same as ours.
_FUNCTIONS = {
    "f16": ("ggml_fp32_to_fp16_row", "ggml_fp16_to_fp32_row"),
    "bf16": ("ggml_fp32_to_bf16_row_ref", "ggml_bf16_to_fp32_row"),
    "q8_0": ("quantize_row_q8_0_ref", "dequantize_row_q8_0"),
    "q4_0": ("quantize_row_q4_0_ref", "dequantize_row_q4_0"),
    "turbo2": ("quantize_row_turbo2_0_ref", "dequantize_row_turbo2_0"),
    "turbo3": ("quantize_row_turbo3_0_ref", "dequantize_row_turbo3_0"),
    "turbo4": ("quantize_row_turbo4_0_ref", "dequantize_row_turbo4_0"),
}


def _pointer(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


class Ggml:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library.resolve()))
        self._library.ggml_commit.restype = ctypes.c_char_p
        self._library.ggml_type_name.restype = ctypes.c_char_p
        commit, pin = self._library.ggml_commit().decode(), pin_of("ggml")
        if not commit or not pin.startswith(commit):
            raise ValueError(f"{library} was built from commit {commit!r}, not from {pin}")
        self.provenance = {"device": f"{platform.machine()} CPU"}

    def _block(self, codec: str) -> tuple[int, int]:
        """The elements and bytes in one block."""
        name_of = self._library.ggml_type_name
        kind = next(kind for kind in itertools.count() if name_of(kind) == codec.encode())
        return self._library.ggml_blck_size(kind), self._library.ggml_type_size(kind)

    def round_trip(self, codec: str, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Encodes the last axis, padded with zeros to whole blocks, and decodes it again."""
        write, read = (self._library[name] for name in _FUNCTIONS[codec])
        block_dim, block_bytes = self._block(codec)
        head_dim = rows.shape[-1]
        padded = torch.nn.functional.pad(rows.float(), (0, -head_dim % block_dim)).contiguous()
        row_bytes = padded.shape[-1] // block_dim * block_bytes
        encoded = torch.empty((*rows.shape[:-1], row_bytes), dtype=torch.uint8)
        decoded = torch.empty_like(padded)
        write(_pointer(padded), _pointer(encoded), ctypes.c_int64(padded.numel()))
        read(_pointer(encoded), _pointer(decoded), ctypes.c_int64(padded.numel()))
        if codec.startswith("turbo"):
            for block in decoded.view(-1, block_dim):
                self._library.turbo_cpu_fwht_inverse(_pointer(block), block_dim)
        return encoded, decoded[..., :head_dim]


def _golden(ggml: Ggml, dtype: str, head_dim: int) -> Tensors:
    golden = inputs.unpaged(dtype, head_dim)
    rows = torch.stack([golden["keys"], golden["values"]])
    for codec in _FUNCTIONS:
        streams, decoded = ggml.round_trip(codec, rows)
        # Both sides have one reader, so values stand for keys too.
        loaded = decoded[1, : inputs.LOADED_SLOTS]
        golden |= in_case(codec, {"streams": streams, "loaded_values": loaded})
    return golden


def recipes(ggml: Ggml) -> dict[str, Callable[[], Tensors]]:
    shapes = (("f32", 128), ("f16", 80), ("bf16", 256))
    return {f"{dtype}-d{dim}": partial(_golden, ggml, dtype, dim) for dtype, dim in shapes}
