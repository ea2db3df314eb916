"""Keeps KV connectors from passing pages between instances that would read them differently."""

import copy
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

from kvfold.vllm.formats import is_preset

PIN = "kvfold_pages"
STOCK_PAGES = "stock"
# The only one that stock TurboQuant has. Most connectors ask for another, and get it from kvfold.
_STOCK_LAYOUT = "LBNHC"

_STAY_IN_THE_ENGINE = (
    "DecodeBenchConnector",
    "ExampleHiddenStatesConnector",
    "PrefillBenchConnector",
    "SimpleCPUOffloadConnector",
)
_KEYED_BY_MODEL_NAME = ("LMCacheConnectorV1", "LMCacheMPConnector", "MooncakeStoreConnector")
_TIERS_KEYED_BY_MODEL_NAME = ("fs", "obj", "p2p")
_NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")

_logger = init_logger(f"vllm.{__name__}")


def for_connector(config: VllmConfig, tag: str) -> VllmConfig:
    """A copy under which a connector meets only pages of this tag. Raises if there is none."""
    layout = config.cache_config.get_resolved_kv_cache_layout().name
    if is_preset(config.cache_config.cache_dtype) and layout != _STOCK_LAYOUT:
        tag = layout if tag == STOCK_PAGES else f"{tag}-{layout}"
    _logger.info_once('kvfold shares KV only with instances whose pages are "%s".', tag)
    transfer: Any = copy.copy(config.kv_transfer_config)
    vars(transfer).update(_separated(vars(transfer), tag))
    config = copy.copy(config)
    config.kv_transfer_config = transfer
    if tag != STOCK_PAGES:
        config.model_config = copy.copy(config.model_config)
        config.model_config.model = f"{config.model_config.model.rstrip('/')}-kvfold-{tag}"
    return config


def _separated(connector: dict[str, Any], tag: str, pinned: bool = False) -> dict[str, Any]:
    """Takes and gives the fields of a KVTransferConfig."""
    name = connector.get("kv_connector")
    extra = dict(connector.get("kv_connector_extra_config", {}))
    built_in = None if connector.get("kv_connector_module_path") else name
    # vLLM refuses keys that a connector does not know.
    pin = extra.pop(PIN, None)
    if pin not in (None, tag):
        raise ValueError(
            f'{name} has "{PIN}": "{pin}", but the pages of this instance are "{tag}". It cannot '
            "share KV with the others, which differ in weights, flags, hardware or kvfold's version"
        )
    pinned = pinned or pin is not None
    if built_in == "MultiConnector":
        children = extra["connectors"]
        extra["connectors"] = [_separated(child, tag, pinned) for child in children]
    elif tag == STOCK_PAGES:
        pass
    elif built_in == "ExampleConnector":
        folder = extra.get("shared_storage_path", "/tmp")
        extra["shared_storage_path"] = f"{folder}/kvfold-{tag}"
    elif not pinned and not _tells_models_apart(built_in, extra):
        raise ValueError(
            f"The pages of this instance differ from stock vLLM's, and {name} would not notice. "
            f'Add "{PIN}": "{tag}" to kv_connector_extra_config on every instance that shares KV '
            "with it, run kvfold on all of them, and start from an empty store. Then one with "
            "other pages refuses to start"
        )
    return connector | {"kv_connector_extra_config": extra}


def _tells_models_apart(name: str | None, extra: dict[str, Any]) -> bool:
    if name in _NIXL:
        return bool(extra.get("enforce_handshake_compat", True))
    if name == "OffloadingConnector":
        tiers = (tier.get("type") for tier in extra.get("secondary_tiers", ()))
        return not extra.get("spec_module_path") and set(tiers) <= {*_TIERS_KEYED_BY_MODEL_NAME}
    return name in _STAY_IN_THE_ENGINE or name in _KEYED_BY_MODEL_NAME
