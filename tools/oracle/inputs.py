"""Seeded inputs for the oracles. tests/goldens/README.md describes the tensors."""

import math

import torch

Tensors = dict[str, torch.Tensor]

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
PAGE_SIZE = 16
# Fills a cache before a store, so that a stray or missing write shows.
UNWRITTEN = 0xA5
# Load goldens cover this many slots from 0: ordinary vectors, then the first awkward ones.
LOADED_SLOTS = 8

_KV_HEADS = 2
_QUERY_HEADS = 6
_SHORT, _LONG = 4, 19


def _normal(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _int32(values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _awkward(seed: int, head_dim: int) -> torch.Tensor:
    noise = _normal(seed, _KV_HEADS, head_dim)
    index = torch.arange(head_dim).expand_as(noise)
    rows = [
        torch.zeros_like(noise),
        torch.full_like(noise, -1.5),
        noise * 1000,  # Saturates e4m3.
        noise * 1e-4,  # Scales are subnormal in f16.
        torch.where(index == 5, 60000.0, noise),  # Saturates e5m2.
        (index == 3).float(),
        index % 31 / 2,  # Halfway between minmax4's levels.
        index % 15 / 2,  # Halfway between minmax3's.
        noise.abs() + 5,  # Zero is below the range,
        -noise.abs() - 5,  # and above it.
        (index % 17 - 8) / 2 * torch.where(index % 32 == 0, 2, 1),  # Halfway between q4_0's.
        torch.where(index % 32 == 0, 127.0, index % 32 - 15.5),  # Halfway between q8_0's.
    ]
    return torch.stack(rows)


def paged(dtype: str, head_dim: int) -> Tensors:
    """Two sequences on shuffled pages, awkward vectors that neither sees, and NaN padding rows."""

    def rows(seed: int) -> torch.Tensor:
        padding = torch.full((2, _KV_HEADS, head_dim), math.nan)
        short, long = _normal(seed, _SHORT + _LONG, _KV_HEADS, head_dim).split([_SHORT, _LONG])
        return torch.cat([short, _awkward(seed + 1, head_dim), padding, long]).to(DTYPES[dtype])

    # Page 0 holds the short sequence and the awkward vectors; the long one is on pages 2 and 1.
    long_slots = [*range(2 * PAGE_SIZE, 3 * PAGE_SIZE), *range(PAGE_SIZE, _LONG)]
    return {
        "keys": rows(head_dim),
        "values": rows(head_dim + 1000),
        "slots": _int32([*range(PAGE_SIZE), -1, -7, *long_slots]),
        "queries": _normal(head_dim + 2000, 2, _QUERY_HEADS, head_dim).to(DTYPES[dtype]),
        "page_table": _int32([[2, 1], [0, 0]]),
        "seq_lens": _int32([_LONG, _SHORT]),
    }


def unpaged(dtype: str, head_dim: int) -> Tensors:
    """The first page of `paged`: ordinary and awkward vectors, in order."""
    tensors = paged(dtype, head_dim)
    return {name: tensors[name][:PAGE_SIZE] for name in ("keys", "values", "slots")}


def fp8_boundaries(dtype: str) -> Tensors:
    """Every FP8 value, every tie between two, and the numbers next to each."""
    grid = (torch.arange(1024) << 6).to(torch.int16).view(torch.float16)
    grid = grid.nan_to_num(0, 0, 0).to(DTYPES[dtype])
    neighbours = [grid.nextafter(torch.full_like(grid, end)) for end in (-math.inf, math.inf)]
    rows = torch.cat([grid, *neighbours]).reshape(-1, 1, 256)
    return {"keys": rows, "values": rows, "slots": torch.arange(len(rows), dtype=torch.int32)}


def bulk(dtype: str, head_dim: int, vectors: int) -> Tensors:
    """Keys and values of sizes from 0.01 to 300, in shuffled slots."""
    heads = 8
    tokens = -(-vectors // heads)

    def rows(seed: int) -> torch.Tensor:
        sizes = torch.logspace(-2, 2.5, tokens)[:, None, None]
        return (_normal(seed, tokens, heads, head_dim) * sizes).to(DTYPES[dtype])

    slots = torch.randperm(tokens, generator=torch.Generator().manual_seed(0))
    return {"keys": rows(1), "values": rows(2), "slots": slots}


def attention_options(head_dim: int) -> dict[str, Tensors]:
    """Named sets of attend arguments that add to, or replace, those of `paged`."""
    window = {"window": _int32([5])}
    softcap = {"softcap": torch.tensor([1.5])}
    sinks = {"sinks": torch.linspace(-2, 3, _QUERY_HEADS)}
    alibi = {"alibi": 0.5 ** torch.arange(1, _QUERY_HEADS + 1)}
    chunk = {
        "queries": _normal(3, 12, _QUERY_HEADS, head_dim).half(),
        "query_starts": _int32([0, 8, 12]),
    }
    return {
        "window": window,
        "softcap": softcap,
        "sinks": sinks,
        "alibi": alibi,
        "all": window | softcap | sinks | alibi,
        "chunk": chunk,
        "chunk_window_softcap_alibi": chunk | window | softcap | alibi,
        "chunk_sinks": chunk | sinks,
        # With a window too, upstream drops values that its own mask lets through.
        # oracle[attend-window-values]: triton_unified_attention.py:564-578
        "bidirectional": chunk | {"causal": _int32([0])},
    }


def partial_results() -> Tensors:
    """Two attention results to merge. In some rows one is empty, or both are."""
    tensors: Tensors = {}
    for seed, (part, empty_rows) in enumerate({"a": [0, 2], "b": [1, 2]}.items()):
        out, lse = _normal(seed, 6, 3, 80), _normal(seed + 2, 6, 3) * 4
        out[empty_rows], lse[empty_rows] = 0, -math.inf
        lse[3] += 500  # Beyond the range of exp.
        tensors |= {f"{part}_out": out, f"{part}_lse": lse}
    return tensors
