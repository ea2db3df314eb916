"""A real model, on real text."""

import json
from importlib.resources import files

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvfold.quality.__main__ import main
from kvfold.transformers import KvfoldCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_f16_gives_the_stock_caches_greedy_tokens():
    text = files("kvfold.quality").joinpath("beagle.txt").read_text()[:1500]
    inputs = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt")
    options = {**inputs, "min_new_tokens": 40, "max_new_tokens": 40}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = model.generate(**options)
    model.set_attn_implementation("kvfold")
    cache = KvfoldCache(model.config, "f16/f16", exact_recent=8)
    assert torch.equal(model.generate(past_key_values=cache, **options), expected)


def test_the_default_keeps_the_models_quality(tmp_path):
    path = tmp_path / "results.json"
    size = ["--context", "1536", "--scored", "256"]
    main([MODEL, *size, "--formats", "turboquant_4bit_nc", "--json", str(path)])
    _, ours, upstream = json.loads(path.read_text())["results"]
    assert ours["perplexity_change"] == pytest.approx(0, abs=0.02)
    assert 0 < ours["kl_divergence"] < upstream["kl_divergence"] / 2
