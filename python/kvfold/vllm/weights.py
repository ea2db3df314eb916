"""What a layer's weights say about its keys and queries, before it has seen a token."""

from typing import NamedTuple

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from kvfold.vllm.ranks import gather
from kvfold.vllm.rotary import Rotary, draws

# The projection's matrix may be quantized or repacked, so it is not read. This stands for the
# spread of its output.
_CONTENT_SPREAD = 1.5


class Side(NamedTuple):
    """The keys' or the queries' path from the projection to RoPE. Each is [heads, head_dim]."""

    bias: torch.Tensor
    norm_weight: torch.Tensor | None

    def samples(self, rotary: Rotary) -> torch.Tensor:
        # Every head gets the same content, in pairs of opposite sign so that its mean is zero.
        content = _CONTENT_SPREAD * draws().normal[:, None, : self.bias.shape[1]]
        vectors = self.bias + torch.stack([content, -content])
        if self.norm_weight is not None:
            vectors = vectors * vectors.square().mean(-1, keepdim=True).rsqrt() * self.norm_weight
        return rotary.turn(vectors).flatten(0, 1).float()


class Weights(NamedTuple):
    """Of all of the layer's heads, however they are split over ranks."""

    keys: Side
    queries: Side
    local_kv_heads: slice

    def samples(self, rotary: Rotary) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys.samples(rotary), self.queries.samples(rotary)


def read_weights(layer: Attention, parent: torch.nn.Module) -> Weights | None:
    """None if the keys have neither a bias nor a norm, under the names that vLLM's models use."""
    projection = getattr(parent, "qkv_proj", None)
    bias = getattr(projection, "bias", None)
    key_norm, query_norm = (_norm_weight(parent, name) for name in ("k_norm", "q_norm"))
    if bias is None and key_norm is None:
        return None

    dim, heads, kv_heads = layer.head_size, layer.num_heads, layer.num_kv_heads
    sizes = [heads * dim, kv_heads * dim, kv_heads * dim]
    if bias is None or bias.numel() != sum(sizes):
        bias = torch.zeros(sum(sizes))
    query_bias, key_bias, _ = _on_host(bias).split(sizes)

    ranks, rank = getattr(projection, "tp_size", 1), getattr(projection, "tp_rank", 0)
    shard = ((key_bias, key_norm), (query_bias, query_norm))
    shards = gather(shard, get_tp_group()) if ranks > 1 else [shard]
    copies = kv_head_copies(parent)
    first = rank // copies * kv_heads
    return Weights(
        keys=_join([keys for keys, _ in shards[::copies]], dim),
        queries=_join([queries for _, queries in shards], dim),
        local_kv_heads=slice(first, first + kv_heads),
    )


def kv_head_copies(parent: torch.nn.Module) -> int:
    """With more ranks than KV heads, this many neighbouring ranks hold the same one."""
    return getattr(getattr(parent, "qkv_proj", None), "num_kv_head_replicas", 1)


def _on_host(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach().to("cpu", torch.float64).flatten()


def _norm_weight(parent: torch.nn.Module, name: str) -> torch.Tensor | None:
    norm = getattr(parent, name, None)
    weight = getattr(norm, "weight", None)
    if weight is None:
        return None
    return _on_host(weight) + (1 if isinstance(norm, GemmaRMSNorm) else 0)


def _join(shards: list[tuple[torch.Tensor, torch.Tensor | None]], dim: int) -> Side:
    bias = torch.cat([bias for bias, _ in shards]).view(-1, dim)
    norms = [norm for _, norm in shards if norm is not None]
    # A norm has one weight for every head, or all heads' weights, or this rank's.
    for parts in (norms[:1], norms):
        if sum(map(len, parts)) in (dim, bias.numel()):
            return Side(bias, torch.cat(parts).view(-1, dim))
    return Side(bias, None)
