"""The wheel, installed by pip into a clean virtual environment."""

import json
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

from tests.release.programs import assert_needs_only_glibc_2_28, run

(WHEEL,) = Path("wheel").absolute().iterdir()
VERSION = WHEEL.name.split("-")[1]

NUMPY_PROGRAM = """
import importlib.util, kvfold, numpy as np

assert importlib.util.find_spec("torch") is None
cache = kvfold.PagedCache("turboquant_k8v4", num_pages=1, page_size=16, num_kv_heads=1, head_dim=64)
k = 20 * np.eye(3, 64, dtype=np.float32)[:, None]
v = np.ones_like(k) * np.float32([1, 2, 3])[:, None, None]
cache.store(k, v, np.arange(3))
print(cache.attend(k[1:2], np.int32([[0]]), np.int32([3])).mean())
"""


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder, "install", "--no-compile", WHEEL)
    return folder


def test_numpy_is_enough(venv):
    assert float(run(venv / "bin/python", "-c", NUMPY_PROGRAM, cwd=venv)) == pytest.approx(2, 1e-3)


def test_the_command_runs(venv):
    report = run(venv / "bin/kvfold", "eval", "--format=turboquant_k8v4", "--json", cwd=venv)
    assert "turboquant_k8v4" in json.dumps(json.loads(report))


def test_the_binaries_keep_the_promise_of_the_tag(venv):
    assert WHEEL.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    (binding,) = venv.glob("lib/*/site-packages/kvfold/_native.so")
    assert_needs_only_glibc_2_28(binding)
    assert_needs_only_glibc_2_28(venv / "bin/kvfold")


def test_it_has_its_types_licences_extras_and_plugin():
    info = zipfile.Path(WHEEL, f"kvfold-{VERSION}.dist-info/")
    metadata = message_from_bytes((info / "METADATA").read_bytes())
    assert zipfile.Path(WHEEL, "kvfold/py.typed").exists()
    assert metadata.get_all("Provides-Extra") == ["torch", "transformers", "vllm"]
    assert {file.name for file in (info / "licenses").iterdir()} == {"LICENSE", "NOTICE"}
    entry_points = (info / "entry_points.txt").read_text()
    assert "[vllm.general_plugins]\nkvfold = kvfold.vllm:register\n" in entry_points
