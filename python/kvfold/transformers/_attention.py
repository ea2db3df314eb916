"""The attention function that models call."""

from typing import Any

import torch

from kvfold.transformers._exact import ExactTokens
from kvfold.transformers._mask import Mask
from kvfold.transformers._view import View, no_pages

# Models pass these through to attention. They do not change it, or the mask already holds them.
_WITHOUT_EFFECT = frozenset({
    "cache_position", "labels", "logits_to_keep", "num_items_in_batch", "output_hidden_states",
    "output_router_logits", "position_ids", "return_dict", "sliding_window", "use_cache",
})  # fmt: skip


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: View | torch.Tensor,
    value: View | torch.Tensor,
    attention_mask: object,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if not isinstance(attention_mask, Mask) or is_causal is False:
        raise ValueError(
            f"attention_mask: {type(module).__name__} was given a 4D mask or is not causal, which "
            "kvfold cannot honour. Pass a 2D mask, and give encoders another attn_implementation"
        )
    if dropout:
        raise ValueError("dropout: kvfold has none in attention. Call model.eval()")
    for name, setting in others.items():
        if name not in _WITHOUT_EFFECT and setting is not None and setting is not False:
            raise ValueError(f"{name}: kvfold's attention cannot honour it")
    if not isinstance(key, View):
        assert isinstance(value, torch.Tensor)
        exact = ExactTokens(key.transpose(1, 2).contiguous(), value.transpose(1, 2).contiguous())
        dropped = attention_mask.columns - exact.capacity
        key = View(no_pages(exact.keys), exact, exact.capacity, dropped)
    sinks = None if s_aux is None else s_aux.float()
    return key.attend(query, attention_mask, scaling, softcap, sinks), None
