"""Bad arguments raise ValueError or TypeError, with a message that starts with their name."""

import numpy as np
import pytest
import torch

import kvfold
from tests.python.arrays import DEVICE, KINDS, convert, integers
from tests.python.problem import DIM, PAGES, SHAPE, Problem


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("format", "auto", ValueError),
        ("format", "k8v4\0", ValueError),
        ("format", None, TypeError),
        ("num_pages", 0, ValueError),
        ("num_pages", 2**40, ValueError),
        ("page_size", 16.0, TypeError),
        ("num_kv_heads", -1, ValueError),
        ("head_dim", 1024, ValueError),
        ("device", "tpu", ValueError),
        ("key_scale", 0.5, TypeError),
        ("value_scale", convert(np.ones(1, np.float32)), ValueError),
        ("key_balance", (convert(np.ones(DIM, np.float32)),) * 2, ValueError),
    ],
)
def test_construction(name, value, error):
    with pytest.raises(error, match=f"^{name}[:.]"):
        kvfold.PagedCache(**{"format": "turboquant_k8v4", "device": DEVICE, **SHAPE, name: value})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("q", [[1.0]], TypeError),
        ("q", np.zeros((2, 8, DIM)), TypeError),
        ("q", np.zeros((2, DIM), np.float32), ValueError),
        ("q", np.zeros((2, 1, 1, 8, DIM), np.float32), ValueError),
        ("q", np.zeros((2, 3, DIM), np.float32), ValueError),
        ("page_table", np.zeros((2, 8), np.int64), ValueError),
        ("seq_lens", [100, 37], TypeError),
        ("query_starts", np.zeros(2, np.int32), ValueError),
        ("scale", "0.1", TypeError),
        ("scale", float("nan"), ValueError),
        ("causal", None, TypeError),
        ("window", 0, ValueError),
        ("window", 2**40, ValueError),
        ("softcap", -1, ValueError),
        ("sinks", np.zeros(3, np.float32), ValueError),
        ("alibi", np.zeros(8, np.float16), ValueError),
        ("out", np.zeros((2, 8, 32), np.float32), ValueError),
        ("tail", kvfold.ExactTail(1, 2), TypeError),
    ],
)
def test_attend(kind, name, value, error):
    with pytest.raises(error, match=f"^{name}[:.]"):
        Problem(kind=kind).attend(
            **{name: convert(value, kind) if isinstance(value, np.ndarray) else value}
        )


@pytest.mark.parametrize("kind", KINDS)
def test_store_wrap_and_merge(kind):
    problem = Problem(kind=kind)
    with pytest.raises(ValueError, match=r"^k: "):
        problem.cache.store(problem.k[1:], problem.v, problem.slots)
    with pytest.raises(ValueError, match=r"^v: "):
        problem.cache.store(problem.k, problem.v[1:], problem.slots)
    with pytest.raises(ValueError, match=r"^pages: .* must be 70"):
        kvfold.PagedCache.wrap("turboquant_4bit_nc", problem.cache.pages, head_dim=DIM)
    out, lse = problem.attend(return_lse=True)
    with pytest.raises(ValueError, match=r"^lse_b: "):
        kvfold.merge(out, lse, out, lse[1:])


def test_a_bad_page_is_reported_by_the_call_or_by_check():
    problem = Problem()
    with pytest.raises(ValueError, match=r"^page_table: "):
        problem.attend(page_table=integers([[PAGES] * 8] * 2))
        problem.cache.check()
    problem.attend()
    problem.cache.check()


def test_backward_is_refused():
    problem = Problem()
    q = problem.q.clone().requires_grad_()
    out = problem.attend(q=q)
    assert torch.equal(out, problem.attend())
    with pytest.raises(NotImplementedError, match="no gradients"):
        (out + q).sum().backward()


def test_backward_is_refused_whichever_input_and_result_it_passes():
    problem = Problem()
    out, lse = problem.attend(return_lse=True)
    tail = problem.k[: len(problem.q)]
    calls = [
        (problem.q, lambda x: problem.attend(q=x, return_lse=True)),
        (lse[0], lambda x: problem.attend(sinks=x, return_lse=True)),
        (tail, lambda x: problem.attend(tail=kvfold.ExactTail(tail, x), return_lse=True)),
        (out, lambda x: kvfold.merge(out, lse, x, lse)),
        (lse, lambda x: kvfold.merge(out, x, out, lse)),
    ]
    for array, call in calls:
        source = array.clone().requires_grad_()
        for result in call(source):
            with pytest.raises(NotImplementedError, match="no gradients"):
                (result.sum() + source.sum()).backward()


@pytest.mark.parametrize("name", ["format", "head_dim", "pages", "values"])
def test_what_a_cache_wraps_cannot_be_replaced(name):
    cache = Problem().cache
    setattr(cache, name, getattr(cache, name))  # As `cache.pages |= mask` does.
    with pytest.raises(AttributeError, match=f"^{name}: "):
        setattr(cache, name, object())
