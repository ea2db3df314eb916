"""Whole engines on kvfold against the same engines without it."""

import math
import os
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache
from vllm.config import KVTransferConfig
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from kvfold.vllm import calibration
from kvfold.vllm.attention import KvfoldImpl, is_served
from tests.python.vllm import checkpoints
from tests.python.vllm.checkpoints import RANDOM_TOKENS
from tests.python.vllm.engines import CHUNKS, engine, generate, layers_of, logprobs, perplexity
from tests.python.vllm.layers import vllm_log

K8V4, FOUR_BITS = "turboquant_k8v4", "turboquant_4bit_nc"
GEMMA2 = {"model_type": "gemma2", "num_hidden_layers": 20, "sliding_window": 48}
GEMMA2 |= {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64}
QWEN3_5 = {"model_type": "qwen3_5_text", "num_hidden_layers": 4}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LFM2 = {"model_type": "lfm2", "num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
LFM2 |= {"hidden_size": 256, "conv_dim": 256, "block_dim": 256, "block_ff_dim": 256}
GEMMA4 = {"model_type": "gemma4_text", "num_hidden_layers": 12, "num_kv_shared_layers": 4}
GEMMA4 |= {"sliding_window": 32, "global_head_dim": 128}
GEMMA4 |= {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32}
GRANITE_HYBRID = {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"] * 2}
GRANITE_HYBRID |= {"num_hidden_layers": 4, "hidden_size": 256, "shared_intermediate_size": 256}
GRANITE_HYBRID |= {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16}
GRANITE_HYBRID |= {"num_local_experts": 0, "num_experts_per_tok": 0}


@pytest.mark.engine("weights", "chunks")
def test_a_large_key_bias_does_not_ruin_a_qwen2(tmp_path, monkeypatch):
    model, text = checkpoints.biased_qwen2(tmp_path / "model"), checkpoints.text(256)

    def run(cache_dtype):
        with engine(model, kv_cache_dtype=cache_dtype, **CHUNKS) as llm:
            layers = dict(enumerate(layers_of(llm)))
            plain = [i for i, layer in layers.items() if layer.kv_cache_dtype != cache_dtype]
            balanced = [i for i, layer in layers.items() if getattr(layer.impl, "key_balance", 0)]
            return perplexity(llm, text), plain, balanced

    exact, _, _ = run("auto")
    with vllm_log() as log:
        protected, plain, balanced = run(FOUR_BITS)
    assert protected < 1.02 * exact
    assert plain == [0, 1, checkpoints.TURNING_BIAS_LAYER, 28, 29]
    assert balanced == list(checkpoints.STILL_BIAS_LAYERS)
    assert sum("kvfold protects" in line for line in log) == len(balanced) + 1

    monkeypatch.setenv("KVFOLD_VLLM_PROTECT", "0")
    unprotected, plain, balanced = run(FOUR_BITS)
    print(f"Perplexity: {exact:.2f} exact, {protected:.2f} protected, {unprotected:.2f} if not.")
    assert (plain, balanced) == ([0, 1, 28, 29], [])
    assert unprotected > 2 * exact


@pytest.mark.engine("calibration", "chunks")
def test_offsets_from_activations_do_not_ruin_pythia(monkeypatch):
    model = checkpoints.pythia()

    def run(cache_dtype):
        with engine(model, kv_cache_dtype=cache_dtype, dtype="float16", **CHUNKS) as llm:
            packed = [
                i for i, each in enumerate(layers_of(llm)) if each.kv_cache_dtype == FOUR_BITS
            ]
            return perplexity(llm, checkpoints.text(256, model)), packed

    (exact, _), (protected, packed) = run("auto"), run(FOUR_BITS)
    monkeypatch.setenv("KVFOLD_VLLM_PROTECT", "0")
    unprotected, _ = run(FOUR_BITS)
    print(f"Perplexity: {exact:.2f} exact, {protected:.2f} protected, {unprotected:.2f} if not.")
    assert packed == [2]
    assert protected < 1.02 * exact and unprotected > 1.5 * exact


def test_calibration_sees_the_keys_that_the_model_computes(tmp_path):
    model = checkpoints.random_model(tmp_path, **GEMMA2 | {"num_hidden_layers": 6})
    observe, samples = calibration.observe, {}

    def keep(worker):
        samples.update(observe(worker))
        return samples

    with mock.patch.object(calibration, "observe", keep), engine(model, kv_cache_dtype=K8V4) as llm:
        ids = calibration._token_ids(llm.llm_engine.vllm_config, 256)
    reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    cache = reference(ids[None], past_key_values=DynamicCache()).past_key_values
    for sample, layer in zip(samples.values(), cache.layers, strict=True):
        torch.testing.assert_close(sample.keys, layer.keys[0].transpose(0, 1), atol=1e-3, rtol=0)


def scores_and_capacity(model, cache_dtype):
    with engine(
        model, kv_cache_dtype=cache_dtype, dtype="bfloat16", max_model_len=8192, **CHUNKS
    ) as llm:
        pool = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config
        capacity = get_max_concurrency_for_kv_cache_config(llm.llm_engine.vllm_config, pool)
        return torch.tensor(logprobs(llm, RANDOM_TOKENS)), capacity


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(GEMMA2, marks=pytest.mark.engine("windows", "softcap")),
        pytest.param(QWEN3_5, marks=pytest.mark.engine("hybrid")),
        pytest.param(LFM2, marks=pytest.mark.engine("hybrid")),
    ],
    ids=["windows and softcap", "recurrent", "convolutions"],
)
def test_other_architectures_agree_and_hold_more(tmp_path, config):
    model = checkpoints.random_model(tmp_path, **config)
    exact, capacity = scores_and_capacity(model, "auto")
    packed, packed_capacity = scores_and_capacity(model, K8V4)
    assert (packed - exact).abs().mean() < 0.03 * exact.std()
    assert packed_capacity > 1.4 * capacity


@pytest.mark.engine("calibration", "hybrid")
def test_calibration_widens_a_layer_beside_recurrent_ones(tmp_path):
    model = checkpoints.with_huge_keys(tmp_path, layer=3, **GRANITE_HYBRID)
    with engine(model, kv_cache_dtype=FOUR_BITS, dtype="bfloat16", **CHUNKS) as llm:
        dtypes = [layer.kv_cache_dtype for layer in layers_of(llm) if is_served(layer)]
        assert math.isfinite(perplexity(llm, RANDOM_TOKENS))
    assert dtypes == [FOUR_BITS, K8V4]


def test_the_same_balance_comes_with_no_word_from_the_loader(tmp_path, monkeypatch):
    monkeypatch.setattr(KvfoldImpl, "process_weights_after_loading", lambda *_: None)
    model = checkpoints.with_key_bias(tmp_path, layer=2, num_hidden_layers=5)
    with engine(model, kv_cache_dtype=FOUR_BITS, max_model_len=2048, **CHUNKS) as llm:
        sizes = [float(part.abs().sum()) for part in layers_of(llm)[2].impl.key_balance]
    # Pages that were saved without a tag can be read only with the balance of their day.
    assert sizes == pytest.approx([673.96045, 74.71157], rel=1e-6)


@pytest.mark.engine("transfer", "weights")
def test_saved_pages_reach_only_instances_that_read_them_alike(tmp_path):
    model = checkpoints.with_key_bias(tmp_path / "model", layer=2, num_hidden_layers=5)

    def run(store, limit=1024, **environment):
        storage = {"shared_storage_path": str(tmp_path / store)}
        transfer = KVTransferConfig(
            kv_connector="ExampleConnector", kv_role="kv_both", kv_connector_extra_config=storage
        )
        arguments = {"kv_cache_dtype": FOUR_BITS, "enable_prefix_caching": False, **CHUNKS}
        arguments |= {"max_num_batched_tokens": 256, "kv_transfer_config": transfer}
        with (
            mock.patch.dict(os.environ, environment),
            engine(model, max_model_len=limit, **arguments) as llm,
        ):
            (result,) = generate(llm, [RANDOM_TOKENS[:130]], 4)
        return result.num_cached_tokens, result.outputs[0].token_ids

    # Without protection, the pages and their names are stock vLLM's.
    assert run("shared", KVFOLD_VLLM_PROTECT="0")[0] == 0
    cached, tokens = run("shared")
    assert cached == 0 and run("shared", limit=2048)[0] == 128

    assert run("untagged", KVFOLD_VLLM_UNTAGGED="1") == run("untagged") == (0, tokens)
    assert run("untagged", KVFOLD_VLLM_UNTAGGED="1") == run("shared")


@pytest.mark.engine("shared", "windows")
def test_a_model_on_which_vllm_forces_another_backend(tmp_path):
    with checkpoints.weights_of(checkpoints.random_model(tmp_path, **GEMMA4)) as weights:
        # Gemma 4 does not scale its logits, and random ones of that size amplify every rounding.
        for name in filter(lambda name: "q_norm" in name, weights):
            weights[name] /= 8
    ids = torch.tensor(RANDOM_TOKENS)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(ids[None]).logits[0, :-1].detach()
    exact = -torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
    with engine(tmp_path, kv_cache_dtype=K8V4) as llm:
        assert all(map(is_served, layers_of(llm)))
        packed = torch.tensor(logprobs(llm, RANDOM_TOKENS))
    assert (packed - exact).abs().mean() < 0.03 * exact.std()


# Last, because no CPU engine of vLLM 0.32 can start once the n-gram drafter has been imported.
@pytest.mark.engine("drafts")
def test_smollm2_keeps_its_tokens_with_a_packed_cache_and_drafts():
    # Each continues by repeating its prompt, so the n-gram drafts are good ones.
    prompts, tokens = [checkpoints.text(24) * 3, checkpoints.text(60)[30:] * 2], 12
    with engine(checkpoints.smollm2(), **CHUNKS) as llm:
        expected = [result.outputs[0].token_ids for result in generate(llm, prompts, tokens)]

    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    arguments = {"kv_cache_dtype": K8V4, "speculative_config": drafts, **CHUNKS}
    with engine(checkpoints.smollm2(), **arguments) as llm:
        llm.llm_engine.step = step = mock.Mock(wraps=llm.llm_engine.step)
        results = generate(llm, prompts, tokens)
    assert [result.outputs[0].token_ids for result in results] == expected
    assert step.call_count < tokens
