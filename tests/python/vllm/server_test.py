"""The OpenAI server, with nothing but the flag."""

import pytest

from tests.python.vllm import checkpoints
from tests.python.vllm.server import serving


@pytest.mark.engine("serve", "prefix caching", "chunks")
def test_the_flag_alone_runs_on_kvfold_and_reuses_prefixes(tmp_path):
    flags = ["--kv-cache-dtype", "turboquant_k8v4", "--kv-cache-memory-bytes", "64M"]
    flags += ["--max-model-len", "1024", "--max-num-batched-tokens", "256"]
    with serving(tmp_path, checkpoints.smollm2(), *flags) as server:
        prompt = checkpoints.text(300)
        first, again = (server.complete(prompt, max_tokens=4) for _ in range(2))
        paris = server.complete("The capital of France is", max_tokens=1)
        (line,) = (line for line in server.log().splitlines() if "kvfold runs" in line)
    assert "26 turboquant_k8v4, 4 bfloat16 layers" in line
    assert "calibration took" in server.log() and "pages differ" not in server.log()
    assert paris["choices"][0]["text"] == " Paris"
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
    assert again["choices"][0]["text"] == first["choices"][0]["text"]
