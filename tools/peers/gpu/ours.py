"""Times kvfold on the peers' tasks, with `kvfold bench`."""

import json
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools.peers.gpu.cases import HEAD_DIM, KV_HEADS, QUERY_HEADS, Task


@dataclass
class Ours:
    device: str = "an unknown GPU"
    rows: dict[Task, dict[str, Any]] = field(default_factory=dict)  # As the command prints them.
    failures: list[str] = field(default_factory=list)


def _arguments(tasks: list[Task]) -> list[str]:
    """The tasks share an operation and a layout."""
    formats = ",".join(dict.fromkeys(task.format for task in tasks))
    sizes = ",".join(dict.fromkeys(task.case.size for task in tasks))
    store = tasks[0].case.work == "store"
    return [
        *("bench", "--json", "--no-baseline", "--device=cuda"),
        f"--shape={QUERY_HEADS}/{KV_HEADS}/{HEAD_DIM}",
        f"--format={formats}",
        *(("--op=store", f"--tokens={sizes}") if store else (f"--size={sizes}",)),
        *(() if tasks[0].paged else ("--layout=separate", "--page-size=unpaged")),
    ]


def _bench(command: Path, tasks: list[Task], timeout: float, ours: Ours) -> None:
    try:
        run = subprocess.run(
            [command, *_arguments(tasks)], capture_output=True, text=True, timeout=timeout
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        ours.failures.append(str(error))
        return
    try:
        # It still prints the other rows when a case fails.
        report = json.loads(run.stdout)
    except json.JSONDecodeError:
        ours.failures.append(f"status {run.returncode}: {run.stderr.strip()}")
        return
    ours.device = report["processor"]
    ours.failures += report["errors"]
    rows = {(row["size"], row["format"]): row for row in report["rows"] if row["output_ok"]}
    for task in tasks:
        if row := rows.get((task.case.size, task.format)):
            ours.rows[task] = row


def time_ours(command: Path, tasks: Iterable[Task], timeout: float) -> Ours:
    groups = defaultdict(list)
    for task in tasks:
        groups[task.case.work, task.paged].append(task)
    ours = Ours()
    for group in groups.values():
        _bench(command, group, timeout, ours)
    return ours
