"""How caches rotate, and how replays become one figure."""

import math
import statistics
from collections.abc import Callable
from typing import Protocol, TypeVar

COLD_BYTES = 256 << 20
SAMPLES = 7
# Long enough that launching the graph does not count.
LEAST_REPLAY_SECONDS = 2e-3
# A setting that starts this many times slower than another cannot win, and is not sampled further.
HOPELESS = 1.5


class Replayable(Protocol):
    def replay(self) -> float:
        """Runs the recorded calls, and returns their seconds."""


Recorded = TypeVar("Recorded", bound=Replayable)


def cold_copies(bytes_per_call: int) -> int:
    """Enough that COLD_BYTES of other data pass between two uses of a copy."""
    return 1 + math.ceil(COLD_BYTES / bytes_per_call)


def seconds_per_call(
    record: Callable[[list[int]], Recorded], copies: int, to_beat: float = math.inf
) -> tuple[float, Recorded]:
    """`record` gets the copy that each call uses. Its last recording is returned, for checking."""
    order = list(range(copies))
    recording = record(order)
    seconds = recording.replay()
    if seconds < LEAST_REPLAY_SECONDS:
        order *= math.ceil(LEAST_REPLAY_SECONDS / seconds)
        recording = record(order)
        recording.replay()
    samples = [recording.replay() / len(order)]
    if samples[0] < HOPELESS * to_beat:
        samples += [recording.replay() / len(order) for _ in range(SAMPLES - 1)]
    return statistics.median(samples), recording
