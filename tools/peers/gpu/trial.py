"""Times one setting of a peer, and checks what the timed calls produced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from tools.peers.gpu import sampling
from tools.peers.gpu.cases import HEAD_DIM, Case

DEVICE = "cuda"
# The peers round probabilities and outputs to 16 bits, and ggml also sums in them.
ATTENTION_TOLERANCE = 0.02


class Recording(sampling.Replayable, Protocol):
    output: torch.Tensor  # Of the last call.


@dataclass(frozen=True)
class Trial:
    setting: str
    copies: int
    record: Callable[[list[int]], Recording]
    error_of: Callable[[torch.Tensor], float]
    tolerance: float = ATTENTION_TOLERANCE

    def rehearse(self) -> None:
        """Makes the peer compile whatever the timing and the check will need."""
        self.error_of(self.record([0]).output)

    def measure(self, seconds_to_beat: float) -> tuple[float, float]:
        """The seconds per call, and the error of the output."""
        seconds, recording = sampling.seconds_per_call(self.record, self.copies, seconds_to_beat)
        # These bytes are NaN in every float type, so an output that is not written cannot pass.
        recording.output.view(torch.uint8).fill_(0xFF)
        torch.cuda.synchronize()
        recording.replay()
        error = self.error_of(recording.output)
        if not error <= self.tolerance:
            raise ValueError(f"wrong output: its error is {error:.3g}, over {self.tolerance}")
        return seconds, error


class TorchGraph:
    """Calls into torch or Triton, as a CUDA graph that is timed with events."""

    def __init__(self, call: Callable[[int], torch.Tensor], order: list[int]) -> None:
        call(order[0])  # Compiling and planning cannot be captured.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for copy in order:
                self.output = call(copy)

    def replay(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e-3


def random_vectors(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, HEAD_DIM, dtype=torch.bfloat16, device=DEVICE)


def shuffled_page_table(case: Case, page_size: int) -> torch.Tensor:
    pages = case.batch * case.tokens // page_size
    return torch.randperm(pages, dtype=torch.int32, device=DEVICE).view(case.batch, -1)
