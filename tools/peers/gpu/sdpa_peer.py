"""cuDNN and FlashAttention-2 through torch's SDPA, over a bf16 cache that is not paged."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tools.peers.gpu import reference
from tools.peers.gpu.cases import HEAD_DIM, KV_HEADS, QUERY_HEADS, Case
from tools.peers.gpu.sampling import cold_copies
from tools.peers.gpu.trial import TorchGraph, Trial, random_vectors

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def _sdpa(
    backend: SDPBackend,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Tensors are [batch, tokens, heads, head_dim], with any strides."""
    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


def causal_flash(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    mask = causal_lower_right(queries.shape[1], keys.shape[1])
    return _sdpa(SDPBackend.FLASH_ATTENTION, queries, keys, values, mask)


def _grouped_decode(
    backend: SDPBackend, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    """With a group's heads as queries of one head, each key is read once."""
    grouped = queries.view(len(queries), KV_HEADS, -1, HEAD_DIM).transpose(1, 2)
    return _sdpa(backend, grouped, keys, values).transpose(1, 2)


class SdpaPeer:
    def __init__(self, backend: str) -> None:
        self._backend = getattr(SDPBackend, backend)

    def _settings(self, case: Case) -> Iterator[tuple[str, Attention, bool]]:
        """A name, the call, and whether it is causal."""
        if case.work == "decode":
            yield "GQA", partial(_sdpa, self._backend), True
            yield "heads as queries", partial(_grouped_decode, self._backend), True
        elif self._backend == SDPBackend.FLASH_ATTENTION:
            yield "causal", causal_flash, True
        else:
            # SDPA can give cuDNN a lower-right mask only as a dense bias, so it attends to all.
            yield "no mask", partial(_sdpa, self._backend), False

    def trials(self, case: Case) -> Iterator[Trial]:
        queries = random_vectors(case.batch, case.queries, QUERY_HEADS)
        cache = random_vectors(2, case.batch, KV_HEADS, case.tokens).transpose(2, 3)
        caches = [cache.clone() for _ in range(cold_copies(cache.nbytes))]

        def call(attention: Attention, copy: int) -> torch.Tensor:
            return attention(queries, caches[copy][0], caches[copy][1])

        for setting, attention, causal in self._settings(case):
            expected = reference.attend(queries, cache[0], cache[1], causal)
            record = partial(TorchGraph, partial(call, attention))
            yield Trial(setting, len(caches), record, partial(reference.worst_error, expected))
