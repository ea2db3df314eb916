"""Engine arguments for a model that has a configuration and no weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

# vLLM has its own code for Mistral, whose layers are Llama's.
LLAMA_3_8B: dict[str, Any] = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "sliding_window": None,
}

# Keeps vLLM from reporting its use, or looking for an address to listen on.
LOOPBACK_ONLY = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

_folders = tempfile.TemporaryDirectory()


def import_architecture(name: str) -> None:
    """Spares vLLM the subprocess in which it would inspect the model's class."""
    from vllm import ModelRegistry

    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def weightless(config: dict[str, Any]) -> dict[str, Any]:
    import_architecture(config["architectures"][0])
    folder = tempfile.mkdtemp(dir=_folders.name)
    Path(folder, "config.json").write_text(json.dumps(config))
    return {"model": folder, "load_format": "dummy", "skip_tokenizer_init": True}
