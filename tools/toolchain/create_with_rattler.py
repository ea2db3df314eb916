"""Creates a conda environment on a machine that has no micromamba: SPECS_FILE PREFIX."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def create(specs_file: Path, prefix: Path) -> None:
    lines = specs_file.read_text().splitlines()
    specs = [line for line in lines if line and not line.startswith("#")]
    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2])))
    # rattler's threads can still call into Python, which aborts if it is shutting down by then.
    os._exit(0)
