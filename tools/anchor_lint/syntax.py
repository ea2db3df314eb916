"""The definitions, tokens and comments of a C, C++, CUDA or Python file."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

import tree_sitter_c
import tree_sitter_cpp
import tree_sitter_cuda
import tree_sitter_python
from tree_sitter import Language, Node, Parser

GRAMMARS = {
    ".c": tree_sitter_c,
    ".cc": tree_sitter_cpp,
    ".cpp": tree_sitter_cpp,
    ".hpp": tree_sitter_cpp,
    ".h": tree_sitter_cuda,
    ".cu": tree_sitter_cuda,
    ".cuh": tree_sitter_cuda,
    ".py": tree_sitter_python,
}

_STRINGS = {"string", "string_literal", "raw_string_literal", "char_literal"}
_TYPES = {"struct_specifier", "class_specifier", "union_specifier", "enum_specifier"}
_NAMED = {"class_definition", "alias_declaration", "preproc_def", "preproc_function_def"}
_DECLARED = {"function_definition", "type_definition", "declaration", "field_declaration"}
_WRAPPERS = {"template_declaration", "decorated_definition"}
_TEST_MACROS = {"TEST", "TEST_F", "TEST_P", "TYPED_TEST"}
# The parser leaves a macro's body as one piece of text.
_MACRO_TOKEN = re.compile(r'//.*|/\*[\s\S]*?\*/|("(?:\\.|[^"\\])*"|\w+|[^\s\\])')


class Lines(NamedTuple):
    first: int
    last: int

    @staticmethod
    def parse(text: str) -> "Lines":
        first, _, last = text.partition("-")
        return Lines(int(first), int(last or first))

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"

    def covers(self, other: "Lines") -> bool:
        return self.first <= other.first and other.last <= self.last

    def overlaps(self, other: "Lines") -> bool:
        return self.first <= other.last and other.first <= self.last


class Token(NamedTuple):
    text: str
    line: int


@dataclass(frozen=True)
class Definition:
    name: str  # With its class and template arguments, but no namespace.
    lines: Lines


def squeeze(text: str) -> str:
    return "".join(text.split())


def digest(words: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:16]


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _lines(node: Node) -> Lines:
    (first, _), (last, column) = node.start_point, node.end_point
    # A preprocessor directive ends after its newline.
    return Lines(first + 1, last + 1 if column else last)


def _is_comment(node: Node) -> bool:
    if node.type == "expression_statement":
        return [child.type for child in node.children] == ["string"]  # A docstring.
    return node.type == "comment"


def _declared_name(node: Node) -> str | None:
    inner = node.child_by_field_name("declarator")
    if inner is None:
        return None
    while inner.type.endswith("declarator") and inner.named_children:
        parameters = inner.child_by_field_name("parameters")
        inner = inner.child_by_field_name("declarator") or inner.named_children[0]
        if parameters is not None and _text(inner) in _TEST_MACROS:
            return ".".join(map(_text, parameters.named_children))
    # The parser takes the return type that follows an unknown macro for a scope.
    return re.sub(r"^[\w:]+\s+(?=[\w*&])[*&\s]*", "", " ".join(_text(inner).split()))


def _name(node: Node) -> str | None:
    if node.type == "assignment":
        return _text(node.children[0])
    name = node.child_by_field_name("name")
    if node.type in _TYPES and node.child_by_field_name("body") is None:
        return None
    if name is not None and node.type in _TYPES | _NAMED | {"function_definition"}:
        return _text(name)
    return _declared_name(node) if node.type in _DECLARED else None


class Source:
    def __init__(self, path: str, content: bytes) -> None:
        grammar = GRAMMARS[PurePath(path).suffix]
        self._content = content
        self._separator = "." if grammar is tree_sitter_python else "::"
        self._root = Parser(Language(grammar.language())).parse(content).root_node

    @functools.cached_property
    def definitions(self) -> list[Definition]:
        return list(self._definitions(self._root, ""))

    def _definitions(self, parent: Node, scope: str) -> Iterator[Definition]:
        for node in parent.named_children:
            name = _name(node)
            if name is not None:
                outer = parent if parent.type in _WRAPPERS else node
                yield Definition(scope + name, _lines(outer))
            if node.type != "function_definition":
                opens_scope = name is not None and node.type in _TYPES | {"class_definition"}
                inner = f"{scope}{name}{self._separator}" if opens_scope else scope
                yield from self._definitions(node, inner)

    def find(self, symbol: str) -> list[Definition]:
        return [found for found in self.definitions if squeeze(found.name) == squeeze(symbol)]

    def _leaves(self) -> Iterator[Node]:
        """In order. A Python block is also yielded before its contents."""
        stack = self._root.children[::-1]
        while stack:
            node = stack.pop()
            whole = node.child_count == 0 or node.type in _STRINGS or _is_comment(node)
            if whole or node.type == "block":
                yield node
            if not whole:
                stack += reversed(node.children)

    @functools.cached_property
    def tokens(self) -> list[Token]:
        """What is left without comments and spacing."""
        tokens: list[Token] = []
        for node in self._leaves():
            line = _lines(node).first
            if node.type == "block":
                # Indentation has meaning: a block's length stands for it.
                statements = [child for child in node.named_children if not _is_comment(child)]
                tokens += [Token(f"<{len(statements)}>", tokens[-1].line)]
            elif node.type == "preproc_arg":
                tokens += [Token(word, line) for word in _MACRO_TOKEN.findall(_text(node)) if word]
            elif not _is_comment(node) and _text(node).strip(" \\\r\n"):
                tokens.append(Token(_text(node), line))
        return tokens

    def tokens_in(self, lines: Lines) -> list[Token]:
        return [token for token in self.tokens if lines.first <= token.line <= lines.last]

    def comment_spans(self) -> list[range]:
        """In bytes."""
        return [
            range(node.start_byte, node.end_byte) for node in self._leaves() if _is_comment(node)
        ]

    def describe(self, lines: Lines) -> str:
        """Says what is really at some lines, for a message."""
        touched = [found for found in self.definitions if found.lines.overlaps(lines)]
        holders = [found for found in touched if found.lines.covers(lines)]
        named = [f"`{found.name}` ({found.lines})" for found in holders[-1:] or touched[:4]]
        if named:
            return " and ".join(named)
        text = self._content.decode(errors="replace").split("\n")[lines.first - 1 : lines.last]
        shown = [f"`{squeezed}`" for line in text if (squeezed := " ".join(line.split()))]
        return f"no definition, only {', '.join(shown[:3])}" if shown else "nothing"


@functools.cache
def parse(path: str, content: bytes) -> Source:
    return Source(path, content)
