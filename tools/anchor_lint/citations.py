"""Checks every mention of a file and line, upstream's or ours."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from tools.anchor_lint.declarations import Anchor
from tools.anchor_lint.project import Mention, Problem, Project
from tools.anchor_lint.syntax import GRAMMARS, Definition, Lines, parse
from tools.anchor_lint.upstream import Tree

_FILE = rf"[\w./+-]+(?:{'|'.join(map(re.escape, GRAMMARS))})"
# A label, a location, or a label and then its location.
_MENTION = re.compile(
    rf"\b(?P<kind>oracle|code)\[(?P<name>[^\]\n]+)\]"
    rf"(?:: (?P<file>{_FILE})(?::(?P<lines>\d+(?:-\d+)?))?(?!\w))?"
    rf"|(?<![\w./+-])(?P<raw>{_FILE})(?::|#L)\d+(?:-L?\d+)?".encode()
)


def check_citations(
    project: Project, anchors: Mapping[str, Anchor], trees: Mapping[str, Tree]
) -> Iterator[Problem]:
    specified = set()
    for mention in project.mentions(_MENTION):
        if mention["kind"] == "oracle":
            yield from _check_oracle(mention, anchors, trees)
            if mention.path.startswith("specs/"):
                specified.add(mention["name"])
        elif mention["kind"] == "code":
            yield from _check_code(mention, project)
        else:
            ours = any(PurePath(path).match(mention["raw"]) for path in project.files)
            form = "code[Symbol]" if ours else "oracle[id], declared in specs/anchors/"
            yield mention.problem(f"nothing checks the raw reference {mention[0]}; use {form}")
    for anchor in anchors.values():
        if anchor.id not in specified:
            yield anchor.problem("unused: no spec cites it")


def _check_oracle(
    mention: Mention, anchors: Mapping[str, Anchor], trees: Mapping[str, Tree]
) -> Iterator[Problem]:
    anchor = anchors.get(mention["name"])
    if anchor is None:
        close = difflib.get_close_matches(mention["name"], anchors, n=1)
        hint = f"; did you mean `{close[0]}`?" if close else ""
        yield mention.problem(f"unknown anchor `{mention['name']}`{hint}")
        return
    right = f"oracle[{anchor.id}]: {anchor.location}"
    if mention[0] == right:
        return
    cited = f"{mention['file']}:{mention['lines']}" if mention["lines"] else "no lines"
    tree = trees.get(anchor.upstream)
    same_file = mention["lines"] and mention["file"] == PurePath(anchor.path).name
    if same_file and tree and tree.blob(anchor.path):
        cited += f", which holds {tree.source(anchor.path).describe(Lines.parse(mention['lines']))}"
    message = f"{anchor.id} cites {cited}; `{anchor.symbol}` is anchored at {anchor.location}"
    yield mention.problem(message, right)


def _definitions(project: Project, path: str, symbol: str) -> list[tuple[str, Definition]]:
    content = project.files.get(path, b"")
    # Parsing only the files that hold the name keeps a search of the whole project quick.
    words = re.findall(rb"\w+", symbol.encode())
    if PurePath(path).suffix not in GRAMMARS or not all(word in content for word in words):
        return []
    return [(path, found) for found in parse(path, content).find(symbol)]


def _check_code(mention: Mention, project: Project) -> Iterator[Problem]:
    symbol, file = mention["name"], mention["file"]
    places = _definitions(project, file, symbol) or [
        place for path in project.files for place in _definitions(project, path, symbol)
    ]
    locations = [f"{path}:{found.lines}" for path, found in places]
    if f"{file}:{mention['lines']}" in locations:
        return
    message = f"`{symbol}` is at {' and '.join(locations)}" if places else f"no file has `{symbol}`"
    if mention["lines"] and file in project.files:
        lines = Lines.parse(mention["lines"])
        message += f"; {file}:{lines} holds {parse(file, project.files[file]).describe(lines)}"
    # With several candidates, only the author knows which was meant.
    yield mention.problem(message, f"code[{symbol}]: {locations[0]}" if len(places) == 1 else None)
