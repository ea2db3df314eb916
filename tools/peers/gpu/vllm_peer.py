"""vLLM's TurboQuant store, decode and continuation prefill, from its source tree."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from tools.oracle.inputs import PAGE_SIZE
from tools.oracle.vllm_kernels import TurboQuantLayer, Vllm
from tools.peers.gpu import reference
from tools.peers.gpu.cases import HEAD_DIM, KV_HEADS, QUERY_HEADS, Case
from tools.peers.gpu.sampling import cold_copies
from tools.peers.gpu.sdpa_peer import causal_flash
from tools.peers.gpu.trial import DEVICE, TorchGraph, Trial, random_vectors, shuffled_page_table

# Upstream's default comes first. It leaves most of a GPU idle when there is one sequence.
_SPLITS = (32, 64, 128, 256)
# A store is compared with its input, from which 3-bit codes are about 0.2 away.
_STORE_TOLERANCE = 0.5
_PAGES_PER_LOAD = 2048


def _flash_attn_varlen(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **_: object
) -> torch.Tensor:
    return causal_flash(q[None], k[None], v[None])[0]


def _scratch(*specs: tuple[tuple[int, ...], torch.dtype]) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device=DEVICE) for shape, dtype in specs]


class VllmPeer(TurboQuantLayer):
    def __init__(self, tree: Path, preset: str) -> None:
        vllm = Vllm(tree)
        super().__init__(vllm, preset, KV_HEADS, HEAD_DIM)
        backend = vllm.tree.module("turboquant_attn")
        # The tree is not built, so torch supplies FlashAttention-2 and the scratch memory.
        backend.flash_attn_varlen_func = _flash_attn_varlen
        backend.current_workspace_manager = lambda: SimpleNamespace(get_simultaneous=_scratch)
        self._longest_decoded_chunk = backend._CONTINUATION_DECODE_THRESHOLD

    def _stored(self, pages: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        """What upstream reads back: [keys and values, batch, tokens, heads, head_dim]."""
        parts = []
        for part in pages[table.flatten()].split(_PAGES_PER_LOAD):
            # load() reads one page, so the pages pose as more heads of it.
            loaded = self.load(part.flatten(0, 1)[None], PAGE_SIZE)
            sides = torch.stack([loaded["loaded_keys"].half(), loaded["loaded_values"]])
            parts.append(sides.unflatten(2, (-1, KV_HEADS)).transpose(1, 2))
        return torch.cat(parts, dim=1).view(2, len(table), -1, KV_HEADS, HEAD_DIM)

    def trials(self, case: Case) -> Iterator[Trial]:
        table = shuffled_page_table(case, PAGE_SIZE)
        slots = (table.view(-1, 1) * PAGE_SIZE + torch.arange(PAGE_SIZE, device=DEVICE)).flatten()
        vectors = random_vectors(2, len(slots), KV_HEADS)
        pages = self.store({"keys": vectors[0], "values": vectors[1], "slots": slots})["pages"]
        if case.work == "store":
            yield self._store_trial(vectors, pages, table, slots)
        else:
            yield from self._attend_trials(case, pages, table)

    def _store_trial(
        self, vectors: torch.Tensor, pages: torch.Tensor, table: torch.Tensor, slots: torch.Tensor
    ) -> Trial:
        copies = cold_copies(vectors.nbytes + pages.nbytes)
        inputs = [vectors.clone() for _ in range(copies)]
        caches = [pages.clone() for _ in range(copies)]

        def store(copy: int) -> torch.Tensor:
            self._impl.do_kv_cache_update(self._layer, *inputs[copy], caches[copy], slots)
            return caches[copy]

        def error_of(written: torch.Tensor) -> float:
            return reference.worst_error(vectors, self._stored(written, table))

        return Trial("", copies, partial(TorchGraph, store), error_of, _STORE_TOLERANCE)

    def _attend_trials(
        self, case: Case, pages: torch.Tensor, table: torch.Tensor
    ) -> Iterator[Trial]:
        caches = [pages.clone() for _ in range(cold_copies(pages.nbytes))]
        queries = random_vectors(case.batch, case.queries, QUERY_HEADS)
        keys, values = self._stored(pages, table)
        error_of = partial(reference.worst_error, reference.attend(queries, keys, values))
        cached = case.tokens - case.queries
        # Upstream takes the chunk uncompressed. Giving it the stored values keeps one reference.
        new_keys, new_values = (side[0, cached:].to(queries.dtype) for side in (keys, values))

        def dequantize_and_attend(copy: int) -> torch.Tensor:
            cache = caches[copy].transpose(1, 2)
            tables = (self._layer._tq_Pi, self._layer._tq_centroids)
            chunk = (queries[0], new_keys, new_values)
            out: torch.Tensor = self._impl._continuation_prefill(
                self._layer, *chunk, cache, table, cached, case.tokens, *tables
            )
            return out

        # To the decode kernel, each query of a chunk is a sequence that ends at that query.
        lengths = torch.arange(cached + 1, case.tokens + 1, dtype=torch.int32, device=DEVICE)
        sequences = {
            "queries": queries.flatten(0, 1),
            "page_table": table.repeat_interleave(case.queries, dim=0),
            "seq_lens": lengths.repeat(case.batch),
        }

        def decode(splits: int, copy: int) -> torch.Tensor:
            self._impl.max_num_kv_splits = splits
            return self.attend(sequences | {"pages": caches[copy]})["out"]

        if case.work == "decode":
            calls = {f"{splits} splits": partial(decode, splits) for splits in _SPLITS}
        else:
            calls = {"dequantize": partial(dequantize_and_attend)}
            if case.queries <= self._longest_decoded_chunk:
                calls["decode kernel"] = partial(decode, _SPLITS[0])
        for setting, call in calls.items():
            yield Trial(setting, len(caches), partial(TorchGraph, call), error_of)
