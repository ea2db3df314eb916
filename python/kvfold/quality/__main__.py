"""Which cache format should this model use? Measures each against the uncompressed cache."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvfold
from kvfold.quality._measure import measure
from kvfold.quality._report import Report
from kvfold.vllm.formats import PRESETS

_DEFAULT_CONTEXT = 8192
# Four times the most tokens that KvfoldCache keeps exact.
_SHORTEST_PROMPT = 1024
# Far more than any tokenizer's mean, so a long file need not be read whole.
_CHARACTERS_PER_TOKEN = 32


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m kvfold.quality", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a causal language model: a name on the hub, or a folder")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: The Voyage of the Beagle)")
    add("--formats", nargs="+", metavar="FORMAT", help="default: fp8 and the TurboQuant presets")
    add("--context", type=int, metavar="N", help=f"tokens to read (default: to {_DEFAULT_CONTEXT})")
    add("--scored", type=int, default=1023, metavar="N", help="how many of the last to score")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    dtypes = ["float32", "bfloat16", "float16"]
    add("--dtype", choices=dtypes, default=dtypes[0], help="16-bit weights add noise of their own")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")
    return parser


def _check(options: argparse.Namespace) -> None:
    """Finds what it can before the model is loaded."""
    kvfold.device_name(options.device)
    for format in options.formats:
        kvfold.pair_name(format)
    if options.scored < 2:
        raise ValueError("--scored: must be 2 or more")
    for flag, path in (("--json", options.json), ("--plot", options.plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag}: {path} is not a file in an existing folder")
        if path and path.resolve() == options.text.resolve():
            raise ValueError(f"{flag}: would overwrite the text")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError("--plot: must end with .png, .svg or .pdf")


def _read_text(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"--text: {path} is not UTF-8 ({error.reason}); save it as that") from None
    if "\0" in text:
        raise ValueError(f"--text: {path} holds NUL bytes, so it is not UTF-8 text")
    return text


def _tokens(options: argparse.Namespace, config: Any) -> torch.Tensor:
    limit = getattr(config, "max_position_embeddings", None) or sys.maxsize
    context = min(_DEFAULT_CONTEXT, limit) if options.context is None else options.context
    least = _SHORTEST_PROMPT + options.scored + 1
    if not least <= context <= limit:
        raise ValueError(
            f"--context: is {context}, but scoring {options.scored} tokens far beyond the exact "
            f"ones needs {least} or more, and the model takes at most {limit}"
        )
    text = _read_text(options.text, context * _CHARACTERS_PER_TOKEN)
    ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if len(ids) < (needed := options.context or least):
        raise ValueError(f"--text: {options.text} has {len(ids)} tokens, but {needed} are needed")
    return torch.tensor(ids[:context])


def _run(options: argparse.Namespace) -> None:
    _check(options)
    config = AutoConfig.from_pretrained(options.model).get_text_config(decoder=True)
    ids = _tokens(options, config)
    # transformers' default attention leaves a softcap out.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    model: Any = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype, attn_implementation=attention
    )
    results = measure(model.to(options.device), ids, options.scored, options.formats)
    report = Report(
        options.model, options.text.name, options.dtype, len(ids), options.scored, results
    )
    print(report.table())
    if options.json:
        report.write_json(options.json)
    if options.plot:
        report.write_plot(options.plot)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    parser.set_defaults(
        text=Path(__file__).with_name("beagle.txt"), formats=["fp8", *reversed(PRESETS)]
    )
    try:
        _run(parser.parse_args(arguments))
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"kvfold.quality: {error}\n")


if __name__ == "__main__":
    main()
