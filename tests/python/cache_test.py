"""Each argument reaches the library, and each result comes back in the caller's kind of array."""

import copy

import numpy as np
import pytest
import torch

import kvfold
from tests.python.arrays import (
    DEVICE,
    KINDS,
    assert_rows_close,
    convert,
    doubles,
    integers,
    normal,
)
from tests.python.problem import DIM, HEADS, KV_HEADS, LENGTHS, PAGE_SIZE, PAGES, SHAPE, Problem

every_kind = pytest.mark.parametrize("kind", KINDS)


def zero_bytes(kind, *shape):
    return convert(np.zeros(shape, np.uint8), kind)


@every_kind
@pytest.mark.parametrize("format", ["turboquant_k8v4", "turboquant_3bit_nc", "f16/turbo3", "q8_0"])
def test_decode(kind, format):
    problem = Problem(format, kind)
    out = problem.attend(query_starts=None)
    assert type(out) is type(problem.q)
    assert out.dtype == problem.q.dtype
    assert_rows_close(out, problem.expected()[0])


@every_kind
@pytest.mark.parametrize(
    "option",
    [{}, {"scale": 0.05}, {"causal": False}, {"window": 9}, {"softcap": 1}, "sinks", "alibi"],
    ids=str,
)
def test_options(kind, option):
    problem = Problem(kind=kind, queries=(40, 3))
    options = {option: abs(normal(4, HEADS, kind=kind))} if isinstance(option, str) else option
    out, lse = problem.attend(return_lse=True, **options)
    expected_out, expected_lse = problem.expected(**options)
    assert type(lse) is type(problem.q)
    assert_rows_close(out, expected_out)
    np.testing.assert_allclose(doubles(lse), expected_lse, atol=5e-3)


@every_kind
def test_out_is_written_in_place_through_its_strides(kind):
    problem = Problem(kind=kind)
    wide = normal(5, 2, HEADS, 2 * DIM, kind=kind)
    untouched = doubles(wide[..., DIM:])
    out = wide[..., :DIM]
    assert problem.attend(out=out) is out
    assert_rows_close(wide[..., :DIM], problem.expected()[0])
    assert torch.equal(doubles(wide[..., DIM:]), untouched)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_queries_give_16_bit_results(dtype):
    problem = Problem()
    q = problem.q.to(dtype)
    out = problem.attend(q=q)
    assert out.dtype == dtype
    assert torch.equal(out, problem.attend(q=q, out=torch.empty_like(problem.q)).to(dtype))


@every_kind
def test_wrapped_token_major_pages_get_the_same_bytes(kind):
    memory = zero_bytes(kind, PAGES, PAGE_SIZE, KV_HEADS, kvfold.slot_bytes("turboquant_k8v4", DIM))
    Problem(kvfold.PagedCache.wrap("turboquant_k8v4", memory.swapaxes(1, 2), head_dim=DIM), kind)
    assert memory.any()
    assert torch.equal(doubles(memory.swapaxes(1, 2)), doubles(Problem(kind=kind).cache.pages))


@every_kind
def test_keys_and_values_apart(kind):
    keys, values = (zero_bytes(kind, PAGES, KV_HEADS, PAGE_SIZE, size) for size in (2 * DIM, 50))
    problem = Problem(kvfold.PagedCache.wrap("f16/turbo3", keys, values, head_dim=DIM), kind)
    assert keys.any() and values.any()
    assert_rows_close(problem.attend(), Problem("f16/turbo3", kind).expected()[0])


@every_kind
def test_scales_are_read_when_a_call_runs(kind):
    key_scale, value_scale = (convert(np.float32(x), kind) for x in ([0.25], [0.5, 2]))
    cache = kvfold.PagedCache(
        "fp8", device=DEVICE, key_scale=key_scale, value_scale=value_scale, **SHAPE
    )
    problem = Problem(cache, kind)
    k, v = cache.load(problem.slots)
    assert_rows_close(k, problem.k, bound=2**-4)
    key_scale *= 2
    value_scale *= 4
    assert_rows_close(problem.attend(), problem.expected((2 * k, 4 * v))[0])


@every_kind
def test_a_key_balance_saves_keys_that_share_an_offset(kind):
    offset = 100 * normal(6, KV_HEADS, DIM, kind=kind)
    balance = kvfold.KeyBalance(offset, 1 + abs(normal(7, KV_HEADS, DIM, kind=kind)))
    cache = kvfold.PagedCache("turboquant_4bit_nc", device=DEVICE, key_balance=balance, **SHAPE)
    problem = Problem(cache, kind)
    cache.store(problem.k + offset, problem.v, problem.slots)
    assert_rows_close(cache.load(problem.slots)[0] - offset, problem.k, bound=0.25)
    assert_rows_close(problem.attend(), problem.expected()[0])


@every_kind
def test_a_tail_of_every_token_is_exact_attention(kind):
    problem = Problem("turboquant_3bit_nc", kind)
    tail = kvfold.ExactTail(problem.k, problem.v, integers([0, LENGTHS[0], sum(LENGTHS)], kind))
    assert_rows_close(problem.attend(tail=tail), problem.expected((problem.k, problem.v))[0])


@every_kind
def test_a_tail_may_leave_gaps(kind):
    problem = Problem(kind=kind, queries=(20, 1))
    bounds = integers([[60, 100], [130, 137]], kind)
    k, v = problem.cache.load(problem.slots)
    for start, end in bounds.tolist():
        k[start:end], v[start:end] = problem.k[start:end], problem.v[start:end]
    problem.k[100:130] = problem.v[100:130] = np.nan
    out = problem.attend(tail=kvfold.ExactTail(problem.k, problem.v, bounds))
    assert_rows_close(out, problem.expected((k, v))[0])
    with pytest.raises(ValueError, match=r"^tail.starts: has gaps"):
        problem.attend(tail=kvfold.ExactTail(k, v, integers([[0, 1, 2]] * 2, kind)[:, :2]))


@every_kind
def test_merged_halves_are_the_whole(kind):
    problem = Problem(kind=kind)
    cut = integers([2 * PAGE_SIZE] * 2, kind)
    first = problem.attend(seq_lens=cut, return_lse=True)
    rest = {"page_table": problem.page_table[:, 2:], "seq_lens": problem.seq_lens - cut}
    out, lse = kvfold.merge(*first, *problem.attend(return_lse=True, **rest))
    assert_rows_close(out, problem.expected()[0])
    np.testing.assert_allclose(doubles(lse), problem.expected()[1], atol=5e-3)


@every_kind
def test_clipped_vectors_are_counted(kind):
    problem = Problem(kind=kind)
    assert problem.cache.saturated_vectors == 0
    problem.cache.store(1e4 * problem.k[:3], problem.v[:3], problem.slots[:3])
    assert problem.cache.saturated_vectors == 3 * KV_HEADS


def test_descriptions():
    cache = kvfold.PagedCache("turboquant_k8v4", device=DEVICE, **SHAPE)
    assert tuple(cache.pages.shape) == (PAGES, KV_HEADS, PAGE_SIZE, 100)
    assert repr(eval(repr(cache), vars(kvfold))) == repr(cache)
    assert kvfold.pair_name(cache.format) == "fp8_e4m3/minmax4"
    assert kvfold.device_name(cache.device)


def test_a_deep_copy_has_its_own_pages():
    problem = Problem()
    twin = copy.deepcopy(problem.cache)
    twin.store(problem.v, problem.k, problem.slots)
    assert (problem.cache.pages == Problem().cache.pages).all()
    problem.cache.store(problem.v, problem.k, problem.slots)
    assert (problem.cache.pages == twin.pages).all()
