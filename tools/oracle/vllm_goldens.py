"""What each vLLM golden covers."""

from collections.abc import Callable
from functools import partial

import torch

from tools.oracle import inputs
from tools.oracle.golden import in_case
from tools.oracle.inputs import Tensors
from tools.oracle.vllm_kernels import DEVICE, E4B15_FORMAT, FloatLayer, TurboQuantLayer, Vllm

_FP8_KEY_FORMATS = ["turboquant_k8v4", E4B15_FORMAT]
_FP8_FORMATS = ["fp8_e4m3", "fp8_e5m2"]


def _on_device(tensors: Tensors) -> Tensors:
    return {name: tensor.to(DEVICE) for name, tensor in tensors.items()}


def _scales(key: list[float], value: list[float]) -> Tensors:
    return _on_device({"key_scale": torch.tensor(key), "value_scale": torch.tensor(value)})


def _turboquant(vllm: Vllm, dtype: str, head_dim: int) -> Tensors:
    given = _on_device(inputs.paged(dtype, head_dim))
    golden = dict(given)
    # Upstream's mse keys need a power of two.
    for name in [*vllm.presets, E4B15_FORMAT] if head_dim.bit_count() == 1 else _FP8_KEY_FORMATS:
        layer = TurboQuantLayer(vllm, name, *given["keys"].shape[1:])
        case = layer.store(given)
        case |= layer.attend(given | case)
        if dtype == "f16":
            case |= layer.load(case["pages"], inputs.LOADED_SLOTS)
        golden |= in_case(name, case)
    return golden


def _fp8(vllm: Vllm, dtype: str, head_dim: int) -> Tensors:
    given = _on_device(inputs.paged(dtype, head_dim))
    golden = dict(given)
    for name in _FP8_FORMATS:
        layer = FloatLayer(vllm, name)
        per_tensor, per_head = _scales([0.25], [0.5]), _scales([0.3, 1.7], [0.011, 3.0])
        per_tensor |= layer.store(given | per_tensor)
        per_head |= layer.store(given | per_head)
        # With bf16 queries upstream also rounds the probabilities to bf16: too coarse to judge by.
        if dtype == "f16":
            per_tensor |= layer.attend(given | per_tensor)
        golden |= in_case(name, per_tensor) | in_case(f"{name}@head_scales", per_head)
    return golden


def _fp8_boundaries(vllm: Vllm, dtype: str) -> Tensors:
    given = _on_device(inputs.fp8_boundaries(dtype))
    golden = dict(given)
    for name in _FP8_KEY_FORMATS:
        golden |= in_case(name, TurboQuantLayer(vllm, name, *given["keys"].shape[1:]).store(given))
    for name in _FP8_FORMATS:
        golden |= in_case(name, FloatLayer(vllm, name).store(given))
    return golden


def _fp8_codes(vllm: Vllm) -> Tensors:
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)

    def page(key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return torch.cat([key, value]).repeat(1, 1, inputs.PAGE_SIZE, 1)

    golden: Tensors = {}
    for name in _FP8_KEY_FORMATS:
        pages = page(codes, codes[:132])
        loaded = TurboQuantLayer(vllm, name, 1, 256).load(pages, 1)
        golden |= in_case(name, {"pages": pages} | loaded)
    # Upstream has no load for these, but attention over one token returns that token's value.
    one_token = {
        "queries": torch.zeros(1, 1, 256, dtype=torch.float16),
        "page_table": torch.zeros(1, 1, dtype=torch.int32),
        "seq_lens": torch.ones(1, dtype=torch.int32),
    }
    for name in _FP8_FORMATS:
        case = {"pages": page(torch.zeros_like(codes), codes)} | _scales([0.25], [0.5])
        out = FloatLayer(vllm, name).attend(_on_device(one_token) | case)["out"]
        golden |= in_case(name, case | {"loaded_values": out})
    return golden


def _options(vllm: Vllm) -> Tensors:
    given = _on_device(inputs.paged("f16", 64))
    layer = FloatLayer(vllm, "f16")
    cache = layer.store(given)
    golden = given | in_case("f16", cache | layer.attend(given | cache))
    for name, options in inputs.attention_options(64).items():
        out = layer.attend(given | cache | _on_device(options))
        golden |= in_case(f"f16@{name}", options | out)
    return golden


def _codebooks(vllm: Vllm) -> Tensors:
    golden: Tensors = {}
    for codec, preset in {"mse3": "turboquant_3bit_nc", "mse4": "turboquant_4bit_nc"}.items():
        for head_dim in (32, 64, 128, 256, 512):
            layer = TurboQuantLayer(vllm, preset, 1, head_dim)
            golden |= in_case(f"{codec}@{head_dim}", layer.codebook())
    return golden


def _merge(vllm: Vllm) -> Tensors:
    given = _on_device(inputs.partial_results())
    return given | vllm.merge(given)


def recipes(vllm: Vllm) -> dict[str, Callable[[], Tensors]]:
    makers: dict[str, Callable[[Vllm], Tensors]] = {
        "codebooks": _codebooks,
        "fp8-codes": _fp8_codes,
        "options": _options,
        "merge": _merge,
    }
    for dtype in ("f16", "bf16"):
        for head_dim in (64, 127, 128, 256):
            makers[f"turboquant-{dtype}-d{head_dim}"] = partial(
                _turboquant, dtype=dtype, head_dim=head_dim
            )
    for dtype, head_dim in (("f16", 128), ("bf16", 64)):
        makers[f"fp8-{dtype}-d{head_dim}"] = partial(_fp8, dtype=dtype, head_dim=head_dim)
    for dtype in inputs.DTYPES:
        makers[f"fp8-boundaries-{dtype}"] = partial(_fp8_boundaries, dtype=dtype)
    return {name: partial(maker, vllm) for name, maker in makers.items()}


def live_recipes(vllm: Vllm, vectors: int) -> dict[str, Callable[[], Tensors]]:
    """Stores of `vectors` keys and as many values, too large to commit."""

    def store(dtype: str) -> Tensors:
        given = _on_device(inputs.bulk(dtype, 128, vectors))
        golden = dict(given)
        for name in vllm.presets:
            layer = TurboQuantLayer(vllm, name, *given["keys"].shape[1:])
            golden |= in_case(name, layer.store(given))
        return golden

    return {f"live-{dtype}": partial(store, dtype) for dtype in ("f16", "bf16")}
