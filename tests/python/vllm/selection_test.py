"""Which layers kvfold takes, and when it leaves vLLM alone."""

import pickle

import pytest
import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

import kvfold.vllm
from kvfold.vllm import selection
from kvfold.vllm.attention import is_served
from tests.python.vllm.layers import DIM, HEADS, config_of, layer_of, vllm_log

K8V4 = "turboquant_k8v4"


def backend_name(config, cache_dtype, **options):
    with set_current_vllm_config(config):
        return get_attn_backend(64, torch.bfloat16, cache_dtype, **options).get_name()


@pytest.mark.parametrize("backend", [None, "TURBOQUANT", "KVFOLD", "TRITON_ATTN"])
def test_presets_run_on_kvfold(backend):
    assert backend_name(config_of(K8V4, backend), K8V4) == "KVFOLD"


def test_another_plugins_backend_keeps_its_presets(monkeypatch):
    monkeypatch.setattr(AttentionBackendEnum, "get_path", lambda _: "someones.Backend")
    assert not selection._is_wanted(AttentionBackendEnum.CUSTOM, K8V4, config_of(K8V4))


def test_other_caches_only_when_asked():
    assert backend_name(config_of("auto"), "auto") != "KVFOLD"
    assert backend_name(config_of("auto", "KVFOLD"), "auto") == "KVFOLD"


def test_other_engines_start_as_if_kvfold_were_not_there():
    assert not selection.may_serve(config_of("fp8"))
    assert selection.may_serve(config_of(K8V4)) and selection.may_serve(config_of("fp8", "KVFOLD"))


def test_encoders_keep_their_backend():
    assert backend_name(config_of("auto", "KVFOLD"), "auto", attn_type="encoder_only") != "KVFOLD"


@pytest.mark.parametrize(
    ("model", "all_layers"),
    [
        ({}, current_platform.is_cpu()),
        ({"sliding_window": 128}, True),
        ({"num_kv_shared_layers": 4}, True),
    ],
)
def test_boundary_layers_stay_uncompressed(model, all_layers):
    config = config_of(K8V4, model=model)
    layers = [layer_of(config, prefix=f"layers.{index}.attn") for index in (1, 2, 29, 30)]
    assert [layer.pages.shape[-1] for layer in layers] == [256, 100, 100, 256]
    assert [is_served(layer.attention) for layer in layers] == [all_layers, True, True, all_layers]


def test_pages_shared_with_another_backend_are_refused():
    config = config_of(K8V4)
    with set_current_vllm_config(config):
        owner = Attention(
            HEADS, DIM, 1.0, prefix="layers.1.attn", attn_backend=TritonAttentionBackend
        )
    with pytest.raises(ValueError, match="only one of them runs on kvfold"):
        layer_of(config, prefix="layers.2.attn", kv_sharing_target_layer_name=owner.layer_name)


def test_an_unusable_device_leaves_the_choice_to_vllm(monkeypatch):
    def refuse(device):
        raise RuntimeError("sm_75 is too old")

    monkeypatch.setattr(kvfold, "device_name", refuse)
    layer = AttentionSelectorConfig(64, torch.bfloat16, K8V4, None)
    with set_current_vllm_config(config_of(K8V4)), vllm_log() as log:
        assert selection._choose(lambda *_, **__: "stock", None, layer) == "stock"
    assert any("to vLLM: sm_75 is too old" in line for line in log)


@pytest.mark.parametrize(
    ("switch", "version", "reason"),
    [
        ("0", (0, 36, 0), "KVFOLD_VLLM=0"),
        ("1", (0, 31, 9), "supports vLLM 0.32 to 0.36"),
        ("1", (0, 37, 0), "supports vLLM 0.32 to 0.36"),
        ("1", (0, 0, "dev"), "supports vLLM 0.32 to 0.36"),
    ],
)
def test_it_says_why_it_is_off(monkeypatch, switch, version, reason):
    monkeypatch.setenv("KVFOLD_VLLM", switch)
    monkeypatch.setattr(vllm, "__version_tuple__", version)
    monkeypatch.setattr(selection, "install", lambda: pytest.fail("It changed vLLM."))
    with vllm_log() as log:
        kvfold.vllm.register()
    assert len(log) == 1 and reason in log[0]


def test_registering_again_changes_nothing():
    kvfold.vllm.register()
    choose, backend = current_platform.get_attn_backend_cls, AttentionBackendEnum["KVFOLD"]
    kvfold.vllm.register()
    assert current_platform.get_attn_backend_cls is choose
    assert pickle.loads(pickle.dumps(backend)) is backend
