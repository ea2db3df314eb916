"""The attention metadata of one step."""

from dataclasses import dataclass

import torch
from vllm.v1.attention.backend import AttentionMetadata


@dataclass
class Batch(AttentionMetadata):
    """Its tensors are on the device, at addresses that stay the same from step to step."""

    num_actual_tokens: int
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_starts: torch.Tensor | None
    """None if each sequence has one query."""
    causal: bool
    # Only for decode context parallelism.
    query_lens: torch.Tensor | None = None
    local_context_lens: torch.Tensor | None = None
    """How many of the tokens before this step's are on this rank."""
