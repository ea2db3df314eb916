"""Seeded inputs in each kind of array, and float64 attention to judge results by."""

import os

import numpy as np
import torch

# The GPU's test target sets this to "cuda".
DEVICE = os.environ.get("KVFOLD_TEST_DEVICE", "cpu")
KINDS = ["numpy", "torch"] if DEVICE == "cpu" else ["torch"]
ROW_ERROR = 3e-3


def convert(array, kind="torch"):
    return array if kind == "numpy" else torch.from_numpy(array).to(DEVICE)


def normal(seed, *shape, kind="torch"):
    return convert(np.random.default_rng(seed).standard_normal(shape, np.float32), kind)


def integers(values, kind="torch"):
    return convert(np.array(values, np.int32), kind)


def doubles(array):
    return torch.as_tensor(array).detach().cpu().double()


def exact_attention(
    q, k, v, scale=None, causal=True, window=None, softcap=None, sinks=None, alibi=None
):
    """One sequence's output and log-sum-exp. Its queries stand at its last positions."""
    q, k, v = map(doubles, (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if alibi is not None:
        logits -= doubles(alibi)[:, None, None] * distance.abs()
    hidden = ((distance < 0) & causal) | (distance.abs() >= (window or len(k)))
    logits = logits.masked_fill(hidden, -torch.inf)
    lse = logits.logsumexp(dim=2)
    if sinks is not None:
        lse = torch.logaddexp(lse, doubles(sinks)[:, None])
    return torch.einsum("hqk,khd->qhd", (logits - lse[..., None]).exp(), v), lse.T


def assert_rows_close(actual, expected, bound=ROW_ERROR):
    actual, expected = doubles(actual), doubles(expected)
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() <= bound
