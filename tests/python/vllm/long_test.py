"""What takes too long for every change: long prompts, tensor parallelism and KV transfer."""

import math
import time

import pytest
from vllm.config import KVTransferConfig

from tests.python.vllm import checkpoints
from tests.python.vllm.engines import engine, generate
from tests.python.vllm.server import serving


def test_tensor_parallelism_of_two_against_one(tmp_path):
    model, prompt = (
        checkpoints.biased_llama_for_two_ranks(tmp_path / "model"),
        checkpoints.text(640),
    )
    flags = ["--kv-cache-dtype", "turboquant_k8v4", "--kv-cache-memory-bytes", "64M"]
    flags += ["--max-model-len", "1024", "--max-num-batched-tokens", "128"]
    # A name that the ranks must unpickle before they load plugins.
    flags += ["--attention-backend", "KVFOLD"]

    def run(ranks):
        with serving(tmp_path, model, *flags, "--tensor-parallel-size", str(ranks)) as server:
            (choice,) = server.complete(prompt, max_tokens=16, echo=True, logprobs=0)["choices"]
            lines = [line.partition("kvfold protects")[2] for line in server.log().splitlines()]
        scores = choice["logprobs"]["token_logprobs"][1 : len(prompt)]
        return choice["text"], scores, list(filter(None, lines))

    (text, scores, protections), (text_2, scores_2, protections_2) = run(1), run(2)
    gaps = [abs(one - two) for one, two in zip(scores, scores_2, strict=True)]
    print("perplexities", [math.exp(-sum(run) / len(run)) for run in (scores, scores_2)])
    print("mean gap", sum(gaps) / len(gaps), "same text", text == text_2)
    assert len(protections) == 6 and protections_2 == protections
    # Sums in another order move a few codes across their boundaries.
    assert sum(gaps) / len(gaps) < 0.01


def test_protected_pages_pass_between_instances_with_different_limits(tmp_path):
    model = checkpoints.biased_qwen2(tmp_path / "model")
    storage = {"shared_storage_path": str(tmp_path / "pages")}

    def run(limit):
        transfer = KVTransferConfig(
            kv_connector="ExampleConnector", kv_role="kv_both", kv_connector_extra_config=storage
        )
        arguments = {"kv_cache_dtype": "turboquant_4bit_nc", "enable_prefix_caching": False}
        with engine(model, max_model_len=limit, kv_transfer_config=transfer, **arguments) as llm:
            (result,) = generate(llm, [checkpoints.text(300)], 8)
        return result.num_cached_tokens, result.outputs[0].token_ids

    cached, tokens = run(1024)
    assert cached == 0 and run(2048) == (256, tokens)


@pytest.mark.parametrize("tokens", [10_000, 32_000])
def test_a_long_completion(tmp_path, tokens):
    flags = ["--kv-cache-dtype", "turboquant_k8v4", "--kv-cache-memory-bytes", "1G"]
    # SmolLM2 was trained on 8192 positions, so beyond them this checks the engine, not the text.
    flags += ["--hf-overrides", '{"max_position_embeddings": 32768}']
    prompt = checkpoints.text(tokens)
    with serving(tmp_path, checkpoints.smollm2(), *flags) as server:
        start = time.monotonic()
        first = server.complete(prompt, max_tokens=16, ignore_eos=True, logprobs=0)
        print(f"{tokens} tokens took {time.monotonic() - start:.0f} s")
        again = server.complete(prompt, max_tokens=1)
    assert (first["usage"]["prompt_tokens"], first["usage"]["completion_tokens"]) == (tokens, 16)
    assert all(-20 < score <= 0 for score in first["choices"][0]["logprobs"]["token_logprobs"])
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= tokens - 128
