"""The torch operators, and PagedCache under torch.compile."""

import pytest
import torch

import kvfold
from tests.python.arrays import DEVICE, assert_rows_close, normal
from tests.python.problem import DIM, HEADS, SHAPE, Problem


def operator_calls(problem):
    pages = torch.as_tensor(problem.cache.pages)
    health = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    cache = (problem.cache.format, DIM, pages, None, None, None, None, None, health)
    out, lse = problem.attend(return_lse=True)
    batch = (problem.q, problem.page_table, problem.seq_lens, out, lse, problem.query_starts)
    return {
        "store": (*cache, problem.v, problem.k, problem.slots),
        "load": (*cache, problem.slots, problem.k, problem.v),
        "attend": (*cache, *batch, 0.1, True, 20, 30.0, normal(4, HEADS), None, None, None, None),
        "merge": (out, lse, 2 * out, 2 * lse, out.clone(), lse.clone()),
    }


@pytest.mark.parametrize("name", ["store", "load", "attend", "merge"])
def test_opcheck(name):
    arguments = operator_calls(Problem(queries=(3, 2)))[name]
    results = torch.library.opcheck(getattr(torch.ops.kvfold, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_a_step_compiles_whole_and_writes_the_cache_in_place():
    cache = kvfold.PagedCache("turboquant_4bit_nc", device=DEVICE, **SHAPE)

    # On the CPU, Inductor would need a system compiler.
    @torch.compile(fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    def step(q, k, v, slots, page_table, seq_lens, query_starts):
        cache.store(k, v, slots)
        return 2 * cache.attend(q, page_table, seq_lens, query_starts, window=50)

    for queries in [(1, 1), (5, 2), (30, 9)]:
        eager = Problem("turboquant_4bit_nc", queries=queries)
        batch = (eager.page_table, eager.seq_lens, eager.query_starts)
        out = step(eager.q, eager.k, eager.v, eager.slots, *batch)
        assert_rows_close(out, 2 * eager.expected(window=50)[0])
        assert (cache.pages == eager.cache.pages).all()


def test_a_cache_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        problem = Problem()
    assert_rows_close(problem.attend(), problem.expected()[0])
    problem.cache.check()
