"""What takes too long for every change: long prompts, several ranks and rarer options."""

import math
import re
import statistics
import time

import pytest
import torch

from tests.python.vllm import checkpoints
from tests.python.vllm.engines import CHUNKS, engine, generate, logprobs
from tests.python.vllm.server import serving


@pytest.mark.engine("tensor parallel")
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


@pytest.mark.engine("calibration", "tensor parallel", "pipeline")
def test_calibration_has_one_outcome_however_the_model_is_split(tmp_path):
    flags = ["--kv-cache-dtype", "turboquant_4bit_nc", "--kv-cache-memory-bytes", "64M"]
    flags += ["--max-model-len", "1024", "--max-num-batched-tokens", "256"]
    # Its own type. In float32 the cache would hold bf16, which is too coarse for these keys.
    flags += ["--dtype", "float16"]
    prompt = checkpoints.text(512, checkpoints.pythia())

    def run(*split):
        with serving(tmp_path, checkpoints.pythia(), *flags, *split) as server:
            (choice,) = server.complete(prompt, max_tokens=1, echo=True, logprobs=0)["choices"]
            (tag,) = set(re.findall(r"have the tag (\w+)", server.log()))
        return tag, math.exp(-statistics.mean(choice["logprobs"]["token_logprobs"][1:-1]))

    tag, perplexity = run()
    for split in ("--tensor-parallel-size", "--pipeline-parallel-size"):
        # This model amplifies rounding enough to change a greedy token.
        assert run(split, "2") == (tag, pytest.approx(perplexity, rel=0.03))


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"enable_lora": True, "dtype": "bfloat16"}, marks=pytest.mark.engine("lora")),
        pytest.param(
            {"enforce_eager": False, "compilation_config": {"backend": "eager"}},
            marks=pytest.mark.engine("dynamo"),
        ),
        pytest.param(
            {"kv_cache_dtype": "fp8", "attention_backend": "KVFOLD", "dtype": "bfloat16"},
            marks=pytest.mark.engine("fp8"),
        ),
        {"enable_prompt_embeds": True},
    ],
    ids=["lora", "dynamo", "fp8", "prompt embeddings"],
)
def test_other_options_keep_the_scores(tmp_path, arguments):
    model = checkpoints.random_model(tmp_path, "llama", num_hidden_layers=6)

    def scores(**arguments):
        with engine(model, **CHUNKS | arguments) as llm:
            return torch.tensor(logprobs(llm, checkpoints.RANDOM_TOKENS))

    exact, packed = scores(), scores(**{"kv_cache_dtype": "turboquant_k8v4"} | arguments)
    assert (packed - exact).abs().mean() < 0.05 * exact.std()


@pytest.mark.engine("draft model")
def test_a_draft_model_changes_no_token(tmp_path):
    model = checkpoints.random_model(tmp_path, "llama", num_hidden_layers=6)
    drafts = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 2}

    def tokens(**arguments):
        with engine(model, kv_cache_dtype="turboquant_k8v4", **CHUNKS | arguments) as llm:
            return generate(llm, [checkpoints.RANDOM_TOKENS], 12)[0].outputs[0].token_ids

    assert tokens() == tokens(speculative_config=drafts)


@pytest.mark.engine("prefix caching")
@pytest.mark.parametrize(
    "tokens", [pytest.param(1000 * k, marks=pytest.mark.engine(f"{k}k")) for k in (10, 32)]
)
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
