"""The action of the release rule: KIND HEADER FOLDER PATH_INSIDE=FILE..."""

import re
import sys
from pathlib import Path

from tools.release.archive import write_archive
from tools.release.wheel import write_wheel


def main(kind: str, header: str, folder: str, *entries: str) -> None:
    (version,) = re.findall(r'#define KVFOLD_VERSION "(.+)"', Path(header).read_text())
    pairs = (entry.split("=") for entry in entries)
    contents = {path: Path(file).read_bytes() for path, file in pairs}
    {"archive": write_archive, "wheel": write_wheel}[kind](Path(folder), version, contents)


if __name__ == "__main__":
    main(*sys.argv[1:])
