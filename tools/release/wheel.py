"""Writes the wheel, with the metadata of pyproject.toml. No time or order of inputs shows in it."""

import base64
import hashlib
import stat
import zipfile
from pathlib import Path
from typing import Any

import tomllib

# The binding uses no Python ABI, and the toolchain's glibc is 2.28.
_TAG = "py3-none-manylinux_2_28_x86_64"
_WHEEL = f"Wheel-Version: 1.0\nGenerator: kvfold\nRoot-Is-Purelib: false\nTag: {_TAG}\n"


def _metadata(project: dict[str, Any], version: str, readme: str) -> str:
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", project["name"]),
        ("Version", version),
        ("Summary", project["description"]),
        ("Description-Content-Type", "text/markdown"),
        ("License-Expression", project["license"]),
        *(("License-File", name) for name in project["license-files"]),
        ("Requires-Python", project["requires-python"]),
        *(("Requires-Dist", requirement) for requirement in project["dependencies"]),
    ]
    for extra, requirements in project["optional-dependencies"].items():
        fields.append(("Provides-Extra", extra))
        fields += [("Requires-Dist", f'{each}; extra == "{extra}"') for each in requirements]
    return "".join(f"{name}: {value}\n" for name, value in fields) + "\n" + readme


def _entry_points(project: dict[str, Any]) -> str:
    return "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in project["entry-points"].items()
    )


def _record_line(path: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(data)}\n"


def write_wheel(folder: Path, version: str, contents: dict[str, bytes]) -> None:
    """`contents` holds the package, scripts/, pyproject.toml and the files that it names."""
    project = tomllib.loads(contents["pyproject.toml"].decode())["project"]
    stem = f"{project['name']}-{version}"
    info = f"{stem}.dist-info"

    files = {}
    for path, data in sorted(contents.items()):
        if path.startswith("scripts/"):
            files[f"{stem}.data/{path}"] = data
        elif path.startswith(f"{project['name']}/"):
            files[path] = data
    files |= {f"{info}/licenses/{name}": contents[name] for name in project["license-files"]}
    readme = contents[project["readme"]].decode()
    files[f"{info}/METADATA"] = _metadata(project, version, readme).encode()
    files[f"{info}/entry_points.txt"] = _entry_points(project).encode()
    files[f"{info}/WHEEL"] = _WHEEL.encode()
    record = "".join(_record_line(path, data) for path, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    with zipfile.ZipFile(folder / f"{stem}-{_TAG}.whl", "w") as wheel:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)
            mode = 0o755 if data.startswith(b"\x7fELF") else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
