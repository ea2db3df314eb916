"""What the plugin makes of a layer's weights."""

import pytest
import torch
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.rotary_embedding import get_rope

import kvfold
from kvfold.vllm import rotary
from tests.python.vllm.feeders import Feeder, key_bias
from tests.python.vllm.layers import DIM, HEADS, KV_HEADS, MIXED, Sequences, config_of, worst_error
from tests.python.vllm.ranks import join_group
from tools.vllm_bench.rig import Request

PRESET = "turboquant_4bit_nc"
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
# The channels that RoPE turns the least and the most.
STILL, TURNING = DIM // 2 - 1, 0


@pytest.fixture(scope="module", autouse=True)
def group(tmp_path_factory):
    join_group(config_of(PRESET), 0, tmp_path_factory.mktemp("group"))
    yield
    cleanup_dist_env_and_memory()


def outcome(cache_dtype=PRESET, **weights):
    layer = Feeder(config_of(cache_dtype, "KVFOLD", ROPE), **weights).attn
    assert layer.kv_cache_dtype == layer.impl.kv_cache_dtype
    return layer.kv_cache_dtype, layer.impl.key_balance is not None


@pytest.mark.parametrize(
    ("cache_dtype", "size", "channel", "expected"),
    [
        (PRESET, 5, STILL, (PRESET, False)),
        ("turboquant_3bit_nc", 5, TURNING, ("turboquant_3bit_nc", False)),
        (PRESET, 300, STILL, (PRESET, True)),
        ("turboquant_k8v4", 300, STILL, ("turboquant_k8v4", True)),
        ("fp8", 300, STILL, ("fp8", True)),
        (PRESET, 60, TURNING, (PRESET, True)),
        ("turboquant_3bit_nc", 100, TURNING, (PRESET, True)),
        (PRESET, 3000, TURNING, ("bfloat16", False)),
        ("bfloat16", 3000, TURNING, ("bfloat16", False)),
    ],
)
def test_a_key_bias_gets_the_least_that_it_needs(cache_dtype, size, channel, expected):
    assert outcome(cache_dtype, key_bias=key_bias(size, channel)) == expected


def test_norm_weights():
    even, uneven = torch.full([DIM], 1.5), torch.ones(DIM)
    uneven[[STILL, -1]] = 60
    assert outcome() == outcome(norms={"k_norm": even, "q_norm": even}) == (PRESET, False)
    assert outcome(norms={"k_norm": uneven, "q_norm": 1 / uneven}) == (PRESET, True)
    # Gemma stores each weight less one.
    gemma = {"k_norm": uneven - 1, "q_norm": 0 * uneven}
    assert outcome(norms=gemma, norm_class=GemmaRMSNorm) == (PRESET, True)


@pytest.mark.layer("calibration")
@pytest.mark.parametrize(
    ("cache_dtype", "bias", "offset", "expected"),
    [
        (PRESET, 0, 0, (PRESET, False)),
        (PRESET, 0, 30, (PRESET, False)),
        ("turboquant_3bit_nc", 0, 100, ("turboquant_k8v4", False)),
        (PRESET, 0, 3000, ("bfloat16", False)),
        ("fp8", 0, 3000, ("bfloat16", False)),
        (PRESET, 0, 1e6, ("bfloat16", False)),
        (PRESET, 300, 0, (PRESET, True)),
        (PRESET, 300, 3000, ("bfloat16", False)),
        (PRESET, 0, torch.nan, (PRESET, False)),
    ],
)
def test_an_offset_that_no_weight_shows(cache_dtype, bias, offset, expected):
    bias, sequences = key_bias(bias, STILL), Sequences([Request(0, 250)])
    block = Feeder(config_of(cache_dtype, "KVFOLD", ROPE), bias)
    queries, keys, _ = (side.float().cpu() for side in sequences.new())
    block.calibrate(keys + bias + offset * torch.linspace(-1, 1, DIM) / 4.7, queries)
    assert (block.attn.kv_cache_dtype, block.attn.impl.key_balance is not None) == expected


def test_noise_that_moves_no_attention_is_left_alone():
    block, keys = Feeder(config_of(PRESET)), Sequences([Request(0, 250)]).keys[0].float().cpu()
    # Each query picks its own token by a wide margin.
    queries = 100 * keys.repeat_interleave(HEADS // KV_HEADS, dim=1)
    block.calibrate(keys, queries)
    assert kvfold.logit_noise(PRESET, keys, queries, scale=0.15) > 10
    assert block.attn.kv_cache_dtype == PRESET


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("KVFOLD_VLLM_PROTECT", "0")
    assert outcome(key_bias=key_bias(3000, TURNING)) == (PRESET, False)


@pytest.mark.layer("weights")
def test_attention_survives_a_large_offset(monkeypatch):
    def error(size):
        bias, sequences = key_bias(size, STILL), Sequences([Request(197, 4)] * len(MIXED))
        sequences.keys = [keys + bias.to(keys) for keys in sequences.keys]
        config = config_of(PRESET, model=ROPE, max_model_len=256)
        out = sequences.through(Feeder(config, bias).layer)
        exact = sequences.expected("bf16", False)
        return float((out.cpu() - exact).norm() / exact.norm())

    assert error(900) < 1.2 * error(0)
    monkeypatch.setenv("KVFOLD_VLLM_PROTECT", "0")
    assert error(900) > 3 * error(0)


def test_instances_that_exchange_pages_agree_whatever_their_limits():
    def balance(length):
        transfer = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")
        config = config_of(PRESET, model=ROPE, max_model_len=length, kv_transfer_config=transfer)
        return Feeder(config, key_bias=key_bias(100, STILL)).attn.impl.key_balance

    torch.testing.assert_close(balance(1024), balance(4096), rtol=0, atol=0)


def test_layers_that_would_misread_each_other_are_described_apart():
    def description(size, channel=STILL):
        block = Feeder(config_of(PRESET, model=ROPE), key_bias(size, channel))
        return block.attn.impl.guard.describe()

    assert description(300) == description(300)
    assert len({description(0), description(300), description(302), description(3e3, TURNING)}) == 4


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "default"},
        {"rope_type": "default", "partial_rotary_factor": 0.5},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
    ],
    ids=["plain", "partial", "yarn"],
)
def test_samples_turn_as_vllms_keys_do(parameters, neox):
    parameters = parameters | {"rope_theta": 1e4}
    model = {"rope_parameters": parameters, "max_position_embeddings": 2048, "head_dim": DIM}
    config = config_of(PRESET, model=model)
    block = Feeder(config)
    with set_current_vllm_config(config):
        block.rotary_emb = get_rope(DIM, 2048, neox, parameters, torch.float32)
    positions = (rotary.draws().uniform * 2048).long()
    keys = torch.randn(len(positions), 1, DIM, generator=torch.Generator().manual_seed(0))
    expected, _ = block.rotary_emb.forward_native(positions, keys, keys)
    turned = rotary.of_layer(block.attn, block, config).turn(keys.double())
    assert worst_error(expected, turned) < 1e-3
