"""An attention block as vLLM's models build one, with chosen biases and norms."""

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear

from kvfold.vllm.samples import Sample
from tests.python.vllm.layers import DIM, HEADS, KV_HEADS, layer_of


def key_bias(size, channel, heads=KV_HEADS):
    bias = torch.zeros(heads, DIM)
    bias[:, channel] = size
    return bias


class Feeder(torch.nn.Module):
    def __init__(self, config, key_bias=None, query_bias=None, norms=None, norm_class=RMSNorm):
        super().__init__()
        kv_heads = KV_HEADS if key_bias is None else len(key_bias)
        alone = config.parallel_config.tensor_parallel_size == 1
        with set_current_vllm_config(config):
            self.qkv_proj = projection = QKVParallelLinear(
                8, DIM, HEADS, kv_heads, bias=key_bias is not None, disable_tp=alone
            )
            for name, weight in (norms or {}).items():
                setattr(self, name, norm_class(DIM))
                getattr(self, name).weight.data = weight
        if key_bias is not None:
            query_bias = torch.zeros(HEADS, DIM) if query_bias is None else query_bias
            for side, bias in {"q": query_bias, "k": key_bias, "v": 0 * key_bias}.items():
                projection.bias.weight_loader(projection.bias, bias.flatten(), side)
        shape = {"num_heads": projection.num_heads, "num_kv_heads": projection.num_kv_heads}
        self.layer = layer_of(config, **shape)
        self.attn = self.layer.attention
        self.attn.impl.process_weights_after_loading(torch.bfloat16)

    def calibrate(self, keys, queries):
        self.attn.impl.guard.check(self.attn, Sample(keys, queries))
        self.attn.impl.follow_guard(self.attn)
