"""The work that is timed, and what a timing holds."""

from dataclasses import dataclass
from typing import Literal

QUERY_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
K = 1024

Work = Literal["decode", "store", "prefill"]


def _count(number: int) -> str:
    return str(number) if number % K else f"{number // K}k"


@dataclass(frozen=True)
class Case:
    work: Work
    batch: int
    tokens: int  # In each sequence, the queries' own included.
    queries: int = 1

    @property
    def size(self) -> str:
        """As `kvfold bench` reads and writes it."""
        if self.work == "store":
            return _count(self.tokens)
        queries = f":{_count(self.queries)}" if self.queries > 1 else ""
        return f"{self.batch}x{_count(self.tokens)}{queries}"


DECODES = (Case("decode", 1, 8 * K), Case("decode", 1, 32 * K), Case("decode", 32, 8 * K))
STORES = (Case("store", 1, 64), Case("store", 1, 8 * K))
PREFILLS = tuple(Case("prefill", 1, 32 * K, queries) for queries in (16, 128, 512, 2 * K))


@dataclass(frozen=True)
class Task:
    """A case on one kind of cache, which kvfold and a peer both run."""

    case: Case
    format: str
    paged: bool = True


@dataclass(frozen=True)
class Timing:
    """A peer's attempt at a task with one setting. It has a time or a failure, never both."""

    peer: str
    task: Task
    setting: str = ""
    time_us: float | None = None
    error: float | None = None
    failure: str | None = None
