"""Writes the matrices from receipts and the codec table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.anchor_lint.syntax import parse
from tools.receipts.receipt import Receipt, Result, read_receipts, read_vllm_receipts
from tools.receipts.reports import FORMAT_OPERATIONS
from tools.receipts.vllm_runs import FEATURES

CODEC_TABLE = "src/format/codec_table.h"

_BACKENDS = {"cpu": "CPU", "cuda": "CUDA"}
_LEGEND = """\
Generated from [receipts](../docs/verification.md#receipts); do not edit.

| Cell | Meaning |
|---|---|
| executed | Tests of the present sources passed on a real device. |
| compiled | The present sources were built. That says nothing about running them. |
| stale | The sources have changed since the receipt was written. |
| none | There is no receipt. |"""
_VLLM_LEGEND = """\
Generated from [receipts](../docs/verification.md#receipts); do not edit.
[docs/vllm.md](../docs/vllm.md#what-has-run-where) says how each column's vLLM was built.

| Cell | Meaning |
|---|---|
| engine | A test of the present plugin passed, in which a real engine generated or scored tokens. |
| layer | One passed that drove vLLM's attention layer and metadata builder, without an engine. |
| stale | The plugin has changed since the receipt was written. |
| none | It has not run there. |"""


@dataclass(frozen=True)
class _Evidence:
    receipt: Receipt
    result: Result
    fresh: bool

    @property
    def status(self) -> str:
        return "stale" if not self.fresh else "executed" if self.result.device else "compiled"


def _codecs(root: Path) -> tuple[list[str], list[str]]:
    """The names of the key codecs and of the value codecs."""
    source = parse(CODEC_TABLE, (root / CODEC_TABLE).read_bytes())
    tables = source.find("kCodecTable")
    if not tables:
        raise ValueError(f"{CODEC_TABLE}:1: kCodecTable is not defined here")
    rows: dict[str, list[str]] = {}
    row: list[str] = []
    for token in source.tokens_in(tables[0].lines):
        if token.text.startswith('"'):
            row = rows[token.text.strip('"')] = []
        row.append(token.text)
    keys = [name for name, words in rows.items() if "kValues" not in words]
    return keys, [name for name, words in rows.items() if "kKeys" not in words]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _cell(evidence: list[_Evidence], backend: str, operation: str, pair: str | None) -> str:
    def ran(result: Result) -> bool:
        return operation in result.formats and pair in (None, *result.formats[operation].split())

    own = [item for item in evidence if item.receipt.backend == backend]
    if runs := [item for item in own if ran(item.result)]:
        return "executed" if any(item.fresh for item in runs) else "stale"
    return "compiled" if any(item.fresh for item in own) else "stale" if own else "none"


def _format_matrix(root: Path, evidence: list[_Evidence]) -> str:
    keys, values = _codecs(root)
    sections = ["# Formats by operation and back end", _LEGEND]
    for backend, title in _BACKENDS.items():
        rows = []
        for key in keys:
            alike = defaultdict(list)
            for value in values:
                cells = (_cell(evidence, backend, op, f"{key}/{value}") for op in FORMAT_OPERATIONS)
                alike[tuple(cells)].append(value)
            for statuses, names in alike.items():
                rows.append([key, "all" if names == values else ", ".join(names), *statuses])
        merge = f"Merge, which reads no cache: {_cell(evidence, backend, 'merge', None)}."
        sections += [f"## {title}", _table(["Keys", "Values", *FORMAT_OPERATIONS], rows), merge]
    sections.insert(2, f"The value codecs are {', '.join(values)}.")
    return "\n\n".join(sections) + "\n"


def _architecture_matrix(evidence: list[_Evidence]) -> str:
    def summary(architecture: str, wanted: Callable[[Result], bool]) -> str:
        statuses = {
            item.status
            for item in evidence
            if item.result.architecture.rstrip("a") == architecture.rstrip("a")
            and wanted(item.result)
        }
        return "stale" if "stale" in statuses else min(statuses, default="none")

    # A GPU reports sm_90 for what the build calls sm_90a, so the build's names come first.
    names: dict[str, str] = {}
    for item in sorted(evidence, key=lambda item: item.result.device is not None):
        names.setdefault(item.result.architecture.rstrip("a"), item.result.architecture)
    architectures = _table(
        ["Architecture", "Fat build", "Tests"],
        (
            [name, summary(name, lambda r: not r.device), summary(name, lambda r: bool(r.device))]
            for name in names.values()
        ),
    )
    runs = _table(
        ["Target", "Architecture", "Device", "Passed", "Skipped", "Status"],
        (
            [item.receipt.target, r.architecture, r.device, r.passed, r.skipped, item.status]
            for item in evidence
            if (r := item.result).device
        ),
    )
    note = "compute_80 is Ampere's code path, built as PTX and run on the device named below."
    return "\n\n".join(["# Architectures", _LEGEND, architectures, note, "## Runs", runs]) + "\n"


def _vllm_matrix(root: Path) -> str:
    runs = read_vllm_receipts(root)
    columns = []
    for run in runs:
        fresh = run.sources.unchanged(root)
        cells = {feature: level if fresh else "stale" for feature, level in run.features.items()}
        columns.append([run.device, run.passed, *(cells.get(name, "none") for name in FEATURES)])
    header = ["", *(f"{_BACKENDS[run.backend]}, {run.version}" for run in runs)]
    rows = zip(["Device", "Tests passed", *FEATURES.values()], *columns, strict=True)
    return "\n\n".join(["# vLLM's features", _VLLM_LEGEND, _table(header, rows)]) + "\n"


def render_matrices(root: Path) -> dict[str, str]:
    evidence = []
    for receipt in read_receipts(root):
        fresh = receipt.sources.unchanged(root)
        evidence += [_Evidence(receipt, result, fresh) for result in receipt.results]
    return {
        "specs/format-matrix.md": _format_matrix(root, evidence),
        "specs/architecture-matrix.md": _architecture_matrix(evidence),
        "specs/vllm-matrix.md": _vllm_matrix(root),
    }
