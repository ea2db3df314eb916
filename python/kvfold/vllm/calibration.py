"""Shows a fixed sequence to the loaded model, to see keys and queries that no weight gives away."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from vllm import forward_context
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.sequence import IntermediateTensors

from kvfold.vllm.samples import Sample

_TOKENS = 256
# Common words in most vocabularies, past the reserved tokens. An engine need not have a tokenizer.
_COMMON_IDS = (1000, 11000)


def observe(worker: Any) -> dict[str, Sample]:
    """This rank's share of each decoder layer's inputs. Every rank must call this.

    The pass is the one that vLLM profiles memory with, since only its runner knows every model's
    inputs. It needs no cache, so a layer's format can still change afterwards.
    """
    config, model, observer = worker.vllm_config, worker.get_model(), _Observer()
    tokens = min(
        _TOKENS, config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens
    )
    # The first of vLLM's two runners skips attention without being told.
    options = {"skip_attn": True} if getattr(config, "use_v2_model_runner", True) else {}
    with ExitStack() as patches, set_current_vllm_config(config):
        patches.enter_context(torch.compiler.set_stance("force_eager"))

        def replace(owner: object, name: str, function: Callable[..., Any]) -> None:
            patches.enter_context(patch.object(owner, name, function))

        stock_context = forward_context.create_forward_context
        replace(forward_context, "create_forward_context", partial(_uncompiled, stock_context))
        replace(model, "forward", partial(_forward, model, model.forward, config))
        for module in model.modules():
            if isinstance(module, Attention) and module.attn_type == "decoder":
                replace(module.impl, "forward", observer.attend)
            elif isinstance(module, MambaBase):
                replace(module, "forward", partial(_silenced, cast(Any, module).forward))
        worker.model_runner._dummy_run(tokens, is_profile=True, skip_eplb=True, **options)
    return observer.samples


def _uncompiled(create_context: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    context = create_context(*args, **kwargs)
    context.skip_compiled = True
    return context


def _token_ids(config: VllmConfig, count: int) -> torch.Tensor:
    ids = np.random.RandomState(0).randint(*_COMMON_IDS, count)
    first = getattr(config.model_config.hf_text_config, "bos_token_id", None)
    if isinstance(first, int):
        ids[0] = first
    return torch.from_numpy(ids % config.model_config.get_vocab_size())


def _forward(model: Any, forward: Callable[..., Any], config: VllmConfig, **inputs: Any) -> Any:
    """Turns the runner's batch of placeholders into one sequence, through every pipeline stage."""
    stages, positions = get_pp_group(), inputs["positions"]
    count, device = positions.shape[-1], positions.device
    inputs["positions"] = torch.arange(count).expand_as(positions).to(positions).contiguous()
    ids = _token_ids(config, count).to(device, torch.int32)
    if inputs.get("input_ids") is not None:
        inputs["input_ids"] = ids
    if not stages.is_first_rank:
        received = stages.recv_object(stages.rank_in_group - 1)
        inputs["intermediate_tensors"] = IntermediateTensors(_moved(received, device))
    elif inputs.get("inputs_embeds") is not None:
        inputs["inputs_embeds"] = model.embed_input_ids(ids)
    output = forward(**inputs)
    if not stages.is_last_rank:
        stages.send_object(_moved(output.tensors, "cpu"), stages.rank_in_group + 1)
    return output


def _moved(tensors: dict[str, torch.Tensor], device: Any) -> dict[str, torch.Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def _silenced(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A recurrent layer has no state yet, and would pass on uninitialized memory."""
    result = forward(*args, **kwargs)
    output = result if result is not None else kwargs["output"] if "output" in kwargs else args[-1]
    output.zero_()
    return result


class _Observer:
    """Stands in for every backend, so that what a layer sees does not depend on any format."""

    def __init__(self) -> None:
        self.samples: dict[str, Sample] = {}
        self._held: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def attend(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        *_: Any,
        output: torch.Tensor,
        **__: Any,
    ) -> torch.Tensor:
        name, owner = layer.layer_name, layer.kv_sharing_target_layer_name
        if not owner and key is not None and value is not None:
            self._held[name] = (key.clone(), value.clone())
            self.samples[name] = Sample(*(side.to("cpu", copy=True) for side in (key, query)))
        if (owner or name) not in self._held:
            return output.zero_()
        key, value = self._held[owner or name]
        value = value.float().repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        weights = Sample(key, query).attention(layer)
        return output.copy_(torch.einsum("hqk,khd->qhd", weights, value))
