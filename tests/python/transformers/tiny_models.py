"""Two-layer models of random weights, one for each feature of attention."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvfold.transformers  # noqa: F401
from tests.python.arrays import DEVICE

VOCABULARY = 97
_BOTH_KINDS = ["sliding_attention", "full_attention"]
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.2,  # Large enough that attention is far from uniform.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FEATURES = {
    "llama": {},
    "mistral": {"sliding_window": 200},
    "gemma2": {"sliding_window": 200, "attn_logit_softcapping": 1.0, "layer_types": _BOTH_KINDS},
    "gpt_oss": {
        "sliding_window": 20,
        "layer_types": _BOTH_KINDS,
        "num_local_experts": 1,
        "num_experts_per_tok": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": 2 * _BOTH_KINDS,
        "num_kv_shared_layers": 2,
        "sliding_window": 200,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
        "initializer_range": 0.02,
    },
}


def tiny_model(kind="llama", attention="kvfold", **changes):
    config = AutoConfig.for_model(kind, **(_COMMON | FEATURES.get(kind, {}) | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for name, weight in model.named_parameters():
        # Gemma 4 does not scale its logits, and leaves that to this weight.
        if kind == "gemma4_text" and name.endswith("q_norm.weight"):
            weight.data /= 8
    return model.eval().to(DEVICE)


def prompts(*lengths):
    """A left-padded batch."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}
