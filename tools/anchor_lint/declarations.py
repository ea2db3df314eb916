"""Reads specs/upstreams.toml and specs/anchors/*.toml."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import tomllib

from tools.anchor_lint.project import Edit, Problem, Project
from tools.anchor_lint.syntax import GRAMMARS, Lines, digest

UPSTREAMS = "specs/upstreams.toml"

_FIELDS = {
    "upstream": str,
    "path": str,
    "symbol": str,
    "lines": str,
    "contains": list,
    "claim": str,
}
_LINES_VALUE = re.compile(rb"""^\s*lines\s*=\s*["']([\d-]+)""", re.MULTILINE)


@dataclass(frozen=True)
class Anchor:
    id: str
    upstream: str
    pin: str
    path: str
    symbol: str
    lines: Lines
    contains: tuple[str, ...]
    declared_in: str
    declared_at: int

    @property
    def location(self) -> str:
        return f"{PurePath(self.path).name}:{self.lines}"

    @property
    def digest(self) -> str:
        return digest([self.upstream, self.path, self.symbol, str(self.lines), *self.contains])

    def problem(self, message: str, fix: Edit | None = None) -> Problem:
        return Problem(self.declared_in, self.declared_at, f"{self.id}: {message}", fix)

    def move_to(self, lines: Lines, project: Project) -> Edit:
        content = project.files[self.declared_in]
        start = sum(map(len, content.splitlines(keepends=True)[: self.declared_at]))
        value = next(_LINES_VALUE.finditer(content, start))
        return Edit(self.declared_in, *value.span(1), str(lines))


class Declarations:
    def __init__(self, project: Project) -> None:
        self.problems: list[Problem] = []
        self.pins: dict[str, str] = {}
        self.anchors: dict[str, Anchor] = {}
        for name, line, fields in self._tables(project, UPSTREAMS):
            self.pins[name] = str(fields.get("pin"))
            if not re.fullmatch("[0-9a-f]{40}", self.pins[name]):
                message = f"{name}: `pin` must be a commit id of 40 hex digits"
                self.problems.append(Problem(UPSTREAMS, line, message))
        for path in project.files:
            if PurePath(path).match("specs/anchors/*.toml"):
                for name, line, fields in self._tables(project, path):
                    self._declare(name, fields, path, line)

    def _tables(self, project: Project, path: str) -> Iterator[tuple[str, int, dict[str, Any]]]:
        text = project.files[path].decode()
        try:
            tables = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            line = re.search(r"at line (\d+)", str(error))
            self.problems.append(Problem(path, int(line[1]) if line else 1, str(error)))
            return
        for name, fields in tables.items():
            header = re.search(rf"^\[{re.escape(name)}\]", text, re.MULTILINE)
            if header and re.fullmatch("[a-z0-9-]+", name):
                yield name, text.count("\n", 0, header.start()) + 1, fields
            else:
                self.problems.append(Problem(path, 1, f"`{name}` must be a [lower-case-id] table"))

    def _declare(self, name: str, fields: dict[str, Any], path: str, line: int) -> None:
        if fault := self._fault(name, fields):
            self.problems.append(Problem(path, line, f"{name}: {fault}"))
            return
        self.anchors[name] = Anchor(
            id=name,
            upstream=fields["upstream"],
            pin=self.pins[fields["upstream"]],
            path=fields["path"],
            symbol=fields["symbol"],
            lines=Lines.parse(fields["lines"]),
            contains=tuple(map(str, fields["contains"])),
            declared_in=path,
            declared_at=line,
        )

    def _fault(self, name: str, fields: dict[str, Any]) -> str | None:
        if first := self.anchors.get(name):
            return f"already declared at {first.declared_in}:{first.declared_at}"
        for field, kind in _FIELDS.items():
            if not isinstance(fields.get(field), kind) or not fields[field]:
                return f"`{field}` must be a non-empty {'list' if kind is list else 'string'}"
        if unknown := sorted(fields.keys() - _FIELDS.keys()):
            return f"unknown field `{unknown[0]}`"
        if fields["upstream"] not in self.pins:
            return (
                f"unknown upstream `{fields['upstream']}`; {UPSTREAMS} has {', '.join(self.pins)}"
            )
        if PurePath(fields["path"]).suffix not in GRAMMARS:
            return f"`path` must end in one of {', '.join(GRAMMARS)}"
        bounds = re.fullmatch(r"([1-9]\d*)-(\d+)", fields["lines"])
        if not bounds or int(bounds[1]) > int(bounds[2]):
            return '`lines` must be an ascending range, such as "12-30"'
        return None
