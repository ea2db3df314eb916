"""Small real models, and made-up ones that have what those lack."""

import contextlib
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from tools.vllm_bench.models import import_architecture

DIM = 64
# A layer's key bias is in channels that RoPE hardly turns, as most of Qwen2.5's is, or else in ones
# that it turns too fast for any fixed offset.
STILL_BIAS_LAYERS, TURNING_BIAS_LAYER = (2, 3, 4, 12, 27), 5
RANDOM_TOKENS = torch.randint(512, [200], generator=torch.Generator().manual_seed(0)).tolist()
_ALICE = Path(__file__).parents[3] / "tools/capture_sample/alice.txt"


def _download(name):
    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))


def smollm2():
    return _download("HuggingFaceTB/SmolLM2-135M-Instruct")


def pythia():
    """Its later layers' keys and queries have huge offsets, which come from the activations."""
    import_architecture("GPTNeoXForCausalLM")
    return _download("EleutherAI/pythia-160m")


def text(tokens, model=None):
    """The start of Alice in Wonderland, over and over."""
    tokenizer = Tokenizer.from_file(str((model or smollm2()) / "tokenizer.json"))
    ids = tokenizer.encode(_ALICE.read_text()).ids
    return (ids * (tokens // len(ids) + 1))[:tokens]


def _biased_smollm2():
    config = json.loads((smollm2() / "config.json").read_text())
    weights = load_file(smollm2() / "model.safetensors")
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}.self_attn.{{}}_proj.{{}}".format
        for side in "qkv":
            weight = weights[name(side, "weight")]
            weights[name(side, "bias")] = weight.new_zeros(len(weight))
        key_bias = weights[name("k", "bias")].view(-1, DIM)
        if layer in STILL_BIAS_LAYERS:
            key_bias[:, DIM // 2 - 1] = torch.tensor([300, -200, 120])
        if layer == TURNING_BIAS_LAYER:
            key_bias[:, 16] = 800
            # With no query in that pair of channels, the bias cannot change the exact model.
            weights[name("q", "weight")].unflatten(0, (-1, DIM))[:, 16 :: DIM // 2] = 0
    return config, weights


def _save(folder, config, weights):
    folder.mkdir()
    for path in smollm2().glob("token*.json"):
        shutil.copy(path, folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def biased_qwen2(folder):
    config, weights = _biased_smollm2()
    config |= {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    return _save(folder, config, weights)


def biased_llama_for_two_ranks(folder):
    """The same function with 4 KV heads in place of 3. Nothing reads the fourth."""
    config, weights = _biased_smollm2()
    config |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": DIM}
    config |= {"attention_bias": True}
    for name, weight in list(weights.items()):
        if name.endswith("o_proj.weight"):
            weights[name] = torch.nn.functional.pad(weight, (0, 3 * DIM))
            weights[name.replace("weight", "bias")] = weight.new_zeros(len(weight))
        elif ".self_attn." in name:
            weights[name] = torch.cat([weight, weight[: len(weight) // 3]])
    return _save(folder, config, weights)


def random_model(folder, model_type, **config):
    """Small, with weights large enough for attention to matter."""
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "head_dim": DIM}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | config))
    model.save_pretrained(folder)
    import_architecture(type(model).__name__)
    return folder


@contextlib.contextmanager
def weights_of(folder):
    """Saves what the block changes."""
    weights = load_file(folder / "model.safetensors")
    yield weights
    save_file(weights, folder / "model.safetensors")


def with_key_bias(folder, layer, **config):
    """A random Qwen2, with a layer that needs a balance."""
    # Some releases derive its head size from the hidden size.
    config |= {"hidden_size": 4 * DIM, "max_position_embeddings": 2048}
    with weights_of(random_model(folder, "qwen2", **config)) as saved:
        saved[f"model.layers.{layer}.self_attn.k_proj.bias"].view(-1, DIM)[:, DIM // 2 - 1] = 300
    return folder


def with_huge_keys(folder, layer, **config):
    """A random model, whose projection makes one of a layer's key channels drown the others."""
    name = f"model.layers.{layer}.self_attn.{{}}_proj.weight".format
    with weights_of(random_model(folder, **config)) as saved:
        saved[name("k")].unflatten(0, (-1, DIM))[:, 16] *= 1e5
        saved[name("q")].unflatten(0, (-1, DIM))[:, 16 :: DIM // 2] = 0
    return folder
