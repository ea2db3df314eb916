"""Calls vLLM's Triton kernels with the tensors of a golden."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton

from tools.oracle.inputs import PAGE_SIZE, UNWRITTEN, Tensors
from tools.oracle.vllm_tree import VllmTree

DEVICE = "cuda"
E4B15_FORMAT = "fp8_e4b15/minmax4"

_FLOAT_TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def _unwritten_pages(given: Tensors, slot_bytes: int) -> torch.Tensor:
    pages = int(given["slots"].max()) // PAGE_SIZE + 1
    shape = (pages, given["keys"].shape[1], PAGE_SIZE, slot_bytes)
    return torch.full(shape, UNWRITTEN, dtype=torch.uint8, device=DEVICE)


class Vllm:
    def __init__(self, root: Path) -> None:
        self.tree = VllmTree(root)
        self.presets: list[str] = list(self.tree.module("config").TQ_PRESETS)
        self.provenance = {
            "device": torch.cuda.get_device_name(),
            "cuda": torch.version.cuda,
            "triton": triton.__version__,
            "blobs": self.tree.blobs,
        }

    def merge(self, given: Tensors) -> Tensors:
        # Upstream's log-sum-exps are [heads, tokens].
        a_lse, b_lse = given["a_lse"].T.contiguous(), given["b_lse"].T.contiguous()
        out, lse = torch.empty_like(given["a_out"]), torch.empty_like(a_lse)
        self.tree.module("triton_merge_attn_states").merge_attn_states(
            out, given["a_out"], a_lse, given["b_out"], b_lse, lse
        )
        return {"merged_out": out, "merged_lse": lse.T}


class TurboQuantLayer:
    """One attention layer of upstream's TurboQuant back end."""

    def __init__(self, vllm: Vllm, format_name: str, kv_heads: int, head_dim: int) -> None:
        self._decode = vllm.tree.module("triton_turboquant_decode")
        self._e4b15 = int(format_name == E4B15_FORMAT)
        self._impl = vllm.tree.module("turboquant_attn").TurboQuantAttentionImpl(
            num_heads=kv_heads,
            head_size=head_dim,
            scale=head_dim**-0.5,
            kv_cache_dtype="turboquant_k8v4" if self._e4b15 else format_name,
        )
        self._impl.max_num_kv_splits = 4
        self._layer: Any = SimpleNamespace()
        self._impl._ensure_on_device(self._layer, DEVICE)
        # Upstream remembers its choice per device. Setting it runs the Ampere path on any GPU.
        self._decode._FP8_E4B15[0] = self._e4b15

    def codebook(self) -> Tensors:
        return {"centroids": self._layer._tq_centroids, "midpoints": self._layer._tq_midpoints}

    def store(self, given: Tensors) -> Tensors:
        pages = _unwritten_pages(given, self._impl.tq_config.slot_size_aligned)
        self._impl.do_kv_cache_update(
            self._layer, given["keys"], given["values"], pages, given["slots"]
        )
        return {"pages": pages}

    def attend(self, given: Tensors) -> Tensors:
        out = self._impl._decode_attention(
            given["queries"],
            given["pages"].transpose(1, 2),
            SimpleNamespace(block_table=given["page_table"], seq_lens=given["seq_lens"]),
            self._layer._tq_Pi,
            self._layer._tq_centroids,
            layer=self._layer,
        )
        return {"out": out, "lse": self._layer._tq_lse_buf}

    def load(self, pages: torch.Tensor, slots: int) -> Tensors:
        """Decodes the first slots of page 0."""
        config, heads = self._impl.tq_config, pages.shape[1]
        shape = (2, 1, heads, slots, config.head_dim)
        keys, values = torch.empty(shape, dtype=torch.float16, device=DEVICE)
        self._decode._tq_full_dequant_kv[(slots, heads)](
            pages,
            torch.zeros(1, dtype=torch.int32, device=DEVICE),
            self._layer._tq_centroids,
            keys,
            values,
            *keys.stride()[:3],
            *values.stride()[:3],
            *pages.transpose(1, 2).stride()[:3],
            stride_bt_b=0,
            HEAD_DIM=config.head_dim,
            BLOCK_SIZE=PAGE_SIZE,
            NUM_KV_HEADS=heads,
            MSE_BYTES=self._impl._mse_bytes,
            KPS=config.key_packed_size,
            VQB=config.value_quant_bits,
            VAL_DATA_BYTES=self._impl._val_data_bytes,
            MSE_BITS=config.key_mse_bits,
            KEY_FP8=config.key_fp8,
            BLOCK_D=triton.next_power_of_2(config.head_dim),
            NORM_CORRECTION=config.norm_correction,
            FP8_E4B15=self._e4b15,
        )
        if not config.key_fp8:
            keys = keys.float() @ self._layer._tq_Pi
        return {"loaded_keys": keys[0].transpose(0, 1), "loaded_values": values[0].transpose(0, 1)}


class FloatLayer:
    """One layer of upstream's Triton back end, over a 16-bit or FP8 cache."""

    def __init__(self, vllm: Vllm, format_name: str) -> None:
        self._tree = vllm.tree
        self._dtype = _FLOAT_TYPES[format_name]
        self._upstream_name = format_name if format_name.startswith("fp8") else "auto"

    def _sides(self, pages: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(pages.view(self._dtype).transpose(1, 2).chunk(2, dim=-1))

    def store(self, given: Tensors) -> Tensors:
        _, heads, head_dim = given["keys"].shape
        pages = _unwritten_pages(given, 2 * head_dim * self._dtype.itemsize)
        store = self._tree.module("triton_reshape_and_cache_flash").triton_reshape_and_cache_flash
        self._tree.platform.fp8 = self._dtype
        # The Triton store takes one scale, so each head gets its own call.
        for head in range(heads):
            one = slice(head, head + 1)
            rows = (given[name][:, one] for name in ("keys", "values"))
            scales = (_scale(given, side).expand(heads)[one] for side in ("key", "value"))
            store(*rows, *self._sides(pages[:, one]), given["slots"], self._upstream_name, *scales)
        self._tree.platform.fp8 = torch.float8_e4m3fn
        return {"pages": pages}

    def attend(self, given: Tensors) -> Tensors:
        queries, lengths = given["queries"], given["seq_lens"]
        one_each = torch.arange(len(lengths) + 1, dtype=torch.int32, device=DEVICE)
        starts = given.get("query_starts", one_each)
        keys, values = self._sides(given["pages"])
        out = torch.empty_like(queries)
        modes = self._tree.module("kv_cache_interface")
        self._tree.module("triton_unified_attention").unified_attention(
            queries,
            keys,
            values,
            out,
            cu_seqlens_q=starts,
            max_seqlen_q=int(starts.diff().max()),
            seqused_k=lengths,
            max_seqlen_k=int(lengths.max()),
            softmax_scale=queries.shape[-1] ** -0.5,
            causal=bool(given.get("causal", True)),
            window_size=(int(given.get("window", 0)) - 1, 0),
            block_table=given["page_table"],
            softcap=float(given.get("softcap", 0)),
            q_descale=None,
            k_descale=_scale(given, "key"),
            v_descale=_scale(given, "value"),
            alibi_slopes=given.get("alibi"),
            sinks=given.get("sinks"),
            kv_quant_mode=modes.get_kv_quant_mode(self._upstream_name),
        )
        return {"out": out}


def _scale(given: Tensors, side: str) -> torch.Tensor:
    return given.get(f"{side}_scale", torch.ones(1, device=DEVICE))
