"""Lists the cases from worst to best. Each line is still a line of options, with a comment."""

import statistics
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from tools.sweep.draw import WORK_WEIGHTS
from tools.sweep.targets import Row, target_us

_NEAR_ENOUGH = 1.15
_case_of = itemgetter("options", "model", "page_size", "layout", "size", "format")


class _Entry(NamedTuple):
    ratio: float
    row: Row
    figures: str


def _ranking(entries: list[_Entry], headings: str) -> Iterator[str]:
    width = max((len(entry.row["options"]) for entry in entries), default=0)
    yield f"{'#':{width}}    ratio {headings}"
    for ratio, row, figures in sorted(entries, key=lambda entry: -entry.ratio):
        yield f"{row['options']:{width}}  # {ratio:5.2f} {figures}  {row['shape']} {row['kernel']}"
    for work in WORK_WEIGHTS:
        if ratios := [entry.ratio for entry in entries if entry.row["work"] == work]:
            near = sum(ratio <= _NEAR_ENOUGH for ratio in ratios)
            yield (
                f"# {work}: {near} of {len(ratios)} within {_NEAR_ENOUGH},"
                f" median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}"
            )


def by_target(rows: list[Row], before: list[Row], slot_bytes: dict[str, int]) -> Iterator[str]:
    earlier = {_case_of(row): f"  was {row['time_us']:.1f}" for row in before}
    entries = []
    for row in rows:
        time, target = row["time_us"], target_us(row["work"], row, slot_bytes[row["format"]])
        figures = f"{time:8.1f} {target:7.1f} {row['floor_us']:7.1f}"
        entries.append(_Entry(time / target, row, figures + earlier.get(_case_of(row), "")))
    return _ranking(entries, " time us  target   floor")


def _growth(usual: Row, longer: Row) -> _Entry:
    """The work is the bytes read or the arithmetic, whichever grows more."""
    time = longer["time_us"] / usual["time_us"]
    work = max(longer["bytes"] / usual["bytes"], time * longer["tflops"] / usual["tflops"])
    memory = (longer["bytes"] + longer["workspace_bytes"]) / (
        usual["bytes"] + usual["workspace_bytes"]
    )
    figures = f"{work:6.2f} {time:6.2f} {memory:6.2f} {longer['workspace_bytes'] / 2**20:13.1f}"
    return _Entry(max(time, memory) / work, longer, figures)


def by_growth(rows: list[Row]) -> Iterator[str]:
    """Compares the last row of each line of options with its first."""
    lines = (list(line) for _, line in groupby(rows, itemgetter("options")))
    entries = [_growth(line[0], line[-1]) for line in lines if len(line) > 1]
    return _ranking(entries, "  work   time memory workspace MiB")
