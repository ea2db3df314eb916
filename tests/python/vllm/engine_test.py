"""Whole engines on kvfold against the same engines without it."""

from unittest import mock

import pytest
import torch
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from tests.python.vllm import checkpoints
from tests.python.vllm.engines import engine, generate, layers_of, logprobs, perplexity
from tests.python.vllm.layers import vllm_log

K8V4, FOUR_BITS = "turboquant_k8v4", "turboquant_4bit_nc"
# Small, so that most tokens read the packed cache.
CHUNKS = {"max_num_batched_tokens": 64, "max_num_seqs": 4}
RANDOM_TOKENS = torch.randint(512, [200], generator=torch.Generator().manual_seed(0)).tolist()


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
        {"model_type": "gemma2", "num_hidden_layers": 20, "sliding_window": 48}
        | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64},
        {"model_type": "qwen3_5_text", "num_hidden_layers": 4}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ],
    ids=["windows and softcap", "hybrid"],
)
def test_other_architectures_agree_and_hold_more(tmp_path, config):
    model = checkpoints.random_model(tmp_path, **config)
    exact, capacity = scores_and_capacity(model, "auto")
    packed, packed_capacity = scores_and_capacity(model, K8V4)
    assert (packed - exact).abs().mean() < 0.03 * exact.std()
    assert packed_capacity > 1.4 * capacity


# Last, because no CPU engine of vLLM 0.32 can start once the n-gram drafter has been imported.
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
