"""The files that the lint reads, the problems that it finds and the edits that mend them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tools.anchor_lint.syntax import GRAMMARS, parse

_FOLDERS = (".agents", "docs", "include", "python", "specs", "src", "tests", "tools")
_SUFFIXES = {*GRAMMARS, ".md", ".bazel", ".bzl", ".sh", ".toml"}
_FENCED = re.compile(rb"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Edit:
    path: str
    start: int  # In bytes.
    end: int | None  # None is the end of the file.
    text: str


@dataclass(frozen=True)
class Problem:
    path: str
    line: int
    message: str
    fix: Edit | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.message}" + (" [--fix]" if self.fix else "")


@dataclass(frozen=True)
class Mention:
    """A match in Markdown prose or in a comment."""

    path: str
    match: re.Match[bytes]

    def __getitem__(self, group: str | int) -> str:
        return (self.match[group] or b"").decode()

    def problem(self, message: str, replacement: str | None = None) -> Problem:
        line = self.match.string.count(b"\n", 0, self.match.start()) + 1
        fix = None if replacement is None else Edit(self.path, *self.match.span(), replacement)
        return Problem(self.path, line, message, fix)


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root
        found = [*root.glob("*.md"), *(f for name in _FOLDERS for f in (root / name).rglob("*"))]
        self.files = {
            file.relative_to(root).as_posix(): file.read_bytes()
            for file in sorted(found)
            if file.suffix in _SUFFIXES and file.is_file()
        }

    def mentions(self, pattern: re.Pattern[bytes]) -> Iterator[Mention]:
        """Skips string literals and fenced blocks, which hold fixtures and examples."""
        for path, content in self.files.items():
            matches = list(pattern.finditer(content))
            if matches and Path(path).suffix in GRAMMARS:
                comments = parse(path, content).comment_spans()
                matches = [m for m in matches if any(m.start() in span for span in comments)]
            elif path.endswith(".md"):
                fences = [range(*fence.span()) for fence in _FENCED.finditer(content)]
                matches = [m for m in matches if not any(m.start() in span for span in fences)]
            yield from (Mention(path, match) for match in matches)


def apply_edits(root: Path, edits: Iterable[Edit]) -> None:
    # From the end of each file, so that earlier offsets stay true.
    for edit in sorted(set(edits), key=lambda edit: -edit.start):
        file = root / edit.path
        content = bytearray(file.read_bytes() if file.exists() else b"")
        content[edit.start : edit.end] = edit.text.encode()
        file.write_bytes(content)
