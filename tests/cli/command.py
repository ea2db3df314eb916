"""Runs the real command, on the CPU, and writes files for it."""

import json
import struct
import subprocess
from pathlib import Path

import numpy as np

KVFOLD = Path("kvfold").resolve()
DTYPES = {"float16": "F16", "float32": "F32", "float64": "F64", "uint8": "U8", "uint16": "BF16"}


def run(*words, **options):
    return subprocess.run([KVFOLD, *map(str, words)], capture_output=True, text=True, **options)


def report(*words, **options):
    result = run(*words, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*words):
    result = run(*words)
    assert result.returncode in (1, 2), result.stdout
    return result.stderr


def save(path, tensors, **metadata):
    """Arrays of uint16 hold bf16 bits."""
    header, data = {"__metadata__": metadata}, b""
    for name, array in tensors.items():
        header[name] = {
            "dtype": DTYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [len(data), len(data) + array.nbytes],
        }
        data += np.ascontiguousarray(array).tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path
