"""Small configurations, and a step through one layer with its float64 answer."""

import contextlib
import logging

import torch
from vllm import EngineArgs
from vllm.v1.attention import selector

import kvfold
from tools.vllm_bench.models import LLAMA_3_8B, weightless
from tools.vllm_bench.rig import DEVICE, Layer, Request, describe, shuffled_table

HEADS, KV_HEADS, DIM = 6, 2, 64
# Prompts, decodes and draft tokens in no order, and a sequence that only pads the batch.
MIXED = [Request(70, 45), Request(200, 1), Request(0, 33), Request(95, 4), Request(0, 0)]
DECODES = [Request(200, 1), Request(0, 1), Request(31, 1)]
# The kernels' bound of 3e-3 on a row, and the rounding of its output to bf16.
TOLERANCE = 3e-3 + 2**-8


def config_of(cache_dtype, backend=None, model=None, **arguments):
    # vLLM remembers its choices, as if a process had only one configuration.
    selector._cached_get_attn_backend.cache_clear()
    return EngineArgs(
        **weightless(LLAMA_3_8B | (model or {})),
        kv_cache_dtype=cache_dtype,
        attention_backend=backend,
        enforce_eager=True,
        **{"max_model_len": 2048} | arguments,
    ).create_engine_config()


def layer_of(config, requests=MIXED, page_size=16, **options):
    shape = {"num_heads": HEADS, "num_kv_heads": KV_HEADS, "head_size": DIM, "scale": 0.15}
    return Layer(config, shuffled_table(requests, page_size), page_size, **shape | options)


@contextlib.contextmanager
def vllm_log():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("vllm").removeHandler(handler)


class Sequences:
    """Random keys and values of every token, and queries of the new ones."""

    def __init__(self, requests, heads=HEADS, kv_heads=KV_HEADS, dim=DIM):
        torch.manual_seed(0)
        self.requests = requests
        self.queries = [torch.randn(r.new, heads, dim).bfloat16().to(DEVICE) for r in requests]
        self.keys, self.values = (
            [torch.randn(r.length, kv_heads, dim).bfloat16().to(DEVICE) for r in requests]
            for _ in "kv"
        )

    def new(self):
        sides = [
            [tokens[r.context :] for r, tokens in zip(self.requests, side, strict=True)]
            for side in (self.keys, self.values)
        ]
        return [torch.cat(side) for side in (self.queries, *sides)]

    def through(self, layer, causal=True):
        for index, (context, _) in enumerate(self.requests):
            layer.store_context(index, self.keys[index][:context], self.values[index][:context])
        step = describe(self.requests, layer.table, layer.page_size).replace(causal=causal)
        return layer.step(step, *self.new())

    def expected(self, format, exact_tail, cache_options=None, **options):
        """Attention over what a separate cache of this format holds."""
        outputs = []
        for (context, new), q, k, v in zip(
            self.requests, self.queries, self.keys, self.values, strict=True
        ):
            if new == 0:
                continue
            shape = {"page_size": len(k), "num_kv_heads": k.shape[1], "head_dim": k.shape[2]}
            # On the same device, since a CPU and a GPU can round a value's ties differently.
            shape |= {"num_pages": 1, "device": k.device}
            cache = kvfold.PagedCache(format, **shape, **cache_options or {})
            slots = torch.arange(len(k), device=DEVICE)
            cache.store(k, v, slots)
            held = cache.load(slots)
            if exact_tail:
                held[0][context:], held[1][context:] = k[context:], v[context:]
            outputs.append(attention(q.cpu(), *(side.cpu() for side in held), **options))
        return torch.cat(outputs)


def attention(q, k, v, causal=True, window=None, softcap=None, sinks=None, alibi=None):
    k, v = (side.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for side in (k, v))
    logits = 0.15 * torch.einsum("qhd,khd->hqk", q.double(), k)
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if alibi:
        logits -= torch.tensor(alibi)[:, None, None] * distance.abs()
    hidden = ((distance < 0) & causal) | (distance.abs() >= (window or len(k)))
    logits = logits.masked_fill(hidden, -torch.inf)
    total = logits.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.cpu().double()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (logits - total).exp(), v)


def worst_error(actual, expected):
    return float(((actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
