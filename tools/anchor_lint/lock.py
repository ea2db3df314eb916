"""What each anchor pointed at when it was last checked against upstream."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

LOCK = "specs/anchors.lock.json"


@dataclass(frozen=True)
class Entry:
    declaration: str  # Anchor.digest
    pin: str
    path: str
    blob: str
    definition: str
    span: str
    lines: str
    token_count: int
    token_digest: str


def read_lock(root: Path) -> dict[str, Entry]:
    if not (root / LOCK).exists():
        return {}
    try:
        entries = json.loads((root / LOCK).read_text())
        return {name: Entry(**fields) for name, fields in entries.items()}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{LOCK}:1: damaged; restore it from Git ({error})") from error


def render_lock(entries: dict[str, Entry]) -> str:
    rows = (
        f'"{name}": {json.dumps(dataclasses.asdict(entries[name]))}' for name in sorted(entries)
    )
    return "{\n" + ",\n".join(rows) + "\n}\n"
