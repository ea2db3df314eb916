"""Saves one layer's post-RoPE queries, keys and values of a model, for `kvfold eval`.

Needs torch, transformers and safetensors. The defaults make the command's built-in sample.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEXT = Path(__file__).with_name("alice.txt")


class AttentionCall(Exception):
    """Carries a layer's attention arguments out of the forward pass, which need not finish."""

    def __init__(self, query: Any, key: Any, value: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self.query, self.key, self.value = query, key, value
        self.options = options


def run_until_attention(model: Any, token_ids: Any, layer: int) -> AttentionCall:
    """Runs the earlier layers as transformers normally does."""
    usual = model.config._attn_implementation

    def attend(module: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
        if module.layer_idx == layer:
            raise AttentionCall(query, key, value, options)
        function: Callable[..., Any] = (
            sys.modules[type(module).__module__].eager_attention_forward
            if usual == "eager"
            else AttentionInterface()[usual]
        )
        return function(module, query, key, value, *args, **options)

    AttentionInterface.register("capture", attend)
    AttentionMaskInterface.register("capture", AttentionMaskInterface()[usual])
    model.set_attn_implementation("capture")
    try:
        with torch.inference_mode():
            model(token_ids, use_cache=False)
    except AttentionCall as call:
        return call
    sys.exit(f"layer {layer} calls no softmax attention that can be captured; try another --layer")


def save(call: AttentionCall, queries: int, dtype: Any, about: dict[str, str], path: Path) -> None:
    """Writes [tokens, heads, head_dim] tensors, and the layer's options as metadata."""
    tensors = {
        "q": call.query[0].transpose(0, 1)[-queries:],
        "k": call.key[0].transpose(0, 1),
        "v": call.value[0].transpose(0, 1),
    }
    if call.options.get("s_aux") is not None:
        tensors["sinks"] = call.options["s_aux"].detach()
    names = {"scaling": "scale", "sliding_window": "window", "softcap": "softcap"}
    options = {ours: str(call.options[its]) for its, ours in names.items() if call.options.get(its)}
    save_file(
        {name: tensor.to("cpu", dtype).contiguous().clone() for name, tensor in tensors.items()},
        path,
        metadata=about | options | {"layout": "token-major"},
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the .safetensors file to write")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="a UTF-8 text file")
    parser.add_argument("--layer", type=int, help="counted from 0 (default: the middle one)")
    parser.add_argument("--tokens", type=positive, default=2048, help="the most tokens to run")
    parser.add_argument("--queries", type=positive, default=128, help="how many last ones to keep")
    parser.add_argument("--device", default="cpu", help="a torch device, such as cuda")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    text = arguments.text.read_text(encoding="utf-8-sig")
    if not text.strip():
        sys.exit(f"{arguments.text} has no text")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    token_ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="auto").to(arguments.device)
    dtype = model.dtype
    if arguments.device == "cpu":
        model.float()  # Most CPUs multiply 16-bit matrices very slowly.

    layers = model.config.get_text_config().num_hidden_layers
    layer = layers // 2 if arguments.layer is None else arguments.layer
    if not 0 <= layer < layers:
        sys.exit(f"--layer is {layer}, but the model's layers are 0 to {layers - 1}")
    call = run_until_attention(model, token_ids.input_ids.to(arguments.device), layer)
    about = {"model": arguments.model, "layer": str(layer), "text": arguments.text.name}
    save(call, arguments.queries, dtype, about, arguments.out)
    print(f"{arguments.out}: layer {layer} of {layers}, {call.key.shape[2]} tokens")


if __name__ == "__main__":
    try:
        main()
    except (OSError, UnicodeError) as error:
        sys.exit(f"capture_sample: {error}")
