"""Attention in f32, to check the peers by. Tensors are [batch, tokens, heads, head_dim]."""

import math

import torch


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, causal: bool = True
) -> torch.Tensor:
    """The queries are the last tokens of their sequences."""
    _, count, query_heads, head_dim = queries.shape
    _, tokens, kv_heads, _ = keys.shape
    positions = torch.arange(tokens, device=keys.device)
    future = positions > positions[-count:, None]
    outputs = []
    # One KV head at a time bounds the memory that the scores take.
    for head, group in enumerate(queries.split(query_heads // kv_heads, dim=2)):
        scaled = group.float() * head_dim**-0.5
        scores = torch.einsum("bqhd,btd->bhqt", scaled, keys[:, :, head].float())
        if causal:
            scores.masked_fill_(future, -math.inf)
        weights = scores.softmax(dim=-1)
        outputs.append(torch.einsum("bhqt,btd->bqhd", weights, values[:, :, head].float()))
    return torch.cat(outputs, dim=2)


def worst_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """The largest relative error of any one vector, or NaN."""
    difference = actual.reshape(expected.shape).float() - expected.float()
    return float((difference.norm(dim=-1) / expected.float().norm(dim=-1)).max())
