"""Times kvfold on the peers' tasks, with `kvfold bench`."""

import json
import subprocess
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


def _options(task: Task) -> str:
    size = "--op=store --tokens" if task.case.work == "store" else "--size"
    layout = "" if task.paged else " --layout=separate --page-size=unpaged"
    return f"--format={task.format} {size}={task.case.size}{layout}"


def time_ours(command: Path, tasks: Iterable[Task], timeout: float) -> Ours:
    by_options = {_options(task): task for task in tasks}
    shape = f"--shape={QUERY_HEADS}/{KV_HEADS}/{HEAD_DIM}"
    try:
        run = subprocess.run(
            [command, "bench", "--json", "--no-baseline", "--device=cuda", shape, "--cases=-"],
            input="\n".join(by_options),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Ours(failures=[str(error)])
    ours = Ours()
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    for report in reports:
        ours.device = report.get("processor", ours.device)
        ours.failures += report["errors"]
        for row in report["rows"]:
            if row["output_ok"]:
                ours.rows[by_options[report["options"]]] = row
    if len(reports) < len(by_options):
        ours.failures.append(f"status {run.returncode}: {run.stderr.strip()}")
    return ours
