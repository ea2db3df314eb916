"""The vLLM plugin. vLLM calls `register` in each of its processes; see docs/vllm.md."""

import logging
import os

OLDEST_VLLM = (0, 32)
NEWEST_VLLM = (0, 36)

# vLLM prints only the loggers below its own.
_logger = logging.getLogger(f"vllm.{__name__}")


def register() -> None:
    """Makes vLLM run its TurboQuant presets on kvfold, and adds the attention backend KVFOLD."""
    import vllm

    if os.environ.get("KVFOLD_VLLM") == "0":
        _logger.info("kvfold is off: KVFOLD_VLLM=0.")
    elif not OLDEST_VLLM <= vllm.__version_tuple__[:2] <= NEWEST_VLLM:
        message = "kvfold is off: it supports vLLM %d.%d to %d.%d, and this is %s."
        _logger.warning(message, *OLDEST_VLLM, *NEWEST_VLLM, vllm.__version__)
    else:
        from kvfold.vllm import selection, startup

        selection.install()
        startup.install()
