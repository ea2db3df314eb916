"""What only a GPU can show. docs/vllm.md says how to run it."""

import pytest
import torch
from vllm import LLM, SamplingParams

from kvfold.vllm.backend import KvfoldBackend
from tests.python.vllm import checkpoints
from tests.python.vllm.engines import layers_of
from tools.vllm_bench import engine, steps
from tools.vllm_bench.rig import Request

K8V4, FOUR_BITS = "turboquant_k8v4", "turboquant_4bit_nc"


@pytest.mark.layer("stock")
def test_a_mixed_batch_agrees_with_stock():
    distances = steps.compare(steps.prepare(K8V4))
    assert distances.pop("differing bytes") == 0
    assert max(distances.values()) < 0.01


@pytest.mark.layer("manners")
@pytest.mark.parametrize("new", [1, 4, 700])
def test_a_step_can_be_captured_and_keeps_to_the_profile(new):
    times = steps.check_and_time(steps.prepare(K8V4), KvfoldBackend, [Request(8000, new)] * 8)
    assert times.keys() == {"eager", "graph"}


@pytest.mark.engine("graphs", "drafts", "windows", "chunks")
def test_full_graphs_change_no_token():
    result = engine.compare_drafts(K8V4)
    assert result["the same under graphs"] == result["tokens"] and result["distinct"] > 8


@pytest.mark.engine("calibration", "chunks")
def test_calibration_widens_the_layer_with_huge_keys(tmp_path):
    model = checkpoints.with_huge_keys(
        tmp_path, layer=3, model_type="mistral", sliding_window=None, num_hidden_layers=7
    )
    llm = LLM(
        str(model),
        kv_cache_dtype=FOUR_BITS,
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.1,
        dtype="bfloat16",
        **engine.uncompiled("FULL_DECODE_ONLY", 4),
    )
    assert [layer.kv_cache_dtype for layer in layers_of(llm)[2:5]] == [FOUR_BITS, K8V4, FOUR_BITS]
    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    (result,) = llm.generate({"prompt_token_ids": list(range(300))}, sampling, use_tqdm=False)
    assert torch.tensor(result.outputs[0].cumulative_logprob).isfinite()
