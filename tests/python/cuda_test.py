"""Streams and graphs."""

import numpy as np
import pytest
import torch

from tests.python.arrays import assert_rows_close, integers
from tests.python.problem import Problem


def test_calls_run_on_the_current_stream():
    problem = Problem()
    expected = problem.attend()
    q = torch.zeros_like(problem.q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = problem.attend(q=q.copy_(problem.q))
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_streams_do_not_share_a_workspace():
    problem = Problem()
    queries = [problem.q * scale for scale in (1, 2, 3, 4)]
    expected = [problem.attend(q=q) for q in queries]
    streams = [torch.cuda.Stream() for _ in queries]
    torch.cuda.synchronize()
    results = [[] for _ in queries]
    for turn in range(50):
        for q, stream, outs in zip(queries, streams, results, strict=True):
            with torch.cuda.stream(stream):
                if turn == 0:
                    torch.cuda._sleep(50_000_000)  # Lets the calls queue up, so that they overlap.
                outs.append(problem.attend(q=q))
    torch.cuda.synchronize()
    for outs, out in zip(results, expected, strict=True):
        assert torch.equal(torch.stack(outs), out.expand(len(outs), -1, -1, -1))


def test_a_graph_replays_with_new_contents_after_other_calls():
    problem = Problem(queries=(4, 4))
    expected = problem.expected()[0]
    seq_lens = integers([4, 4])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        problem.cache.store(problem.k, problem.v, problem.slots)
        out = problem.attend(seq_lens=seq_lens)
    Problem(queries=(90, 30)).attend()
    torch.cuda.empty_cache()
    problem.cache.pages.zero_()
    seq_lens.copy_(problem.seq_lens)
    graph.replay()
    assert_rows_close(out, expected)


def test_an_array_on_the_host_is_refused():
    with pytest.raises(ValueError, match=r"^seq_lens: is on device cpu"):
        Problem().attend(seq_lens=np.int32([1, 1]))
