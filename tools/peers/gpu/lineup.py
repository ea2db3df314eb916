"""Which peer runs which tasks. A peer's libraries are imported only in its own process."""

from functools import partial
from pathlib import Path

from tools.peers.gpu.cases import DECODES, PREFILLS, STORES, Task
from tools.peers.gpu.workers import Entrant, Peer

_VLLM_PRESETS = ("turboquant_k8v4", "turboquant_4bit_nc", "turboquant_3bit_nc")
_SDPA_BACKENDS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}
# Each format, and whether its fused kernel is on. A mixed pair has only the vector kernel.
_GGML_KERNELS = (
    ("f16/turbo3", False),
    ("turbo3", True),
    ("turbo3", False),
    ("turbo4", True),
    ("turbo4", False),
)


def _open_sdpa(backend: str) -> Peer:
    from tools.peers.gpu.sdpa_peer import SdpaPeer

    return SdpaPeer(backend)


def _open_flashinfer(format_name: str) -> Peer:
    from tools.peers.gpu.flashinfer_peer import FlashInferPeer

    return FlashInferPeer(format_name)


def _open_vllm(tree: Path, preset: str) -> Peer:
    from tools.peers.gpu.vllm_peer import VllmPeer

    return VllmPeer(tree, preset)


def _open_ggml(library: Path, format_name: str, fused: bool) -> Peer:
    from tools.peers.gpu.ggml_peer import GgmlPeer

    return GgmlPeer(library, format_name, fused)


def entrants(flashinfer: bool, vllm_trees: list[Path], ggml: Path | None) -> list[Entrant]:
    found = []
    for name, backend in _SDPA_BACKENDS.items():
        tasks = [Task(case, "bf16") for case in (*DECODES, PREFILLS[-1])]
        found.append(Entrant(name, tasks, partial(_open_sdpa, backend)))
    if flashinfer:
        for format_name in ("bf16", "fp8"):
            tasks = [Task(case, format_name) for case in DECODES]
            found.append(Entrant("FlashInfer", tasks, partial(_open_flashinfer, format_name)))
    for tree in vllm_trees:
        name = f"vLLM ({tree.name})" if len(vllm_trees) > 1 else "vLLM"
        for preset in _VLLM_PRESETS:
            tasks = [Task(case, preset) for case in (*DECODES, *STORES, *PREFILLS)]
            found.append(Entrant(name, tasks, partial(_open_vllm, tree, preset)))
    if ggml:
        for pair, fused in _GGML_KERNELS:
            tasks = [Task(case, pair, paged=False) for case in DECODES]
            found.append(Entrant("llama.cpp", tasks, partial(_open_ggml, ggml, pair, fused)))
    return found
