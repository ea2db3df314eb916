"""vLLM's attention layer on kvfold, on whichever device vLLM runs on."""

import functools
import weakref

import pytest
import torch
from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig

from kvfold.vllm.formats import PRESETS
from tests.python.vllm.layers import (
    DECODES,
    DIM,
    HEADS,
    MIXED,
    TOLERANCE,
    Sequences,
    config_of,
    layer_of,
    worst_error,
)
from tools.vllm_bench.rig import DEVICE, Request, describe

K8V4 = "turboquant_k8v4"
SINKS = torch.linspace(-1, 4, HEADS).bfloat16().to(DEVICE)
SLOPES = [2.0**-head for head in range(2, HEADS + 2)]


@functools.cache
def selecting_kvfold(cache_dtype):
    return config_of(cache_dtype, "KVFOLD")


@pytest.mark.layer("presets", "fp8", "chunks")
@pytest.mark.parametrize("requests", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize(
    ("cache_dtype", "format"),
    [
        *zip(PRESETS, PRESETS, strict=True),
        ("auto", "bf16"),
        ("fp8", "fp8"),
        ("fp8_e5m2", "fp8_e5m2"),
    ],
)
def test_each_cache_type(cache_dtype, format, requests):
    sequences = Sequences(requests)
    out = sequences.through(layer_of(selecting_kvfold(cache_dtype), requests))
    assert worst_error(out, sequences.expected(format, format in PRESETS)) < TOLERANCE


@pytest.mark.layer("windows", "softcap", "sinks", "alibi", "hybrid")
@pytest.mark.parametrize(
    ("in_vllm", "in_kvfold"),
    [
        ({"per_layer_sliding_window": 40}, {"window": 40}),
        ({"logits_soft_cap": 1.5}, {"softcap": 1.5}),
        ({"logits_soft_cap": 0}, {}),
        ({"sinks": SINKS}, {"sinks": SINKS}),
        ({"alibi_slopes": SLOPES}, {"alibi": SLOPES}),
        ({"page_size": 1056}, {}),
    ],
    ids=["window", "softcap", "no softcap", "sinks", "alibi", "a hybrid model's page"],
)
def test_each_option(in_vllm, in_kvfold):
    sequences = Sequences(MIXED)
    out = sequences.through(layer_of(selecting_kvfold(K8V4), **in_vllm))
    assert worst_error(out, sequences.expected(K8V4, True, **in_kvfold)) < TOLERANCE


def test_a_step_without_causality():
    sequences = Sequences(MIXED)
    out = sequences.through(layer_of(selecting_kvfold(K8V4)), causal=False)
    assert worst_error(out, sequences.expected(K8V4, True, causal=False)) < TOLERANCE


def test_heads_too_wide_for_an_exact_tail():
    sequences = Sequences(MIXED, dim=512)
    sequences.queries = [query / 4 for query in sequences.queries]
    out = sequences.through(layer_of(selecting_kvfold(K8V4), head_size=512))
    assert worst_error(out, sequences.expected(K8V4, False)) < TOLERANCE


@pytest.mark.parametrize(("cache_dtype", "scaled"), [("fp8", True), (K8V4, False)])
def test_a_checkpoints_scales_apply_to_fp8_caches_only(cache_dtype, scaled):
    scales = {"key_scale": torch.tensor([0.003]), "value_scale": torch.tensor([0.3, 0.004])}
    scales = {name: scale.to(DEVICE) for name, scale in scales.items()}
    layer, sequences = layer_of(selecting_kvfold(cache_dtype)), Sequences(MIXED)
    layer.attention._k_scale = scales["key_scale"].squeeze()
    layer.attention._v_scale = scales["value_scale"]
    expected = sequences.expected(cache_dtype, not scaled, scales if scaled else None)
    assert worst_error(sequences.through(layer), expected) < TOLERANCE


@pytest.mark.layer("shared")
def test_a_shared_cache_is_read_in_its_owners_format():
    config, sequences = selecting_kvfold(K8V4), Sequences(MIXED)
    owner = layer_of(config, prefix="shared.layers.2.attn")
    # The last layers are ones that a preset leaves uncompressed.
    reader = layer_of(
        config, prefix="shared.layers.31.attn", kv_sharing_target_layer_name=owner.name
    )
    sequences.through(owner)
    reader.attention.kv_cache = owner.attention.kv_cache.view_as(owner.attention.kv_cache)
    query, key, value = sequences.new()
    out = reader.step(describe(MIXED, owner.table, 16), query, key * torch.nan, value * torch.nan)
    assert worst_error(out, sequences.expected(K8V4, False)) < TOLERANCE


def test_padding_rows_are_neither_stored_nor_read():
    layer, sequences = layer_of(selecting_kvfold(K8V4)), Sequences(MIXED)
    expected, pages = sequences.through(layer), layer.pages.clone()
    step = describe(MIXED, layer.table, 16)
    step.num_actual_tokens += 5
    step.slot_mapping = torch.nn.functional.pad(step.slot_mapping, (0, 5), value=-1)
    pad = functools.partial(torch.nn.functional.pad, pad=(0, 0, 0, 0, 0, 9), value=torch.nan)
    out = layer.step(step, *map(pad, sequences.new()))
    assert torch.equal(layer.pages, pages)
    assert worst_error(out[: len(expected)], sequences.expected(K8V4, True)) < TOLERANCE


@pytest.mark.layer("drafts")
def test_metadata_follows_lengths_that_change_after_it_is_built():
    # As in the replay of a graph, or a drafter's later steps.
    drafts = [Request(90, 4), Request(17, 4)]
    layer, sequences = layer_of(selecting_kvfold(K8V4), drafts), Sequences(drafts)
    expected = sequences.through(layer)
    step = describe(drafts, layer.table, 16)
    lengths = step.seq_lens.clone()
    step.seq_lens.fill_(4)
    metadata = layer.builder.build_for_cudagraph_capture(step)
    step.seq_lens.copy_(lengths)
    assert torch.equal(layer.run(metadata, step.slot_mapping, *sequences.new()), expected)


def test_a_new_cache_replaces_the_old_one():
    layer, sequences = layer_of(selecting_kvfold(K8V4)), Sequences(MIXED)
    sequences.through(layer)
    old, pages = weakref.ref(layer.attention.kv_cache), torch.zeros_like(layer.pages)
    layer.attention.kv_cache = pages.transpose(1, 2)
    assert old() is None
    sequences.through(layer)
    assert torch.equal(pages, layer.pages)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("dim", [DIM, 128, 256])
def test_slots_have_stock_vllms_size(preset, dim):
    pages = layer_of(selecting_kvfold(preset), head_size=dim).pages
    assert pages.shape[-1] == TurboQuantConfig.from_cache_dtype(preset, dim).slot_size_aligned


def test_what_cannot_be_honoured_is_refused():
    config = selecting_kvfold(K8V4)
    with pytest.raises(ValueError, match=r"kvfold cannot serve .* head size 16"):
        layer_of(config, head_size=16)
    with pytest.raises(TypeError, match="an_option"):
        layer_of(config, an_option=1)
    layer = layer_of(config)
    step = describe(MIXED, layer.table, 16).replace(causal=torch.ones(len(MIXED), dtype=torch.bool))
    with pytest.raises(NotImplementedError, match="mix causal"):
        layer.builder.build(0, step)
