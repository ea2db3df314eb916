"""The PEP 517 backend: has Bazel build the wheel.

Bazel's flags go in the setting `bazel`, as in `pip install --config-settings bazel=--config=fat`.
"""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path


class UnsupportedOperation(Exception):
    """PEP 517's way to say that there is no source distribution."""


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    raise UnsupportedOperation("kvfold has no source distribution: build a wheel from its Git tree")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str | list[str]] | None = None,
    metadata_directory: str | None = None,
) -> str:
    setting = (config_settings or {}).get("bazel", "")
    flags = shlex.split(setting if isinstance(setting, str) else " ".join(setting))
    # pip builds in a throwaway checkout, so Bazel must leave no server and no outputs behind.
    with tempfile.TemporaryDirectory() as scratch:
        bazel = ["tools/bazel", "--batch", f"--output_base={scratch}/output"]
        links = ["--experimental_convenience_symlinks=normal", f"--symlink_prefix={scratch}/"]
        subprocess.run([*bazel, "build", *flags, *links, "//:wheel"], check=True)
        (wheel,) = Path(scratch, "bin/wheel").iterdir()
        shutil.copyfile(wheel, Path(wheel_directory, wheel.name))
    return wheel.name
