"""What only NumPy arrays do, in a process that cannot import torch."""

import sys
import threading

import numpy as np
import pytest

sys.modules["torch"] = None

import kvfold  # noqa: E402

TOKENS, DIM = 16, 64
K, V = np.random.default_rng(0).standard_normal((2, TOKENS, 1, DIM)).astype(np.float16)
SLOTS, PAGE_TABLE, LENGTH = np.arange(TOKENS), np.int32([[0]]), np.int32([TOKENS])


def frozen(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.fixture
def cache():
    cache = kvfold.PagedCache("f16", num_pages=1, page_size=TOKENS, num_kv_heads=1, head_dim=DIM)
    cache.store(frozen(K), V, SLOTS)
    return cache


def test_store_load_and_attend(cache):
    np.testing.assert_array_equal(cache.load(SLOTS), (K, V))
    uniform = cache.attend(np.zeros((1, 1, DIM), np.float32), PAGE_TABLE, LENGTH)
    np.testing.assert_allclose(uniform[0], V.mean(axis=0, dtype=np.float64), atol=1e-3)


def test_read_only_arrays_are_read_and_never_written(cache):
    view = kvfold.PagedCache.wrap("f16", frozen(cache.pages), head_dim=DIM)
    np.testing.assert_array_equal(view.load(frozen(SLOTS)), (K, V))
    with pytest.raises(ValueError, match=r"^pages: is read-only"):
        view.store(K, V, SLOTS)
    with pytest.raises(ValueError, match=r"^out: is read-only"):
        cache.attend(K[:1], PAGE_TABLE, LENGTH, out=frozen(K[:1]))


@pytest.mark.parametrize("v", [V.astype(">f2"), V.astype(object), V[::-1], V.astype(complex)])
def test_an_unusable_array_is_named(cache, v):
    with pytest.raises((TypeError, ValueError), match=r"^v: "):
        cache.store(K, v, SLOTS)


def test_cuda_says_what_is_missing():
    with pytest.raises((RuntimeError, ValueError), match=r"^device: .*(torch|driver|CUDA)"):
        kvfold.PagedCache(
            "f16", num_pages=1, page_size=1, num_kv_heads=1, head_dim=DIM, device="cuda"
        )


def test_other_threads_run_during_a_call(cache):
    queries, pages = 64, 512
    q = np.ones((queries, 32, DIM), np.float32)
    arguments = (np.zeros((1, pages), np.int32), LENGTH * pages, np.int32([0, queries]))
    worker = threading.Thread(target=cache.attend, args=(q, *arguments))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # This thread now runs again only if the worker lets go of the GIL.
    try:
        worker.start()
        assert worker.is_alive()
    finally:
        sys.setswitchinterval(interval)
        worker.join()
