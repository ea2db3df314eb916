"""torch.ops.kvfold, for torch.compile. Eager calls avoid the cost of torch's dispatch."""

from collections.abc import Callable
from typing import Any

import torch

from kvfold._library import SIGNATURES, native


def _define(name: str, parameters: str, function: Callable[..., None]) -> None:
    torch.library.define(f"kvfold::{name}", f"({parameters}) -> ()")
    torch.library.impl(f"kvfold::{name}", ("cpu", "cuda"), function)
    torch.library.register_fake(f"kvfold::{name}", lambda *_: None)


def _define_on_cache(name: str) -> None:
    bind, cache = getattr(native, f"bind_{name}"), SIGNATURES[f"bind_{name}"]
    count = len(cache.split(", "))
    _define(name, f"{cache}, {SIGNATURES[name]}", lambda *all: bind(*all[:count])(*all[count:]))


for _name in ("store", "load", "attend"):
    _define_on_cache(_name)
_define("merge", SIGNATURES["merge"], native.merge)


def call_operator(name: str, arguments: tuple[Any, ...]) -> None:
    getattr(torch.ops.kvfold, name)(*arguments)
