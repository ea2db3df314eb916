"""Sets kvfold's times beside each peer's best."""

from dataclasses import asdict
from typing import Any, get_args

from tools.peers.gpu.cases import HEAD_DIM, KV_HEADS, QUERY_HEADS, Case, Task, Timing, Work
from tools.peers.gpu.ours import Ours

Json = dict[str, Any]

# A row's key, its heading, and the format of a number. Text is aligned left.
_COLUMNS = (
    ("work", "work", ""),
    ("size", "size", ""),
    ("format", "format", ""),
    ("floor_us", "floor us", "{:.1f}"),
    ("kvfold_us", "kvfold us", "{:.1f}"),
    ("peer_us", "peer us", "{:.1f}"),
    ("speedup", "vs peer", "{:.2f}x"),
    ("speedup_over_bf16_peers", "vs bf16", "{:.2f}x"),
    ("peer_error", "error", "{:.1e}"),
    ("peer", "peer", ""),
    ("setting", "setting", ""),
)


def _fastest(timings: list[Timing]) -> Timing | None:
    return min((t for t in timings if t.time_us), key=lambda t: t.time_us or 0, default=None)


def _speedup(peer: Timing | None, our_us: float | None) -> float | None:
    return peer.time_us / our_us if peer and peer.time_us and our_us else None


def _row(peer: str, task: Task, timings: list[Timing], ours: Ours) -> Json:
    attempts = [t for t in timings if (t.peer, t.task) == (peer, task)]
    best = _fastest(attempts)
    bf16 = _fastest([t for t in timings if t.task == Task(task.case, "bf16")])
    our_row = ours.rows.get(task, {})
    return {
        "work": task.case.work,
        "size": task.case.size,
        "format": task.format,
        "floor_us": our_row.get("floor_us"),
        "kvfold_us": our_row.get("time_us"),
        "peer_us": best and best.time_us,
        "speedup": _speedup(best, our_row.get("time_us")),
        "speedup_over_bf16_peers": _speedup(bf16, our_row.get("time_us")),
        "peer_error": best and best.error,
        "peer": peer,
        "setting": best.setting if best else "FAILED",
        "kvfold": our_row,
        "attempts": [
            {name: value for name, value in asdict(t).items() if name not in ("peer", "task")}
            for t in attempts
        ],
    }


def _order(case: Case) -> tuple[int, ...]:
    return get_args(Work).index(case.work), case.batch, case.tokens, case.queries


def _failures(timings: list[Timing], ours: Ours) -> list[str]:
    """One line for each cause, with the tasks that it lost."""
    lost: dict[str, list[str]] = {}
    for t in timings:
        if t.failure:
            where = f"{t.task.case.work} {t.task.case.size} {t.setting}".strip()
            lost.setdefault(f"{t.peer} {t.task.format}: {t.failure}", []).append(where)
    lines = [f"{cause} ({', '.join(tasks)})" for cause, tasks in lost.items()]
    return lines + [f"kvfold: {failure}" for failure in dict.fromkeys(ours.failures)]


def summarize(timings: list[Timing], ours: Ours) -> Json:
    pairs = sorted(
        dict.fromkeys((t.peer, t.task) for t in timings), key=lambda pair: _order(pair[1].case)
    )
    return {
        "device": ours.device,
        "shape": f"{QUERY_HEADS}/{KV_HEADS}/{HEAD_DIM}",
        "rows": [_row(peer, task, timings, ours) for peer, task in pairs],
        "failures": _failures(timings, ours),
    }


def _cell(row: Json, key: str, number_format: str) -> str:
    if row[key] is None:
        return "-"
    warm = key == "kvfold_us" and not row["kvfold"]["cold"]
    return (number_format or "{}").format(row[key]).removeprefix("turboquant_") + "*" * warm


def table(summary: Json) -> str:
    columns = []
    for key, heading, number_format in _COLUMNS:
        cells = [heading, *(_cell(row, key, number_format) for row in summary["rows"])]
        align = str.rjust if number_format else str.ljust
        columns.append([align(cell, max(map(len, cells))) for cell in cells])
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    failures = [f"FAILED {failure}" for failure in summary["failures"]]
    return "\n".join([f"{summary['device']}, heads {summary['shape']}", *lines, *failures])
