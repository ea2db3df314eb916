"""What an engine does for kvfold after it loads the model, and before it sizes the cache."""

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.engine.core import EngineCore

from kvfold.vllm import selection, transfer

# Of the engine that is starting in this process. With None, connectors are left alone.
_page_tag: str | None = None


@cache
def install() -> None:
    """vLLM has no hook at either of these points."""
    core: Any = EngineCore
    core._initialize_kv_caches = _after_settling_pages(core._initialize_kv_caches)
    factory: Any = KVConnectorFactory
    factory.create_connector = staticmethod(_kept_apart(factory.create_connector))


def _after_settling_pages(initialize: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(initialize)
    def initialize_kv_caches(core: EngineCore, *args: Any, **kwargs: Any) -> Any:
        global _page_tag
        untagged = os.environ.get("KVFOLD_VLLM_UNTAGGED") == "1"
        settles = selection.may_serve(core.vllm_config) and not untagged
        _page_tag = core.collective_rpc(_settle_worker)[0] if settles else None
        return initialize(core, *args, **kwargs)

    return initialize_kv_caches


def _settle_worker(worker: Any) -> str:
    from kvfold.vllm import pages

    global _page_tag
    _page_tag = pages.settle(worker)
    return _page_tag


def _kept_apart(create: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(create)
    def create_connector(config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
        told = transfer.for_connector(config, _page_tag) if _page_tag else config
        return create(told, *args, **kwargs)

    return create_connector
