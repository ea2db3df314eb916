"""Settles every layer's format, and names the outcome."""

import hashlib
import time
from typing import Any

from vllm import envs
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvfold.vllm import calibration, transfer
from kvfold.vllm.attention import is_served
from kvfold.vllm.ranks import gather

# Below this compute capability, stock vLLM writes that preset's keys in another FP8.
_FP8_PRESET, _NATIVE_FP8 = "turboquant_k8v4", 89
_TAG_DIGITS = 16

_logger = init_logger(f"vllm.{__name__}")


def settle(worker: Any) -> str:
    """Returns a tag that two engines share only if they read each other's pages alike."""
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    served = [layer for layer in layers if is_served(layer)]
    # Some of vLLM's loaders never tell a layer that its weights have arrived.
    for layer in served:
        layer.impl.examine_weights()
    guarded = [layer for layer in served if layer.impl.guard]
    # A worker that joins a running engine cannot run the model alone.
    if any(gather(bool(guarded), get_pp_group())) and not envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:
        _calibrate(worker, guarded)

    differences = {layer.impl.guard.describe() for layer in guarded if layer.impl.guard.has_acted}
    old_gpu = current_platform.is_cuda() and not current_platform.has_device_capability(_NATIVE_FP8)
    if old_gpu and any(layer.kv_cache_dtype == _FP8_PRESET for layer in served):
        differences.add("e4m3 keys")
    for group in (get_tp_group(), get_pp_group()):
        differences = differences.union(*gather(differences, group))
    if not differences:
        return transfer.STOCK_PAGES
    tag = hashlib.sha256("\n".join(sorted(differences)).encode()).hexdigest()[:_TAG_DIGITS]
    _logger.info_once("kvfold's pages differ from stock vLLM's, and have the tag %s.", tag)
    return tag


def _calibrate(worker: Any, layers: list[Any]) -> None:
    start = time.monotonic()
    try:
        samples = calibration.observe(worker)
    except Exception as error:
        advice = "KVFOLD_VLLM_UNTAGGED=1 starts without that, and protects by the weights alone"
        raise RuntimeError(f"kvfold could not run this model to calibrate it. {advice}") from error
    # A drafter's layers have no samples. Their errors cost speed, but never change a token.
    for layer in layers:
        if layer.layer_name in samples:
            layer.impl.guard.check(layer, samples[layer.layer_name])
            layer.impl.follow_guard(layer)
    _logger.info_once("kvfold's calibration took %.1f s.", time.monotonic() - start)
