"""The vLLM features that tests can vouch for, and how their reports say so."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

PLUGIN = "python/kvfold/vllm"
# From the weaker evidence to the stronger.
LEVELS = ("layer", "engine")

FEATURES = {
    "serve": "`vllm serve` with only the flag",
    "10k": "A completion after 10k tokens, with the length limit overridden",
    "32k": "A completion after 32k tokens, likewise",
    "prefix caching": "Prefix caching",
    "chunks": "Chunked prefill and decode",
    "presets": "All four presets",
    "fp8": "FP8 and 16-bit caches",
    "stock": "The same outputs and pages as stock TurboQuant",
    "drafts": "Speculative decoding, by n-grams",
    "draft model": "Speculative decoding, by a draft model",
    "eagle": "Speculative decoding, by EAGLE or MTP",
    "graphs": "Full CUDA graphs, with draft tokens",
    "manners": "No wait for the GPU; memory within vLLM's profile",
    "dynamo": "`torch.compile`, with Dynamo's eager backend",
    "inductor": "Inductor, piecewise graphs, and FlashAttention beside kvfold",
    "windows": "Sliding windows",
    "softcap": "Softcap",
    "sinks": "Sinks",
    "alibi": "ALiBi",
    "shared": "Shared caches",
    "hybrid": "A hybrid model's large pages",
    "weights": "Protection by weights",
    "calibration": "Protection by calibration",
    "tensor parallel": "Tensor parallelism of 2",
    "pipeline": "Pipeline parallelism of 2",
    "context parallel": "Decode context parallelism",
    "transfer": "Saved pages, by the example connector: hits if alike, misses if not",
    "nixl": "KV transfer by NIXL, LMCache or Mooncake",
    "lora": "An engine with LoRA enabled",
    "sleep": "Sleep mode",
}


@dataclass(frozen=True)
class Test:
    version: str
    backend: str
    device: str
    features: dict[str, str]  # Each one's level.


def plugin_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).hexdigest()


def read_pytest(report: Path, plugin: Path) -> list[Test]:
    """The tests that passed, which must have run the plugin that is in this folder now."""
    tests = []
    for case in ElementTree.parse(report).findall(".//testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            raise ValueError(f"{report}: {case.get('name')} failed")
        if case.find("skipped") is not None:
            continue
        pairs = [(p.get("name", ""), p.get("value", "")) for p in case.findall(".//property")]
        facts = dict(pairs)
        if facts.get("plugin") != plugin_digest(plugin):
            raise ValueError(f"{report}: {case.get('name')} did not run the present {PLUGIN}")
        features = {value: level for level in LEVELS for name, value in pairs if name == level}
        if unknown := features.keys() - FEATURES.keys():
            raise ValueError(f"{report}: {min(unknown)} is not one of {', '.join(FEATURES)}")
        tests.append(Test(facts["vllm"], facts["backend"], facts["device"], features))
    if not tests:
        raise ValueError(f"{report}: no test ran")
    return tests
