"""Layers whose heads or tokens are split over ranks, which here are CPU processes."""

import pytest
import torch

from tests.python.vllm.feeders import Feeder, key_bias
from tests.python.vllm.layers import (
    HEADS,
    MIXED,
    TOLERANCE,
    Sequences,
    config_of,
    layer_of,
    vllm_log,
    worst_error,
)
from tests.python.vllm.ranks import on_each_rank
from tools.vllm_bench.rig import describe, slots_of

PRESET = "turboquant_4bit_nc"
ONE_KV_HEAD = {"num_key_value_heads": 1}


@pytest.mark.layer("context parallel")
@pytest.mark.parametrize("run_length", [1, 16])
def test_decode_context_parallelism(tmp_path, run_length):
    # vLLM's CPU engine cannot assign these slots, so the test does.
    config = config_of(
        PRESET,
        model=ONE_KV_HEAD,
        tensor_parallel_size=2,
        decode_context_parallel_size=2,
        cp_kv_cache_interleave_size=run_length,
    )
    sequences, sinks = Sequences(MIXED, kv_heads=1), torch.linspace(-1, 4, HEADS)

    def attend(rank):
        options = {"sinks": sinks.chunk(2)[rank], "logits_soft_cap": 3.0}
        layer = layer_of(config, num_heads=HEADS // 2, num_kv_heads=1, **options)
        new_slots = []
        for index, (context, new) in enumerate(MIXED):
            mine = torch.arange(context + new) // run_length % 2 == rank
            slots = slots_of(layer.table[index], mine.cumsum(0) - 1, 16).masked_fill(~mine, -1)
            keys, values = sequences.keys[index], sequences.values[index]
            layer.store(keys[:context], values[:context], slots[:context])
            new_slots.append(slots[context:])
        step = describe(MIXED, layer.table, 16).replace(slot_mapping=torch.cat(new_slots))
        query, key, value = sequences.new()
        with pytest.raises(NotImplementedError, match="sliding windows"):
            layer_of(config, per_layer_sliding_window=8)
        return layer.step(step, query.chunk(2, dim=1)[rank], key, value).tolist()

    out = torch.cat([torch.tensor(part) for part in on_each_rank(attend, config, tmp_path)], dim=1)
    expected = sequences.expected(PRESET, True, sinks=sinks, softcap=3.0)
    # Each part is rounded to bf16 before they are merged.
    assert worst_error(out, expected) < TOLERANCE + 2**-8


@pytest.mark.layer("tensor parallel")
@pytest.mark.parametrize("kv_heads", [2, 1], ids=["split", "replicated"])
def test_protection_does_not_depend_on_the_number_of_ranks(tmp_path_factory, kv_heads):
    # Only the last rank's own weights show that the layer needs it.
    key = key_bias(300, channel=31, heads=kv_heads)
    key[:-1] = 0
    query = torch.zeros(HEADS, 64)
    query[-1, 7] = 10

    def protections(ranks):
        config = config_of(
            PRESET, model={"num_key_value_heads": kv_heads}, tensor_parallel_size=ranks
        )

        def protect(rank):
            impl = Feeder(config, key_bias=key, query_bias=query).attn.impl
            return impl.kv_cache_dtype, [part.tolist() for part in impl.key_balance]

        return on_each_rank(protect, config, tmp_path_factory.mktemp("ranks"))

    ((dtype, balance),) = protections(1)
    heads = [0, kv_heads - 1]
    assert protections(2) == [(dtype, [[part[head]] for part in balance]) for head in heads]


@pytest.mark.parametrize("kv_heads", [2, 1], ids=["split", "replicated"])
def test_calibration_does_not_depend_on_the_number_of_ranks(tmp_path_factory, kv_heads):
    generator = torch.Generator().manual_seed(0)
    keys = torch.randn(200, kv_heads, 64, generator=generator)
    queries = torch.randn(200, HEADS, 64, generator=generator)
    # Only the last rank's own queries show that the layer needs it.
    queries[:, :-1] /= 1000
    keys += 300 * torch.randn(64, generator=generator)

    def reports(ranks):
        config = config_of(
            PRESET, model={"num_key_value_heads": kv_heads}, tensor_parallel_size=ranks
        )

        def calibrate(rank):
            block = Feeder(config, key_bias=key_bias(0, 0, kv_heads))
            shares = keys.chunk(ranks, dim=1)
            with vllm_log() as log:
                block.calibrate(shares[rank % len(shares)], queries.chunk(ranks, dim=1)[rank])
            return block.attn.kv_cache_dtype, [line.partition(": ")[2] for line in log]

        return on_each_rank(calibrate, config, tmp_path_factory.mktemp("ranks"))

    ((dtype, lines),), (first, second) = reports(1), reports(2)
    assert dtype == first[0] == second[0] == "bfloat16"
    assert len(lines) == 1 and first[1] == lines
