"""A receipt records that one target passed, on what, and from which sources."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tools.anchor_lint.blobs import blob_id
from tools.anchor_lint.syntax import GRAMMARS, digest, parse

RECEIPTS = "specs/receipts"
VLLM_RECEIPTS = f"{RECEIPTS}/vllm"

_T = TypeVar("_T")


def _words(root: Path, name: str) -> Iterator[str]:
    content = (root / name).read_bytes()
    yield name
    if Path(name).suffix in GRAMMARS:
        yield from (token.text for token in parse(name, content).tokens)
    else:
        yield blob_id(content)


@dataclass(frozen=True)
class Sources:
    digest: str  # Of tokens, so comments and formatting do not count.
    files: list[str]

    @staticmethod
    def of(root: Path, files: list[str]) -> "Sources":
        return Sources(digest(word for name in files for word in _words(root, name)), files)

    def unchanged(self, root: Path) -> bool:
        present = all((root / name).is_file() for name in self.files)
        return present and Sources.of(root, self.files) == self


@dataclass(frozen=True)
class Result:
    architecture: str
    device: str | None  # None when the code was only compiled.
    passed: int  # Tests, or audited kernels.
    skipped: int = 0
    # For each operation, the key/value pairs that passing tests ran, with spaces between.
    formats: dict[str, str] = field(default_factory=dict)


class _Written:
    def write(self: Any, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")


@dataclass(frozen=True)
class Receipt(_Written):
    target: str
    backend: str
    results: list[Result]
    sources: Sources


@dataclass(frozen=True)
class VllmReceipt(_Written):
    """Its sources are the plugin's alone, since the kernels have receipts of their own."""

    version: str
    backend: str
    device: str
    passed: int
    features: dict[str, str]  # Each one's level.
    sources: Sources


def _read(folder: Path, build: Callable[..., _T]) -> list[_T]:
    receipts = []
    for path in sorted(folder.glob("*.json")):
        try:
            fields = json.loads(path.read_text())
            receipts.append(build(**fields | {"sources": Sources(**fields["sources"])}))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path}:1: damaged; delete or refresh it ({error!r})") from error
    return receipts


def read_receipts(root: Path) -> list[Receipt]:
    def build(results: list[dict[str, Any]], **fields: Any) -> Receipt:
        return Receipt(results=[Result(**result) for result in results], **fields)

    return _read(root / RECEIPTS, build)


def read_vllm_receipts(root: Path) -> list[VllmReceipt]:
    return _read(root / VLLM_RECEIPTS, VllmReceipt)
