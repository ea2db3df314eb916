"""The llama.cpp fork's CUDA flash attention, in the graph that llama.cpp builds to decode."""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from tools.oracle import ggml_goldens
from tools.peers.ggml import Ggml, InitParams
from tools.peers.gpu import reference
from tools.peers.gpu.cases import HEAD_DIM, KV_HEADS, QUERY_HEADS, Case
from tools.peers.gpu.sampling import cold_copies
from tools.peers.gpu.trial import DEVICE, Trial, random_vectors

# The reference quantizer is slow, so caches are drawn at random from this many vectors.
_DISTINCT_VECTORS = 1 << 15
_CONTEXT_BYTES = 16 << 20
_PRECISION_F32 = 10
_FORWARD, _INVERSE = 0, 1
# ggml runs a graph once as it is, and captures it the second time.
_RUNS_TO_CAPTURE = 2
# Its stream is private, so the host's clock times it. Queueing replays hides the host's share.
_QUEUED_REPLAYS = 3


def _load_lazily(library: Path) -> None:
    """ctypes binds every symbol at once, which refuses a build with only the kernels timed here."""
    libc = ctypes.CDLL(None)
    libc.dlopen.restype, libc.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    if not libc.dlopen(bytes(library.resolve()), os.RTLD_LAZY):
        raise OSError(libc.dlerror().decode())


class _Cuda(Ggml):
    """ggml's CUDA back end. Shapes are in torch's order, the reverse of ggml's."""

    def __init__(self, library: Path) -> None:
        super().__init__(library)
        self._backend = self._call("backend_cuda_init", 0)
        if not self._backend:
            raise OSError("ggml found no GPU")

    def new_context(self, cleanup: ExitStack) -> int:
        context = self._call("init", InitParams(_CONTEXT_BYTES, None, True))
        cleanup.callback(self._call, "free", context)
        return context

    def new_tensor(self, context: int, type_name: str, *shape: int) -> int:
        return self._call("new_tensor_4d", context, self._type(type_name), *reversed(shape))

    def allocate(self, context: int, cleanup: ExitStack) -> None:
        buffer = self._call("backend_alloc_ctx_tensors", context, self._backend)
        if not buffer:
            raise MemoryError("ggml could not allocate its tensors")
        cleanup.callback(self._call, "backend_buffer_free", buffer)

    def bytes_of(self, tensor: int) -> torch.Tensor:
        """A view, not a copy."""
        interface = {
            "shape": (self._call("nbytes", tensor),),
            "typestr": "|u1",
            "data": (self._call("get_data", tensor), False),
            "version": 2,
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=DEVICE)

    def attention(self, context: int, inputs: list[int], mask: int, codecs: list[str]) -> int:
        """inputs are the queries, keys and values. Turbo codecs hold rotated vectors."""
        queries, keys, values = inputs
        if codecs[0].startswith("turbo"):
            queries = self._call("turbo_wht", context, queries, _FORWARD, 0, None)
        by_head = (self._call("permute", context, x, 0, 2, 1, 3) for x in (queries, keys, values))
        scale_alibi_softcap = map(ctypes.c_float, (HEAD_DIM**-0.5, 0, 0))
        out = self._call("flash_attn_ext", context, *by_head, mask, *scale_alibi_softcap)
        self._call("flash_attn_ext_set_prec", out, _PRECISION_F32)
        if codecs[1].startswith("turbo"):
            out = self._call("turbo_wht", context, out, _INVERSE, 0, None)
        return out

    def new_graph(self, context: int, outputs: list[int]) -> int:
        graph = self._call("new_graph", context)
        for output in outputs:
            self._call("build_forward_expand", graph, output)
        return graph

    def compute(self, graph: int, times: int) -> None:
        for _ in range(times):
            if ctypes.c_int(self._call("backend_graph_compute_async", self._backend, graph)).value:
                raise RuntimeError("ggml could not compute its graph")
        self._call("backend_synchronize", self._backend)


@dataclass
class _Graph:
    cuda: _Cuda
    graph: int
    output: torch.Tensor

    def replay(self) -> float:
        start = time.perf_counter()
        self.cuda.compute(self.graph, _QUEUED_REPLAYS)
        return (time.perf_counter() - start) / _QUEUED_REPLAYS


class GgmlPeer:
    def __init__(self, library: Path, format_name: str, fused: bool) -> None:
        # ggml reads this once in a process.
        os.environ["GGML_TURBO_MMA_FUSED"] = str(int(fused))
        self._setting = "fused MMA" if fused else "vector kernel"
        _load_lazily(library)
        quantizer = ggml_goldens.Ggml(library)
        self._cuda = _Cuda(library)
        sides = format_name.split("/")
        self._codecs = [sides[0], sides[-1]]
        self._pools = [
            [x.to(DEVICE) for x in quantizer.round_trip(codec, rows.cpu())]
            for codec, rows in zip(self._codecs, random_vectors(2, _DISTINCT_VECTORS), strict=True)
        ]

    def trials(self, case: Case) -> Iterator[Trial]:
        shape = (case.batch, case.tokens, KV_HEADS)
        queries = random_vectors(case.batch, 1, QUERY_HEADS).float()
        encoded, decoded = [], []
        for pool_bytes, pool_values in self._pools:
            picks = torch.randint(_DISTINCT_VECTORS, shape, device=DEVICE)
            encoded.append(pool_bytes[picks])
            decoded.append(pool_values[picks])
        expected = reference.attend(queries, decoded[0], decoded[1])
        copies = cold_copies(sum(side.nbytes for side in encoded))

        cuda = self._cuda
        with ExitStack() as cleanup:
            context = cuda.new_context(cleanup)
            q = cuda.new_tensor(context, "f32", *queries.shape)
            # The mask hides nothing, but without one ggml does not share keys among heads.
            mask = cuda.new_tensor(context, "f16", case.batch, 1, 1, case.tokens)
            caches = [
                [cuda.new_tensor(context, codec, *shape, HEAD_DIM) for codec in self._codecs]
                for _ in range(copies)
            ]
            cuda.allocate(context, cleanup)
            cuda.bytes_of(q).copy_(queries.view(torch.uint8).flatten())
            cuda.bytes_of(mask).zero_()
            for cache in caches:
                for tensor, side in zip(cache, encoded, strict=True):
                    cuda.bytes_of(tensor).copy_(side.flatten())
            torch.cuda.synchronize()

            def record(order: list[int]) -> _Graph:
                nodes = cuda.new_context(cleanup)
                outs = [cuda.attention(nodes, [q, *caches[i]], mask, self._codecs) for i in order]
                graph = cuda.new_graph(nodes, outs)
                cuda.allocate(nodes, cleanup)
                cuda.compute(graph, _RUNS_TO_CAPTURE)
                return _Graph(cuda, graph, cuda.bytes_of(outs[-1]).view(torch.float32))

            yield Trial(self._setting, copies, record, partial(reference.worst_error, expected))
