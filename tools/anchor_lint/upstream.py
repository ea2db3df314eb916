"""Finds anchors in an upstream source tree."""

import subprocess
from itertools import pairwise
from pathlib import Path, PurePath

from tools.anchor_lint.blobs import blob_id
from tools.anchor_lint.declarations import Anchor
from tools.anchor_lint.lock import Entry
from tools.anchor_lint.syntax import Definition, Lines, Source, Token, digest, parse, squeeze


class WrongAnchorError(Exception):
    """The message says what is really there."""


class Tree:
    """A Git checkout or an unpacked release."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise ValueError(f"{root} is not a directory")
        self.root = root

    def commit(self) -> str | None:
        """None for a release, which does not say."""
        if not (self.root / ".git").exists():
            return None
        return subprocess.check_output(["git", "-C", self.root, "rev-parse", "HEAD"], text=True)[
            :40
        ]

    def blob(self, path: str) -> str | None:
        file = self.root / path
        return blob_id(file.read_bytes()) if file.is_file() else None

    def source(self, path: str) -> Source:
        if not (self.root / path).is_file():
            namesakes = sorted(self.root.rglob(PurePath(path).name))
            hints = "".join(f"; there is {file.relative_to(self.root)}" for file in namesakes[:3])
            raise WrongAnchorError(f"{path} is not in {self.root}{hints}")
        return parse(path, (self.root / path).read_bytes())

    def definitions(self, anchor: Anchor) -> list[Definition]:
        source = self.source(anchor.path)
        if found := source.find(anchor.symbol):
            return found
        raise WrongAnchorError(
            f"{anchor.path} does not define `{anchor.symbol}`; "
            f"lines {anchor.lines} hold {source.describe(anchor.lines)}"
        )

    def resolve(self, anchor: Anchor) -> Entry:
        source, definitions = self.source(anchor.path), self.definitions(anchor)
        holder = next((found for found in definitions if found.lines.covers(anchor.lines)), None)
        if holder is None:
            raise WrongAnchorError(
                f"{anchor.location} holds {source.describe(anchor.lines)}; "
                f"`{anchor.symbol}` is at {' and '.join(str(found.lines) for found in definitions)}"
            )
        words = [token.text for token in source.tokens_in(anchor.lines)]
        code = squeeze("".join(words))
        if missing := [word for word in anchor.contains if squeeze(word) not in code]:
            raise WrongAnchorError(f"the code at {anchor.location} does not contain `{missing[0]}`")
        return Entry(
            declaration=anchor.digest,
            pin=anchor.pin,
            path=anchor.path,
            blob=str(self.blob(anchor.path)),
            definition=holder.name,
            span=str(holder.lines),
            lines=str(anchor.lines),
            token_count=len(words),
            token_digest=digest(words),
        )

    def relocate(self, anchor: Anchor, locked: Entry) -> Lines | None:
        """Where the locked tokens are now, or None if they have changed."""
        source = self.source(anchor.path)

        def is_locked(tokens: list[Token]) -> bool:
            return digest(token.text for token in tokens) == locked.token_digest

        for definition in self.definitions(anchor):
            if definition.lines.covers(anchor.lines) and is_locked(source.tokens_in(anchor.lines)):
                return anchor.lines
            tokens = source.tokens_in(definition.lines)
            if is_locked(tokens):
                return definition.lines
            breaks = (i for i, (a, b) in enumerate(pairwise(tokens), 1) if a.line != b.line)
            for start in (0, *breaks):
                run = tokens[start : start + locked.token_count]
                if is_locked(run):
                    return Lines(run[0].line, run[-1].line)
        return None
