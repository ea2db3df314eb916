"""What a KV connector is told about an engine's pages."""

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
    compute_nixl_compatibility_hash,
)

from kvfold.vllm.transfer import PIN, STOCK_PAGES, for_connector
from tests.python.vllm.layers import config_of

TAG, OTHER_TAG = "0123abcd", "4567cdef"


@pytest.fixture(scope="module")
def told():
    config = config_of("turboquant_k8v4")

    def tell(tag, name, module=None, layout="LBNHC", **extra):
        config.cache_config.kv_cache_layout = layout
        config.kv_transfer_config = KVTransferConfig(
            kv_connector=name,
            kv_role="kv_both",
            kv_connector_module_path=module,
            kv_connector_extra_config=extra,
        )
        before = config.model_config.model, dict(extra)
        result = for_connector(config, tag)
        assert (config.model_config.model, extra) == before
        return result

    tell.model = config.model_config.model
    return tell


def extra_of(config):
    return config.kv_transfer_config.kv_connector_extra_config


@pytest.mark.parametrize("name", ["ExampleConnector", "NixlConnector", "MooncakeConnector"])
def test_stock_pages_keep_their_names(told, name):
    config = told(STOCK_PAGES, name, shared_storage_path="/pages")
    assert config.model_config.model == told.model
    assert extra_of(config) == {"shared_storage_path": "/pages"}


def test_nixls_handshake_tells_tags_apart(told):
    def handshake(tag):
        return compute_nixl_compatibility_hash(told(tag, "NixlConnector"), "KVFOLD")

    assert handshake(TAG) == handshake(TAG)
    assert len({handshake(tag) for tag in (STOCK_PAGES, TAG, OTHER_TAG)}) == 3


@pytest.mark.parametrize("name", ["LMCacheConnectorV1", "MooncakeStoreConnector"])
def test_stores_see_another_model(told, name):
    assert told(TAG, name).model_config.model == f"{told.model}-kvfold-{TAG}"


def test_a_layout_that_stock_lacks_is_told_apart(told):
    # This connector asks for LBHNC, makes do with stock's LBNHC, and names its files alike in both.
    models = {
        told(tag, "OffloadingConnector", layout=layout).model_config.model
        for tag in (STOCK_PAGES, TAG)
        for layout in ("LBNHC", "LBHNC")
    }
    assert len(models) == 4 and told.model in models


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MooncakeConnector", {}),
        ("HF3FSKVConnector", {}),
        ("NixlConnector", {"enforce_handshake_compat": False}),
        ("NixlConnector", {"module": "someones.own"}),
        ("OffloadingConnector", {"secondary_tiers": [{"type": "fs"}, {"type": "kvcr"}]}),
        ("OffloadingConnector", {"spec_module_path": "someones.own"}),
    ],
)
def test_a_connector_that_would_not_notice_needs_the_tag_pinned(told, name, options):
    with pytest.raises(ValueError, match=f'would not notice. Add "{PIN}": "{TAG}"'):
        told(TAG, name, **options)
    assert PIN not in extra_of(told(TAG, name, **options, **{PIN: TAG}))
    for tag in (OTHER_TAG, STOCK_PAGES):
        with pytest.raises(ValueError, match=f'the pages of this instance are "{tag}"'):
            told(tag, name, **options, **{PIN: TAG})


def test_each_of_several_connectors_is_treated_as_if_alone(told):
    children = [{"kv_connector": "OffloadingConnector"}, {"kv_connector": "ExampleConnector"}]
    _, example = extra_of(told(TAG, "MultiConnector", connectors=children))["connectors"]
    assert example["kv_connector_extra_config"] == {"shared_storage_path": f"/tmp/kvfold-{TAG}"}
    children.append({"kv_connector": "MooncakeConnector"})
    with pytest.raises(ValueError, match="MooncakeConnector would not notice"):
        told(TAG, "MultiConnector", connectors=children)
    assert PIN not in extra_of(told(TAG, "MultiConnector", connectors=children, **{PIN: TAG}))
