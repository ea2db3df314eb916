"""A layer's rotary embedding, from the configuration, so that every device gets the same one."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

_SAMPLES = 256
_WIDEST_HEAD = 512
# Those of vLLM's models that run on transformers' modules, which do not say how they pair channels.
_PAIRS_NEIGHBOURS = ("ernie4_5", "glm", "gptj")


class Draws(NamedTuple):
    normal: torch.Tensor
    """[samples, channels]."""
    uniform: torch.Tensor
    """[samples], one in each equal part of 0 to 1."""


@cache
def draws() -> Draws:
    # Unlike torch's generators, this one promises the same numbers in every version.
    generator = np.random.RandomState(0)
    normal = generator.standard_normal((_SAMPLES, _WIDEST_HEAD))
    uniform = (np.arange(_SAMPLES) + generator.random_sample(_SAMPLES)) / _SAMPLES
    return Draws(torch.from_numpy(normal), torch.from_numpy(uniform))


class Rotary(NamedTuple):
    frequencies: torch.Tensor
    """Radians per position, for each pair of channels that turns."""
    magnitude: float
    pairs_neighbours: bool
    positions: int

    def turn(self, vectors: torch.Tensor) -> torch.Tensor:
        """Spreads [..., samples, heads, head_dim] over all positions."""
        pairs = len(self.frequencies)
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
        if self.pairs_neighbours:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        angles = (draws().uniform * self.positions).floor()[:, None, None] * self.frequencies
        turned = torch.complex(vectors[..., first], vectors[..., second])
        turned *= self.magnitude * torch.exp(1j * angles)
        result = vectors.clone()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result


def of_layer(layer: Attention, parent: torch.nn.Module, config: VllmConfig) -> Rotary:
    model = config.model_config.hf_text_config
    positions = config.model_config.max_model_len
    if config.kv_transfer_config is not None:
        # Instances that exchange pages need not have the same limit.
        positions = getattr(model, "max_position_embeddings", positions)

    parameters, layer_type = getattr(model, "rope_parameters", None) or {}, None
    layer_types = getattr(model, "layer_types", None) or ()
    if any(kind in parameters for kind in layer_types):
        # A drafter's layers are numbered after the model's.
        layer_type = layer_types[extract_layer_index(layer.layer_name) % len(layer_types)]
        parameters = parameters.get(layer_type) or {}

    frequencies, magnitude = torch.zeros(0), 1.0
    if scaled := ROPE_INIT_FUNCTIONS.get(parameters.get("rope_type", "default")):
        frequencies, magnitude = scaled(model, seq_len=positions, layer_type=layer_type)
    elif "rope_theta" in parameters:
        pairs = int(layer.head_size * parameters.get("partial_rotary_factor", 1)) // 2
        frequencies = parameters["rope_theta"] ** -(torch.arange(pairs).double() / pairs)

    halves = model.model_type not in _PAIRS_NEIGHBOURS
    halves = getattr(getattr(parent, "rotary_emb", None), "is_neox_style", halves)
    frequencies = frequencies[: layer.head_size // 2].to("cpu", torch.float64)
    return Rotary(frequencies, magnitude, not halves, positions)
