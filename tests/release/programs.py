"""Runs programs as a user would, and inspects the binaries that ship."""

import os
import re
import subprocess

GCC_PREFIX = os.environ["GCC_PREFIX"]
GLIBC = {"ld-linux-x86-64", "libc", "libdl", "libm", "libpthread", "librt"}


def run(*command, cwd=None, **variables):
    """Returns its output. It sees none of Bazel's Python paths."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    result = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def dynamic_entries(binary, tag):
    return re.findall(rf"\({tag}\).*\[(.*)\]", run(GCC_PREFIX + "readelf", "--dynamic", binary))


def assert_needs_only_glibc_2_28(binary):
    assert {name.split(".")[0] for name in dynamic_entries(binary, "NEEDED")} <= GLIBC
    assert not dynamic_entries(binary, "R(?:UN)?PATH")
    minors = re.findall(r"GLIBC_2\.(\d+)", run(GCC_PREFIX + "readelf", "--version-info", binary))
    assert max(map(int, minors)) <= 28
