"""What the cache or its attention cannot honour is refused by name."""

import pytest
import torch
from transformers import AutoConfig, StaticCache

from kvfold.transformers import KvfoldCache
from tests.python.arrays import DEVICE
from tests.python.transformers.tiny_models import prompts, tiny_model


def tensor(values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("format", "auto"),
        ("format", ["fp8"]),
        ("format", {2: "fp8"}),
        ("format", None),
        ("exact_first", -1),
        ("exact_recent", 1.5),
        ("max_logit_noise", 0),
        ("config", "llama"),
        ("config", AutoConfig.for_model("t5")),
    ],
)
def test_options(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        KvfoldCache(**{"config": tiny_model().config, name: value})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"attention_mask": tensor([[1, 1, 1, 1, 1, 0]])}, "only left padding"),
        ({"attention_mask": tensor([[1, 0, 1, 1, 1, 1]])}, "only left padding"),
        ({"attention_mask": tensor([[0, 1, 1, 1, 1, 1]])}, "padding of cached tokens"),
        ({"attention_mask": tensor([[1, 1, 1]])}, r"must be \[1, 6\]"),
        ({"attention_mask": torch.zeros(1, 1, 3, 6, device=DEVICE)}, "4D mask"),
        ({"output_attentions": True}, "^output_attentions: "),
        ({"position_bias": tensor([0.0])}, "^position_bias: "),
        ({"input_ids": tensor([[1], [2]])}, "holds 1 rows"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(arguments, cause):
    model, ids = tiny_model(), tensor([[5, 6, 7]])
    cache = KvfoldCache(model.config)
    model(ids, past_key_values=cache)
    with pytest.raises(ValueError, match=cause):
        model(**{"input_ids": ids, "past_key_values": cache, **arguments})
    assert [layer.get_seq_length() for layer in cache.layers] == [3, 3]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_another_attention_cannot_read_the_cache(attention):
    model = tiny_model(attention=attention)
    with pytest.raises((AttributeError, ValueError), match='attn_implementation="kvfold"'):
        model(**prompts(5), past_key_values=KvfoldCache(model.config))


def test_other_masks():
    with pytest.raises(ValueError, match=r"cannot honour this model's \w*packed_sequence"):
        tiny_model()(tensor([[1, 2, 3, 4]]), position_ids=tensor([[0, 1, 0, 1]]), use_cache=False)
    with pytest.raises(ValueError, match="bidirectional"):
        tiny_model(is_causal=False)(**prompts(5))
    with pytest.raises(ValueError, match="chunked"):
        tiny_model("llama4_text", attention_chunk_size=4, moe_layers=[])(**prompts(9))


def test_another_cache_or_config():
    model = tiny_model()
    with pytest.raises(ValueError, match="static cache"):
        model(**prompts(5), past_key_values=StaticCache(model.config, max_cache_len=9))
    with pytest.raises(ValueError, match=r"^sliding_window: "):
        model(**prompts(5), past_key_values=KvfoldCache(tiny_model("mistral").config))


def test_latent_attention():
    model = tiny_model("deepseek_v3", num_key_value_heads=4, q_lora_rank=16, kv_lora_rank=32)
    with pytest.raises(ValueError, match="latent attention"):
        model(**prompts(5), past_key_values=KvfoldCache(model.config))


def test_training():
    with pytest.raises(ValueError, match=r"^dropout: "):
        tiny_model(attention_dropout=0.1).train()(**prompts(5))
    with pytest.raises(NotImplementedError, match="no gradients"):
        tiny_model()(**prompts(5)).logits.sum().backward()


def test_a_crop_past_a_sliding_window_changes_no_layer():
    model = tiny_model("gemma2", layer_types=["full_attention", "sliding_attention"])
    cache = KvfoldCache(model.config)
    model(**prompts(600), past_key_values=cache)
    with pytest.raises(ValueError, match=r"^crop: "):
        cache.crop(-129)
    assert [layer.get_seq_length() for layer in cache.layers] == [600, 600]
