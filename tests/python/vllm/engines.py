"""Real engines, one after another in this process."""

import contextlib
import math

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention import selector

from tools.vllm_bench.models import import_architecture

# Small, so that most tokens read the packed cache.
CHUNKS = {"max_num_batched_tokens": 64, "max_num_seqs": 4}


@contextlib.contextmanager
def engine(model, **arguments):
    for architecture in ("LlamaForCausalLM", "Qwen2ForCausalLM"):
        import_architecture(architecture)
    selector._cached_get_attn_backend.cache_clear()
    defaults = {"max_model_len": 1024, "kv_cache_memory_bytes": 64 << 20}
    # Most CPUs multiply float32 several times faster than bfloat16.
    defaults |= {"dtype": "float32", "enforce_eager": True}
    llm = LLM(str(model), skip_tokenizer_init=True, **defaults | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def layers_of(llm):
    return list(llm.llm_engine.vllm_config.compilation_config.static_forward_context.values())


def generate(llm, prompts, tokens, **sampling):
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **sampling)
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, sampling, use_tqdm=False)


def logprobs(llm, prompt):
    """Of each token of the prompt but the first."""
    (result,) = generate(llm, [prompt], 1, prompt_logprobs=0)
    return [next(iter(token.values())).logprob for token in result.prompt_logprobs[1:]]


def perplexity(llm, prompt):
    return math.exp(-sum(logprobs(llm, prompt)) / (len(prompt) - 1))
