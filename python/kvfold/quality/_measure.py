"""Scores the end of a text under each recipe, against the uncompressed cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm
from transformers import Cache

from kvfold.quality._recipes import Filled, Prompt
from kvfold.transformers._layer import BLOCK_TOKENS

_PROMPT_CHUNK = 1024


@dataclass(frozen=True)
class Result:
    recipe: str
    """"uncompressed", "kvfold" for KvfoldCache's defaults, or "upstream"."""
    format: str
    bytes_per_token: float
    perplexity: float
    perplexity_change: float
    perplexity_change_error: float
    """One standard error."""
    kl_divergence: float
    top1_agreement: float
    widened_layers: list[int]


@torch.inference_mode()
def measure(model: Any, ids: torch.Tensor, scored: int, formats: Sequence[str]) -> list[Result]:
    """Predicts the last `scored` of the tokens. The first result is the uncompressed cache's."""
    inputs, targets = ids[:-1].to(model.device), ids[-scored:].to(model.device)
    stock_attention = model.config._attn_implementation
    prompt = Prompt(model.config, len(ids))
    total = len(inputs) + 2 * len(formats) * scored
    with tqdm(total=total, desc="prompt", unit="token", leave=False, disable=None) as progress:

        def predict(tokens: torch.Tensor, chunk: int, cache: Cache, kept: int) -> Iterator[Any]:
            for part in tokens.split(chunk):
                logits = model(part[None], past_key_values=cache, logits_to_keep=kept).logits
                progress.update(len(part))
                yield logits[0].float().log_softmax(dim=-1)

        # In a block at a time, each token finds the same tokens packed as if it were generated.
        def score(filled: Filled) -> torch.Tensor:
            return torch.cat(list(predict(inputs[-scored:], BLOCK_TOKENS, filled.cache, kept=0)))

        def result(recipe: str, format: str, filled: Filled, found: torch.Tensor) -> Result:
            return Result(
                recipe,
                format,
                bytes_per_token=filled.nbytes() / len(inputs),
                widened_layers=filled.widened_layers(),
                **_compare(found, expected, targets),
            )

        model.set_attn_implementation("kvfold")
        try:
            list(predict(inputs[:-scored], _PROMPT_CHUNK, prompt.cache, kept=1))
            model.set_attn_implementation(stock_attention)
            filled = prompt.uncompressed()
            expected = score(filled)
            results = [result("uncompressed", "bf16", filled, expected)]
            model.set_attn_implementation("kvfold")
            for format in formats:
                progress.set_description(format)
                for recipe, fill in (
                    ("kvfold", prompt.with_kvfold),
                    ("upstream", prompt.as_upstream),
                ):
                    filled = fill(format)
                    results.append(result(recipe, format, filled, score(filled)))
        finally:
            model.set_attn_implementation(stock_attention)
    return results


def _compare(found: torch.Tensor, expected: torch.Tensor, targets: torch.Tensor) -> dict[str, Any]:
    """Takes log-probabilities, [tokens, vocabulary]."""
    losses, expected_losses = (-x.gather(1, targets[:, None]).double() for x in (found, expected))
    extra = losses - expected_losses
    ratio = extra.mean().exp().item()
    divergences = torch.nn.functional.kl_div(found, expected, reduction="none", log_target=True)
    return {
        "perplexity": losses.mean().exp().item(),
        "perplexity_change": ratio - 1,
        "perplexity_change_error": ratio * extra.std().item() / math.sqrt(len(extra)),
        "kl_divergence": divergences.sum(dim=1).mean().item(),
        "top1_agreement": (found.argmax(dim=1) == expected.argmax(dim=1)).double().mean().item(),
    }
