"""Runs each peer in a process of its own, so that a crash loses no other peer.

The processes import and compile side by side. They then take turns to time, on an idle GPU.
"""

import math
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from tools.peers.gpu.cases import Case, Task, Timing


class Measurable(Protocol):
    @property
    def setting(self) -> str: ...

    def rehearse(self) -> None: ...

    def measure(self, seconds_to_beat: float) -> tuple[float, float]: ...


class Peer(Protocol):
    def trials(self, case: Case) -> Iterable[Measurable]:
        """One for each setting that might be the fastest."""


@dataclass(frozen=True)
class Entrant:
    name: str
    tasks: list[Task]
    open: Callable[[], Peer]


def _explain(error: Exception) -> str:
    traceback.print_exception(error)
    return traceback.format_exception_only(error)[0].partition("\n")[0]


def _rehearse(peer: Peer, task: Task) -> None:
    # Whatever fails here fails again when it is timed, and is reported then.
    with suppress(Exception):
        for trial in peer.trials(task.case):
            with suppress(Exception):
                trial.rehearse()


def _time(name: str, peer: Peer, task: Task) -> list[Timing]:
    timings, best = [], math.inf
    try:
        for trial in peer.trials(task.case):
            try:
                seconds, error = trial.measure(best)
            except Exception as failure:
                timings.append(Timing(name, task, trial.setting, failure=_explain(failure)))
            else:
                timings.append(Timing(name, task, trial.setting, seconds * 1e6, error))
                best = min(best, seconds)
    except Exception as failure:
        timings.append(Timing(name, task, failure=_explain(failure)))
    return timings


def _serve(entrant: Entrant, parent: Connection) -> None:
    """Sends None when it is ready, or why it is not. Then answers each task with its timings."""
    try:
        peer = entrant.open()
    except Exception as failure:
        parent.send(_explain(failure))
        return
    for task in entrant.tasks:
        _rehearse(peer, task)
    parent.send(None)
    while True:
        parent.send(_time(entrant.name, peer, parent.recv()))


class Worker:
    def __init__(self, entrant: Entrant, timeout: float) -> None:
        self._entrant, self._timeout = entrant, timeout
        self._failure: str | None = None
        # Forking is safe because this process never starts CUDA.
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(entrant, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def _receive(self) -> Any:
        try:
            if self._pipe.poll(self._timeout):
                return self._pipe.recv()
            self._failure = f"no answer in {self._timeout:g} s"
        except (EOFError, ConnectionError):
            self._process.join()
            self._failure = f"its process ended with status {self._process.exitcode}"
        self._stop()
        return None

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()

    def wait_until_ready(self) -> None:
        self._failure = self._receive() or self._failure

    def timings(self) -> Iterator[Timing]:
        print(f"timing {self._entrant.name} {self._entrant.tasks[0].format}", file=sys.stderr)
        for task in self._entrant.tasks:
            if not self._failure:
                with suppress(ConnectionError):  # _receive() says how the process ended.
                    self._pipe.send(task)
                yield from self._receive() or ()
            if self._failure:
                yield Timing(self._entrant.name, task, failure=self._failure)
        self._stop()


def time_peers(entrants: list[Entrant], timeout: float) -> list[Timing]:
    workers = [Worker(entrant, timeout) for entrant in entrants]
    for worker in workers:
        worker.wait_until_ready()
    return [timing for worker in workers for timing in worker.timings()]
