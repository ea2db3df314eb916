"""One sequence's keys and queries in one layer, and what a format does to them."""

from typing import Any, NamedTuple

import torch

import kvfold

# A sequence's first tokens are unlike the rest.
_SINK_TOKENS = 4


class Sample(NamedTuple):
    """Each is [tokens, heads, head_dim]."""

    keys: torch.Tensor
    queries: torch.Tensor

    def without_sinks(self) -> "Sample":
        first = min(_SINK_TOKENS, len(self.keys) - 1)
        return Sample(self.keys[first:], self.queries[first:])

    def condensed(self) -> "Sample":
        """Has the same logit noise, which depends only on the power of the queries' channels."""
        return Sample(self.keys, self.queries.float().square().mean(dim=0, keepdim=True).sqrt())

    def attention(self, layer: Any) -> torch.Tensor:
        """[heads, queries, keys]. In plain torch, as kvfold may not serve this layer's shape."""
        queries, impl = self.queries.float(), layer.impl
        keys = self.keys.float().repeat_interleave(queries.shape[1] // self.keys.shape[1], dim=1)
        logits = impl.scale * torch.einsum("qhd,khd->hqk", queries, keys)
        positions = torch.arange(len(keys), device=keys.device)
        distance = positions[:, None] - positions
        if softcap := getattr(impl, "logits_soft_cap", None):
            logits = softcap * torch.tanh(logits / softcap)
        if (slopes := getattr(impl, "alibi_slopes", None)) is not None:
            logits -= slopes.to(logits)[:, None, None] * distance
        hidden = (distance < 0) | (distance >= (layer.sliding_window or len(keys)))
        total = logits.masked_fill_(hidden, -torch.inf).logsumexp(dim=-1, keepdim=True)
        if (sinks := getattr(impl, "sinks", None)) is not None:
            total = total.logaddexp(sinks.to(total)[:, None, None])
        weights: torch.Tensor = (logits - total).exp()
        return weights

    def misplaced_share(self, layer: Any, format: str, balance: kvfold.KeyBalance | None) -> float:
        """How much of its attention the worst head gives to other tokens, once keys are packed."""
        tokens, heads, dim = self.keys.shape
        shape: dict[str, Any] = {"page_size": tokens, "num_kv_heads": heads, "head_dim": dim}
        cache = kvfold.PagedCache(format, num_pages=1, **shape, device="cpu", key_balance=balance)
        slots = torch.arange(tokens)
        cache.store(self.keys, self.keys, slots)
        packed = Sample(torch.as_tensor(cache.load(slots)[0]), self.queries)
        change = packed.attention(layer) - self.attention(layer)
        return float(change.abs().sum(dim=-1).mean(dim=-1).max()) / 2
