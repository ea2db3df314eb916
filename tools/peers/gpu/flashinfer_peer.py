"""FlashInfer's XQA decode over a paged bf16 or FP8 cache."""

from collections.abc import Iterator
from functools import partial

import flashinfer
import torch

from tools.peers.gpu import reference
from tools.peers.gpu.cases import KV_HEADS, QUERY_HEADS, Case
from tools.peers.gpu.sampling import cold_copies
from tools.peers.gpu.trial import (
    ATTENTION_TOLERANCE,
    DEVICE,
    TorchGraph,
    Trial,
    random_vectors,
    shuffled_page_table,
)

_PAGE_SIZES = (16, 128)
# XQA splits a sequence in proportion to the number of multiprocessors that it is told of.
_SPLIT_FACTORS = (1, 2, 4)
# Hopper's FP8 kernel also rounds queries and probabilities to e4m3, each by about 3%.
_CACHES = {"bf16": (torch.bfloat16, ATTENTION_TOLERANCE), "fp8": (torch.float8_e4m3fn, 0.1)}
_SCRATCH_BYTES, _SEMAPHORE_BYTES = 128 << 20, 8 << 20


class FlashInferPeer:
    def __init__(self, format_name: str) -> None:
        self._dtype, self._tolerance = _CACHES[format_name]
        self._multiprocessors = torch.cuda.get_device_properties(DEVICE).multi_processor_count
        self._scratch = [
            torch.zeros(size, dtype=torch.uint8, device=DEVICE)
            for size in (_SCRATCH_BYTES, _SEMAPHORE_BYTES)
        ]

    def trials(self, case: Case) -> Iterator[Trial]:
        for page_size in _PAGE_SIZES:
            yield from self._paged_trials(case, page_size)

    def _paged_trials(self, case: Case, page_size: int) -> Iterator[Trial]:
        table = shuffled_page_table(case, page_size)
        pages = random_vectors(table.numel(), 2, KV_HEADS, page_size).to(self._dtype)
        caches = [pages.clone() for _ in range(cold_copies(pages.nbytes))]
        queries = random_vectors(case.batch, 1, QUERY_HEADS)
        out = torch.empty_like(queries)
        lengths = torch.full((case.batch, 1), case.tokens, dtype=torch.int32, device=DEVICE)
        keys, values = (
            side[table].transpose(2, 3).flatten(1, 2) for side in pages.bfloat16().unbind(1)
        )
        error_of = partial(reference.worst_error, reference.attend(queries, keys, values))

        def decode(split_factor: int, copy: int) -> torch.Tensor:
            flashinfer.xqa(
                *(queries, *caches[copy].unbind(1), table, lengths, out, *self._scratch),
                num_kv_heads=KV_HEADS,
                page_size=page_size,
                kv_layout="HND",
                sm_count=split_factor * self._multiprocessors,
            )
            return out

        for factor in _SPLIT_FACTORS:
            setting = f"XQA, pages of {page_size}, splits x{factor}"
            record = partial(TorchGraph, partial(decode, factor))
            yield Trial(setting, len(caches), record, error_of, self._tolerance)
