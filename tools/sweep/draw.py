"""Draws cases at random, each as a line of options for `kvfold bench`."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

K = 1024
WORK_WEIGHTS = {"decode": 55, "drafts": 15, "prefill": 18, "store": 12}
GROWTH = 10

_ANY_CONTEXT, _USUAL_CONTEXT = (128, K * K), (4 * K, 32 * K)
# These keep a call within a few milliseconds.
_MOST_CACHE_BYTES = 2**32
_MOST_FLOPS = 2e12

_USUAL_FORMATS = (
    *("bf16", "fp8", "f16/turbo3", "turbo3", "turbo4"),
    *("turboquant_k8v4", "turboquant_4bit_nc", "turboquant_3bit_nc") * 2,
)
_LAYOUT_WEIGHTS = {"head-major": 5, "token-major": 3, "separate": 2}
_PAGE_SIZES = ("1", "4", "8", "32", "48", "64", "128", "256", "1k", "unpaged")

T = TypeVar("T")


@dataclass(frozen=True)
class Layer:
    name: str
    query_heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class _Part:
    count: int
    shortest: int
    longest: int
    queries: int

    def __str__(self) -> str:
        lengths = "-".join(map(str, sorted({self.shortest, self.longest})))
        return f"{self.count}x{lengths}" + (f":{self.queries}" if self.queries > 1 else "")

    def grown(self) -> "_Part":
        return replace(self, shortest=GROWTH * self.shortest, longest=GROWTH * self.longest)


def _weighted(rng: random.Random, weights: dict[T, int]) -> T:
    return rng.choices(list(weights), list(weights.values()))[0]


def _between(rng: random.Random, least: int, most: int) -> int:
    """Even on a log scale. Half are powers of two."""
    exponent = rng.uniform(math.log2(least), math.log2(most))
    number = round(2 ** (round(exponent) if rng.random() < 0.5 else exponent))
    return min(max(number, least), most)


def _parts(rng: random.Random, work: str, contexts: tuple[int, int]) -> list[_Part]:
    queries = {
        "decode": 1,
        "drafts": rng.choice((2, 3, 4, 4)),
        "prefill": _between(rng, 16, 8 * K),
    }[work]
    count = _between(rng, 1, 16 if work == "prefill" else 256)
    length = _between(rng, max(contexts[0], queries), contexts[1])
    kind = _weighted(rng, {"even": 6, "ragged": 2, "one long": 2}) if count > 1 else "even"
    if kind == "one long":
        short = _between(rng, 128, max(128, length // 16))
        others = _Part(count - 1, short, short, 1 if work == "prefill" else queries)
        return [_Part(1, length, length, queries), others]
    shortest = max(length // 16, queries) if kind == "ragged" else length
    return [_Part(count, shortest, length, queries)]


def _affordable(parts: list[_Part], layer: Layer, slot_bytes: int) -> bool:
    tokens = sum(part.count * part.longest for part in parts)
    pairs = sum(part.count * part.longest * part.queries for part in parts)
    cache_bytes = tokens * layer.kv_heads * slot_bytes * max(layer.head_dim / 128, 0.75)
    flops = 4 * pairs * layer.query_heads * layer.head_dim
    queries = sum(part.count * part.queries for part in parts)
    return cache_bytes <= _MOST_CACHE_BYTES and flops <= _MOST_FLOPS and queries <= 8 * K


def _batches(
    rng: random.Random, work: str, layer: Layer, slot_bytes: int, growth: bool
) -> list[list[_Part]]:
    while True:
        parts = _parts(rng, work, _USUAL_CONTEXT if growth else _ANY_CONTEXT)
        batches = [parts, [part.grown() for part in parts]] if growth else [parts]
        if _affordable(batches[-1], layer, slot_bytes):
            return batches


def _options(
    rng: random.Random, work: str, layer: Layer, slot_bytes: dict[str, int], growth: bool
) -> Iterator[str]:
    format_name = rng.choice(_USUAL_FORMATS if rng.random() < 0.65 else list(slot_bytes))
    yield f"-m {layer.name} -f {format_name}"
    page_sizes: Sequence[str] = _PAGE_SIZES
    if work == "store":
        yield f"--op store --tokens {_between(rng, 1, 16 * K)}"
    else:
        batches = _batches(rng, work, layer, slot_bytes[format_name], growth)
        yield "-s " + ",".join("+".join(map(str, parts)) for parts in batches)
        if len(batches[0]) > 1:  # Unpaged, each short sequence would take the long one's memory.
            page_sizes = _PAGE_SIZES[:-1]
        if rng.random() < 0.1:
            yield f"--window {_between(rng, 128, 8 * K)}"
        if rng.random() < 0.1:
            yield "--exact-tail" if work == "prefill" else "--exact-window 256"
        if rng.random() < 0.03:
            yield "--alibi"
    if (layout := _weighted(rng, _LAYOUT_WEIGHTS)) != "head-major":
        yield f"--layout {layout}"
    if rng.random() < 0.4:
        yield f"--page-size {rng.choice(page_sizes)}"
    if rng.random() < 0.08:
        yield "--key-balance"
    if rng.random() < 0.1:
        yield "--portable"


def draw(
    seed: int, works: Sequence[str], layers: list[Layer], slot_bytes: dict[str, int], growth: bool
) -> Iterator[str]:
    """Never ends. With `growth`, each line has a usual size and the same with longer contexts.

    `slot_bytes` has every format's, at head size 128.
    """
    rng = random.Random(seed)
    weights = {work: WORK_WEIGHTS[work] for work in works}
    while True:
        work = _weighted(rng, weights)
        yield " ".join(_options(rng, work, rng.choice(layers), slot_bytes, growth))
