import os
import subprocess
from pathlib import Path

import pytest

from tools.gpu_bundle.gpu_bundle import Bundle

SAMPLE = Path("tools/gpu_bundle/sample_tests").resolve()
PASSING = ["--", "--gtest_filter=*.ReadsData"]


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def bundle(tmp_path):
    """A bundle made from an output tree like Bazel's, whose files are symbolic links."""
    data = tmp_path / "data.bin"
    data.write_text("golden")
    bazel_bin = tmp_path / "bin"
    for name, target in {
        "kvfold": SAMPLE,
        "tests/a_test": SAMPLE,
        "tests/a_test.runfiles/kvfold/tests/a_test": SAMPLE,
        "tests/a_test.runfiles/kvfold/goldens/data.bin": data,
    }.items():
        (bazel_bin / name).parent.mkdir(parents=True, exist_ok=True)
        (bazel_bin / name).symlink_to(target)
    bundle = Bundle(tmp_path / "bundle")
    bundle.add("default", "//:kvfold", bazel_bin)
    for build in ["default", "sm80_ptx"]:
        bundle.add(build, "//tests:a_test", bazel_bin)
    return bundle.root


@pytest.fixture
def bundle_with_gpu(bundle):
    write_script(bundle / "bin/require_gpu", """echo '{"name": "Fake"}'""")
    return bundle


def run(bundle, *args):
    env = {"PATH": f"{bundle.parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [bundle / "run", *args], cwd=bundle.parent, env=env, capture_output=True, text=True
    )


def summary(bundle):
    lines = (bundle.parent / "results/summary.txt").read_text().splitlines()
    return [line.rpartition(" ")[0] for line in lines]


def test_holds_real_stripped_files(bundle):
    files = [file for file in bundle.rglob("*") if not file.is_dir()]
    assert not any(file.is_symlink() for file in files)
    assert sorted(str(file.relative_to(bundle)) for file in files) == [
        "bin/guard",
        "bin/require_gpu",
        "default/kvfold",
        "default/tests/a_test",
        "run",
        "runfiles/kvfold/goldens/data.bin",
        "sm80_ptx/tests/a_test",
        "tests.txt",
    ]
    assert (bundle / "default/kvfold").stat().st_size < SAMPLE.stat().st_size


def test_programs_need_only_glibc(bundle):
    readelf = os.environ["STRIP"].removesuffix("strip") + "readelf"
    dynamic = subprocess.check_output([readelf, "-d", bundle / "bin/require_gpu"], text=True)
    assert "libc.so.6" in dynamic
    for unwanted in ["RPATH", "RUNPATH", "libstdc++", "libgcc", "libcuda"]:
        assert unwanted not in dynamic


def test_replaces_an_earlier_bundle_but_no_other_folder(bundle):
    Bundle(bundle)
    assert not (bundle / "default").exists()
    with pytest.raises(FileExistsError):
        Bundle(bundle.parent)


def test_fails_without_a_gpu(bundle):
    result = run(bundle, *PASSING)
    assert result.returncode == 1
    assert "GPU tests need an NVIDIA GPU" in result.stderr


def test_runs_both_builds_and_keeps_their_reports(bundle_with_gpu):
    assert run(bundle_with_gpu, *PASSING).returncode == 0
    assert summary(bundle_with_gpu) == [
        "PASSED plain default/tests/a_test",
        "PASSED plain sm80_ptx/tests/a_test",
    ]
    results = bundle_with_gpu.parent / "results"
    assert "Fake" in (results / "device.json").read_text()
    assert 'name="ReadsData"' in (results / "plain/sm80_ptx/tests/a_test.xml").read_text()


@pytest.mark.parametrize(
    ("tests", "message"),
    [("*.Fails", "1 FAILED TEST"), ("*.ReadsData:*.Skips", "was skipped"), ("None", "No test ran")],
)
def test_only_a_real_pass_passes(bundle_with_gpu, tests, message):
    result = run(bundle_with_gpu, "--only", "^default/", "--", f"--gtest_filter={tests}")
    assert result.returncode == 1
    assert message in result.stdout
    assert summary(bundle_with_gpu) == ["FAILED plain default/tests/a_test"]


def test_selecting_nothing_is_an_error(bundle_with_gpu):
    result = run(bundle_with_gpu, "--only", "absent")
    assert result.returncode == 2
    assert "matches 'absent'" in result.stderr


def test_sanitizer_finding_fails_a_passing_test(bundle_with_gpu):
    write_script(
        bundle_with_gpu.parent / "compute-sanitizer",
        'tool=$2 code=$4; shift 4; "$@"; [ "$tool" = memcheck ] || exit "$code"',
    )
    assert run(bundle_with_gpu, "--sanitize", "--only", "^default/", *PASSING).returncode == 1
    assert summary(bundle_with_gpu) == [
        "PASSED memcheck default/tests/a_test",
        "FAILED racecheck default/tests/a_test",
    ]
