"""Writes the archive for C and C++ programs. No time, owner or order of inputs shows in it."""

import gzip
import io
import tarfile
from pathlib import Path


def write_archive(folder: Path, version: str, contents: dict[str, bytes]) -> None:
    top = f"kvfold-{version}"
    with (
        gzip.GzipFile(folder / f"{top}-linux-x86_64.tar.gz", "wb", mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for path, data in sorted(contents.items()):
            entry = tarfile.TarInfo(f"{top}/{path}")
            if data.startswith(b"\x7fELF"):
                entry.mode = 0o755
            else:
                data = data.replace(b"@VERSION@", version.encode())
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))

            if ".so." in path:  # The linker looks for it without the number.
                link = tarfile.TarInfo(entry.name.rpartition(".")[0])
                link.type, link.linkname = tarfile.SYMTYPE, Path(path).name
                archive.addfile(link)
