"""A filled cache of two sequences in shuffled pages."""

import numpy as np

import kvfold
from tests.python.arrays import DEVICE, convert, exact_attention, integers, normal

HEADS, KV_HEADS, DIM, PAGE_SIZE, PAGES = 8, 2, 64, 16, 16
SHAPE = {"num_pages": PAGES, "page_size": PAGE_SIZE, "num_kv_heads": KV_HEADS, "head_dim": DIM}
LENGTHS = (100, 37)


class Problem:
    def __init__(self, cache="turboquant_k8v4", kind="torch", queries=(1, 1)):
        if isinstance(cache, str):
            cache = kvfold.PagedCache(cache, device=DEVICE, **SHAPE)
        self.cache, self.kind = cache, kind
        table = np.random.default_rng(0).permutation(PAGES).astype(np.int32).reshape(2, -1)
        slots = (table[..., None] * PAGE_SIZE + np.arange(PAGE_SIZE)).reshape(2, -1)
        self.slots = convert(np.concatenate([slots[0, : LENGTHS[0]], slots[1, : LENGTHS[1]]]), kind)
        self.k, self.v = (normal(seed, sum(LENGTHS), KV_HEADS, DIM, kind=kind) for seed in (1, 2))
        self.q = normal(3, sum(queries), HEADS, DIM, kind=kind)
        self.page_table, self.seq_lens = convert(table, kind), integers(LENGTHS, kind)
        self.first_queries = queries[0]
        self.query_starts = integers([0, queries[0], sum(queries)], kind)
        cache.store(self.k, self.v, self.slots)

    def attend(self, **changes):
        names = ("q", "page_table", "seq_lens", "query_starts")
        return self.cache.attend(**({name: getattr(self, name) for name in names} | changes))

    def expected(self, held=None, **options):
        """The output and log-sum-exp over what the cache holds."""
        k, v = held or self.cache.load(self.slots)
        rows, tokens = self.first_queries, LENGTHS[0]
        first = exact_attention(self.q[:rows], k[:tokens], v[:tokens], **options)
        second = exact_attention(self.q[rows:], k[tokens:], v[tokens:], **options)
        return tuple(np.concatenate(parts) for parts in zip(first, second, strict=True))
