"""Decode context parallelism: the ranks of a group share a KV head, and split its tokens."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

import kvfold
from kvfold.vllm.batch import Batch


class ShardLengths:
    """Keeps a Batch's derived lengths where a CUDA graph will look for them again."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        # Padding can make more sequences than the scheduler's limit, but not more than tokens.
        limits = config.scheduler_config
        most = max(limits.max_num_seqs, limits.max_num_batched_tokens)
        self._lengths = torch.zeros(2, most, dtype=torch.int32, device=device)
        self._run_length = config.parallel_config.cp_kv_cache_interleave_size

    def update(self, step: CommonAttentionMetadata) -> tuple[torch.Tensor, torch.Tensor]:
        group = get_dcp_group()
        query_lens, local_lens = self._lengths[:, : step.num_reqs]
        query_lens.copy_(step.query_start_loc.diff())
        context_lens = (step.seq_lens[: step.num_reqs] - query_lens).clamp_(min=0)
        rank = (group.world_size, group.rank_in_group)
        local_lens.copy_(get_dcp_local_seq_lens(context_lens, *rank, self._run_length))
        return query_lens, local_lens


def scratch_bytes(query: torch.Tensor, ranks: int) -> int:
    """A bound on `attend`'s temporaries: the group's queries, and three copies of its outputs."""
    return 4 * ranks * query.numel() * torch.float32.itemsize


def attend(
    cache: kvfold.PagedCache,
    query: torch.Tensor,
    new_tokens: kvfold.ExactTail,
    batch: Batch,
    sinks: torch.Tensor | None,
    **options: Any,
) -> torch.Tensor:
    """Every rank attends with all of the group's heads to its share of the earlier tokens.

    A share's positions have gaps, so no mask can describe it, and none is needed. The new tokens,
    which do need one, are on every rank: each attends to them with its own heads.
    """
    assert batch.query_lens is not None and batch.local_context_lens is not None
    group = get_dcp_group()
    options |= {"query_starts": batch.query_starts, "return_lse": True}

    queries = group.all_gather(query.contiguous(), dim=1)
    share, share_lse = cache.attend(
        queries, batch.block_table, batch.local_context_lens, causal=False, **options
    )
    lse = group.all_gather(share_lse[None], dim=0).logsumexp(dim=0)
    weight = torch.where(lse.isneginf(), 0, (share_lse - lse).exp())
    earlier = group.reduce_scatter(share * weight[..., None], dim=1)
    earlier_lse = lse.chunk(group.world_size, dim=1)[group.rank_in_group]

    options |= {"causal": batch.causal, "sinks": sinks, "tail": new_tokens}
    new, new_lse = cache.attend(query, batch.block_table, batch.query_lens, **options)
    out: torch.Tensor = kvfold.merge(new, new_lse, earlier, earlier_lse)[0]
    return out
