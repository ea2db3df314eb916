"""Keeps a layer whose keys would not survive their codec from ruining the model."""

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention

import kvfold
from kvfold.vllm import formats, rotary
from kvfold.vllm.ranks import gather
from kvfold.vllm.samples import Sample
from kvfold.vllm.weights import kv_head_copies, read_weights

# Expected errors of a logit, in nats. Up to the first two, a layer is left as stock vLLM has it.
_HARMLESS_NOISE_FROM_WEIGHTS = 0.5
# Real keys and queries are larger than made-up ones: GPT-2 is unharmed by 2.6.
_HARMLESS_OBSERVED_NOISE = 3.0
_RUINOUS_NOISE = 1.0
# A balance must leave at most this share of the noise, to be worth pages that differ from stock's.
_USEFUL_SHARE = 2 / 3
# More noise is harmless in a head whose choice of token is clear-cut, as some of GPT-2's are.
_HARMLESS_MISPLACED_SHARE = 0.4

_logger = init_logger(f"vllm.{__name__}")


class Choice(NamedTuple):
    cache_dtype: str
    balanced: bool


class Guard:
    """Chooses one layer's format. All tensor-parallel ranks call each method, and they agree.

    A balance comes from the weights alone, so that it has the same bits on every machine.
    Activations differ by rounding, so they only pick among the few formats.
    """

    def __init__(
        self, cache_dtypes: list[str], layer: Attention, parent: torch.nn.Module, config: VllmConfig
    ) -> None:
        """`cache_dtypes` are the configured type and then the wider ones."""
        self.choice = Choice(cache_dtypes[0], balanced=False)
        self.has_acted = False
        self._cache_dtypes = cache_dtypes
        self._name, self._scale = layer.layer_name, layer.impl.scale
        self._copies = kv_head_copies(parent)
        self._balance = self._local_balance = None

        weights = read_weights(layer, parent)
        if weights is None:
            return
        keys, queries = weights.samples(rotary.of_layer(layer, parent, config))
        self._balance = kvfold.fit_key_balance(keys, queries)
        self._local_balance = kvfold.KeyBalance(*(p[weights.local_kv_heads] for p in self._balance))
        self._made_up = Sample(keys, queries).condensed()
        if self._made_up_noise(self.choice) > _HARMLESS_NOISE_FROM_WEIGHTS:
            self._improve(self._made_up_noise, "its weights")

    def check(self, layer: Attention, sample: Sample) -> None:
        """Changes the choice if real keys would not survive it. They are this rank's heads."""
        group = get_tp_group()
        if not all(gather(all(side.isfinite().all() for side in sample), group)):
            _logger.warning_once("kvfold cannot calibrate layers whose keys are not finite.")
            return
        keys, queries = sample.without_sinks().condensed()
        if self._copies > 1:
            first = group.rank_in_group // self._copies * self._copies
            queries = torch.cat(gather(queries, group)[first : first + self._copies], dim=1)

        def noise(choice: Choice) -> float:
            local = self._noise(choice, Sample(keys, queries), self._local_balance)
            return max(gather(local, group))

        if noise(self.choice) <= _HARMLESS_OBSERVED_NOISE:
            return
        format = formats.format_of(self.choice.cache_dtype)
        misplaced = sample.misplaced_share(layer, format, self.key_balance)
        if max(gather(misplaced, group)) > _HARMLESS_MISPLACED_SHARE:
            self._improve(noise, "calibration")

    @property
    def key_balance(self) -> kvfold.KeyBalance | None:
        """Of this rank's heads, on the CPU."""
        return self._local_balance if self.choice.balanced else None

    def describe(self) -> str:
        """Is the same for two layers only if they can read each other's pages."""
        parts = self._balance if self._balance and self.choice.balanced else ()
        digest = hashlib.sha256(b"".join(np.asarray(part).tobytes() for part in parts))
        return f"{self._name} {self.choice.cache_dtype} {digest.hexdigest()}"

    def _noise(self, choice: Choice, sample: Sample, balance: kvfold.KeyBalance | None) -> float:
        format, used = formats.format_of(choice.cache_dtype), balance if choice.balanced else None
        return kvfold.logit_noise(format, *sample, used, self._scale)

    def _made_up_noise(self, choice: Choice) -> float:
        return self._noise(choice, self._made_up, self._balance) if self._balance else 0

    def _improve(self, noise: Callable[[Choice], float], source: str) -> None:
        before = noise(self.choice)
        # Calibration sees only early positions, so what the weights foretell still counts.
        choice = self._narrowest(lambda choice: max(noise(choice), self._made_up_noise(choice)))
        if choice == self.choice:
            return
        self.choice, self.has_acted = choice, True
        how = choice.cache_dtype + (" with balanced keys" if choice.balanced else "")
        message = "kvfold protects %s: by %s, %s lowers the expected logit noise from %.2f to %.2f."
        _logger.info_once(message, self._name, source, how, before, noise(choice))

    def _narrowest(self, noise: Callable[[Choice], float]) -> Choice:
        *packed, plain = self._cache_dtypes[self._cache_dtypes.index(self.choice.cache_dtype) :]
        for dtype in packed:
            bare = noise(Choice(dtype, False))
            balanced = noise(Choice(dtype, True)) if self._balance else math.inf
            helps = balanced <= _USEFUL_SHARE * bare
            if (balanced if helps else bare) <= _RUINOUS_NOISE:
                return Choice(dtype, helps)
        return Choice(plain, False)
