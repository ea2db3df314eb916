"""Saves a Llama model with a large bias on its keys, such as Qwen2.5 has in some layers.

The bias is in every layer's slowest rotary pair, so it turns with position as a real one does. That
pair's queries become zero, so that the bias does not change what the uncompressed model computes.
"""

import argparse
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--norm", type=float, default=900)
    options = parser.parse_args()

    # The biases that the checkpoint lacks start as zeros.
    model = AutoModelForCausalLM.from_pretrained(options.model, attention_bias=True)
    head_dim = model.config.head_dim
    slowest_pair = [head_dim // 2 - 1, head_dim - 1]
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.k_proj.bias.view(-1, head_dim)[:, slowest_pair] = options.norm / math.sqrt(2)
        attention.q_proj.weight.unflatten(0, (-1, head_dim))[:, slowest_pair] = 0
    model.save_pretrained(options.folder)
    AutoTokenizer.from_pretrained(options.model).save_pretrained(options.folder)


if __name__ == "__main__":
    main()
