"""With a lossless format, whole models agree with their stock cache and attention."""

import copy

import pytest
import torch

from kvfold.transformers import KvfoldCache
from tests.python.arrays import assert_rows_close
from tests.python.transformers.tiny_models import FEATURES, prompts, tiny_model

# Attention's own bound is 3e-3, and each later layer adds its error and enlarges the earlier ones.
LOGIT_ERROR = 1e-2


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", FEATURES)
def test_chunks_of_a_padded_batch(kind):
    inputs, model = prompts(700, 420, 3), tiny_model(kind)
    ids, mask = inputs.values()
    expected = tiny_model(kind, "eager")(**inputs).logits
    cache = KvfoldCache(model.config, "f16")
    ends = [1, 300, 301, 305, 620, 698, 699, 700]
    logits = [
        model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    assert_rows_close(torch.cat(logits, dim=1)[mask > 0], expected[mask > 0], LOGIT_ERROR)


@pytest.mark.parametrize("use_cache", [False, True])
def test_the_attention_works_without_a_kvfold_cache(use_cache):
    options = {**prompts(250, 100), "max_new_tokens": 3, "use_cache": use_cache}
    expected = tiny_model("gemma2", "eager").generate(**options)
    assert torch.equal(tiny_model("gemma2").generate(**options), expected)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((250, 90), {}),
        ((380, 300), {"num_beams": 3, "num_return_sequences": 2}),
        ((500,), {"prefill_chunk_size": 150}),
        ((500,), {"prompt_lookup_num_tokens": 5}),
    ],
    ids=["greedy", "beams", "chunked prefill", "draft tokens"],
)
def test_generate(kind, lengths, options):
    options = {**prompts(*lengths), "max_new_tokens": 12, **options}
    model = tiny_model(kind)
    tokens = model.generate(past_key_values=KvfoldCache(model.config, "f16"), **options)
    assert torch.equal(tokens, tiny_model(kind, "eager").generate(**options))


def test_shared_layers_when_only_the_last_logits_are_kept():
    inputs, model = prompts(400, 300), tiny_model("gemma4_text")
    cache = KvfoldCache(model.config, "f16")
    logits = model(**inputs, past_key_values=cache, logits_to_keep=2).logits
    expected = tiny_model("gemma4_text", "eager")(**inputs).logits[:, -2:]
    assert_rows_close(logits, expected, LOGIT_ERROR)


def test_a_prompts_cache_can_be_copied_and_reused():
    inputs, model = prompts(400), tiny_model()
    cache = KvfoldCache(model.config)
    model(inputs["input_ids"][:, :380], past_key_values=cache)
    copies = [copy.deepcopy(cache), cache]
    first, second = (
        model.generate(**inputs, past_key_values=c, max_new_tokens=120) for c in copies
    )
    assert torch.equal(first, second)


def test_each_layer_has_its_format_and_every_byte_is_counted():
    model = tiny_model()
    cache = KvfoldCache(model.config, {0: "bf16"})
    model(**prompts(1028 + 128), past_key_values=cache)
    assert cache.formats == {0: "bf16", 1: "turboquant_4bit_nc"}
    exact, balance = (4 + 128 + 128) * 2 * 64 * 4, 2 * 64 * 4
    assert cache.nbytes == 2 * (1024 * (256 + 70) + 2 * exact + balance)
