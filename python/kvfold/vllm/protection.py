"""Keeps a layer whose keys would not survive their codec from ruining the model."""

import os
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention

import kvfold
from kvfold.vllm import formats, rotary
from kvfold.vllm.weights import read_weights

# Expected errors of a logit, in nats. Up to the first, a layer is left as stock vLLM has it.
_HARMLESS_NOISE = 0.5
_RUINOUS_NOISE = 1.0
# A balance must leave at most this share of the noise, to be worth pages that differ from stock's.
_USEFUL_SHARE = 2 / 3

_logger = init_logger(f"vllm.{__name__}")


class Protection(NamedTuple):
    cache_dtype: str
    key_balance: kvfold.KeyBalance | None


def choose(
    cache_dtypes: list[str], layer: Attention, parent: torch.nn.Module, config: VllmConfig
) -> Protection:
    """The first cache type that the layer's keys survive, with this rank's heads of its balance.

    Every tensor-parallel rank must call this, and they all reach the same answer.
    """
    stock = Protection(cache_dtypes[0], None)
    exempt = stock.cache_dtype in formats.PLAIN or layer.kv_sharing_target_layer_name
    if exempt or os.environ.get("KVFOLD_VLLM_PROTECT") == "0":
        return stock
    weights = read_weights(layer, parent)
    if weights is None:
        return stock

    keys, queries = weights.samples(rotary.of_layer(layer, parent, config))
    balance = kvfold.fit_key_balance(keys, queries)

    def noise(cache_dtype: str, key_balance: kvfold.KeyBalance | None) -> float:
        format = formats.format_of(cache_dtype)
        return kvfold.logit_noise(format, keys, queries, key_balance, layer.impl.scale)

    stock_noise = noise(*stock)
    if stock_noise <= _HARMLESS_NOISE:
        return stock
    choice = Protection(cache_dtypes[-1], None)
    for dtype in cache_dtypes[:-1]:
        helps = noise(dtype, balance) <= _USEFUL_SHARE * noise(dtype, None)
        candidate = Protection(dtype, balance if helps else None)
        if noise(*candidate) <= _RUINOUS_NOISE:
            choice = candidate
            break
    if choice.cache_dtype == stock.cache_dtype and choice.key_balance is None:
        return stock

    _report(layer, choice, stock_noise, noise(*choice), config)
    if choice.key_balance is None:
        return choice
    local = kvfold.KeyBalance(*(part[weights.local_kv_heads] for part in balance))
    return Protection(choice.cache_dtype, local)


def _report(
    layer: Attention, choice: Protection, before: float, after: float, config: VllmConfig
) -> None:
    how = choice.cache_dtype + (" with balanced keys" if choice.key_balance else "")
    message = "kvfold protects %s: %s lowers the expected logit noise from %.2f to %.2f."
    _logger.info_once(message, layer.layer_name, how, before, after)
    if config.kv_transfer_config is not None:
        _logger.warning_once(
            "kvfold protects this model, so its pages differ from stock vLLM's. Every instance "
            "that exchanges KV with this one must run the same kvfold. To exchange KV with stock "
            "vLLM, set KVFOLD_VLLM_PROTECT=0."
        )
