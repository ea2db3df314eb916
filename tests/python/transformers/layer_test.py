"""One layer on made-up keys, beside a plain copy of every token."""

import random

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, MistralConfig, masking_utils

from kvfold.transformers import KvfoldCache
from tests.python.arrays import DEVICE, assert_rows_close, doubles, exact_attention

HEADS, DIM = 2, 64


class Twins:
    def __init__(self, padding, window=None, dtype=torch.float32, **options):
        config = MistralConfig(num_hidden_layers=1, sliding_window=window)
        self.cache = KvfoldCache(config, **options)
        self.padding, self.window, self.dtype = torch.tensor(padding), window, dtype
        self.k = self.v = torch.empty(len(padding), 0, HEADS, DIM)
        self.generator = torch.Generator().manual_seed(0)

    def step(self, tokens, change=lambda k, v: (k, v)):
        """kvfold's result and the exact one for each row's last queries."""
        batch, cached = self.k.shape[:2]
        q, k, v = torch.randn(3, batch, tokens, HEADS, DIM, generator=self.generator).to(self.dtype)
        k, v = change(k, v)
        self.k, self.v = torch.cat((self.k, k), dim=1), torch.cat((self.v, v), dim=1)
        mask = AttentionMaskInterface()["kvfold"](
            batch,
            tokens,
            cached + tokens,
            q_offset=cached,
            mask_function=masking_utils.sliding_window_causal_mask_function(self.window)
            if self.window
            else masking_utils.causal_mask_function,
            attention_mask=(torch.arange(cached + tokens) >= self.padding[:, None]).to(DEVICE),
        )
        states = [x.transpose(1, 2).to(DEVICE) for x in (q, k, v)]
        keys, values = self.cache.update(*states[1:], layer_idx=0)
        out, _ = AttentionInterface()["kvfold"](None, states[0], keys, values, mask)
        assert out.isfinite().all()
        found, expected = [torch.ones(1, HEADS, DIM)], [torch.ones(1, HEADS, DIM)]
        for row, padding in enumerate(self.padding):
            if (n := min(8, tokens, cached + tokens - padding)) > 0:
                seen = (self.k[row, padding:], self.v[row, padding:])
                found.append(doubles(out[row, -n:]))
                expected.append(exact_attention(q[row, -n:], *seen, window=self.window)[0])
        return torch.cat(found), torch.cat(expected)

    def crop(self, tokens):
        self.cache.crop(-tokens)
        self.k, self.v = (x[:, : x.shape[1] - tokens] for x in (self.k, self.v))

    def reorder(self, rows):
        self.cache.reorder_cache(torch.tensor(rows, device=DEVICE))
        self.k, self.v, self.padding = self.k[rows], self.v[rows], self.padding[rows]


@pytest.mark.parametrize("seed", range(40))
def test_any_sequence_of_steps_crops_and_reorders(seed):
    draw = random.Random(seed)
    twins = Twins(
        [draw.choice([0, 2, 126, 131, draw.randrange(600)]) for _ in range(3)],
        window=draw.choice([None, None, 1, 50, 400]),
        dtype=draw.choice([torch.float32, torch.float16]),
        format="f16",
        exact_first=draw.choice([0, 4, 200]),
        exact_recent=draw.choice([0, 7, 128]),
    )
    for _ in range(12):
        tokens = draw.choice([1, 2, 5, 127, 128, 300])
        assert_rows_close(*twins.step(tokens))
        if draw.random() < 0.4:
            twins.crop(draw.randint(0, min(tokens, 128) if twins.window else twins.k.shape[1]))
        if draw.random() < 0.3:
            twins.reorder(draw.choices(range(len(twins.padding)), k=draw.randint(1, 4)))


def test_a_sliding_window_bounds_the_memory():
    twins = Twins([0, 900], window=300)
    sizes = []
    for _ in range(20):
        twins.step(128)
        sizes.append(twins.cache.nbytes)
    assert len(set(sizes[4:])) == 1


def test_a_recording_window_can_be_cropped_to_its_last_crop():
    twins = Twins([0], window=300, format="f16")
    twins.step(700)
    twins.cache.activate_past_recording()
    twins.step(600)
    twins.crop(600)
    assert_rows_close(*twins.step(1))


def error_after(changes, **options):
    """The mean error of a row, once blocks of keys and values have been changed in turn."""
    twins = Twins([0], **options)
    for change in changes:
        twins.step(512, change)
    found, expected = twins.step(8, changes[-1])
    return ((found - expected).norm() / expected.norm()).item(), twins.cache.formats[0]


def shifted(norm, channels=slice(None)):
    offset = torch.zeros(DIM)
    offset[channels] = 1
    return lambda k, v: (k + norm * offset / offset.norm(), v)


def test_keys_that_share_an_offset_lose_nothing_more():
    usual, _ = error_after([shifted(0)])
    error, format = error_after([shifted(900)])
    assert error < 1.1 * usual and format == "turboquant_4bit_nc"
    assert error_after([shifted(900)], balance_keys=False, max_logit_noise=None)[0] > 4 * usual


@pytest.mark.parametrize(("drift", "codec"), [(150, "q8_0"), (3000, "f16")])
def test_keys_that_drift_from_the_balance_get_a_wider_codec(drift, codec):
    usual, _ = error_after([shifted(0)])
    changes = [shifted(0), shifted(drift, channels=slice(0, 64, 8))]
    error, format = error_after(changes)
    assert error < 4 * usual and format == f"{codec}/minmax4"
    assert error < error_after(changes, max_logit_noise=None)[0] / 2


def test_values_beyond_the_format_make_the_layer_bf16():
    error, format = error_after([shifted(0), lambda k, v: (k, v - 125000)])
    assert error < 1e-2 and format == "bf16"
