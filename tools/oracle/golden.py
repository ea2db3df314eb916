"""Writes one golden file with its provenance."""

import json
from collections.abc import Mapping
from pathlib import Path

import tomllib
import torch
from safetensors.torch import save_file

from tools.oracle.inputs import Tensors

_UPSTREAMS = Path(__file__).parents[2] / "specs/upstreams.toml"


def pin_of(upstream: str) -> str:
    return str(tomllib.loads(_UPSTREAMS.read_text())[upstream]["pin"])


def in_case(case: str, tensors: Tensors) -> Tensors:
    return {f"{case}:{name}": tensor for name, tensor in tensors.items()}


def write(
    folder: Path, upstream: str, name: str, tensors: Tensors, provenance: Mapping[str, object]
) -> None:
    path = folder / f"{upstream}-{name}.safetensors"
    origin = {"upstream": upstream, "pin": pin_of(upstream), "torch": torch.__version__}
    save_file(
        {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()},
        path,
        {"provenance": json.dumps({**origin, **provenance}, sort_keys=True)},
    )
    print(f"{path}: {path.stat().st_size} bytes", flush=True)
