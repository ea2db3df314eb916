"""A golden counts only if the pinned upstream wrote it."""

import json
import struct
from pathlib import Path

import pytest
import tomllib

GOLDENS = sorted(Path("tests/goldens").glob("*.safetensors"))
UPSTREAMS = tomllib.loads(Path("specs/upstreams.toml").read_text())
LOCK = json.loads(Path("specs/anchors.lock.json").read_text())


def provenance(path):
    content = path.read_bytes()
    (size,) = struct.unpack_from("<Q", content)
    return json.loads(json.loads(content[8 : 8 + size])["__metadata__"]["provenance"])


def test_every_upstream_has_goldens():
    assert {provenance(path)["upstream"] for path in GOLDENS} == UPSTREAMS.keys()


@pytest.mark.parametrize("path", GOLDENS, ids=lambda path: path.stem)
def test_written_at_the_pin(path):
    origin = provenance(path)
    assert origin["pin"] == UPSTREAMS[origin["upstream"]]["pin"]


@pytest.mark.parametrize("path", [p for p in GOLDENS if p.name.startswith("vllm-")], ids=str)
def test_vllm_ran_the_files_that_the_anchors_cite_on_a_gpu(path):
    origin = provenance(path)
    locked = {entry["path"]: entry["blob"] for entry in LOCK.values()}
    shared = locked.keys() & origin["blobs"].keys()
    assert shared
    assert {file: origin["blobs"][file] for file in shared} == {f: locked[f] for f in shared}
    assert "NVIDIA" in origin["device"]
