import re
import subprocess
import sys

import pytest

from tools.sweep.rankings import by_growth
from tools.sweep.targets import target_us, work_of


def sweep(*words):
    command = [sys.executable, "-m", "tools.sweep", "--kvfold=./kvfold", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("op", "size", "floor", "teraflop_us", "slot_bytes", "work", "target"),
    [
        ("attend", "32x8k", 131, 0, 196, "decode", 143),
        ("attend", "1x8k+31x1k-2k", 91, 0, 134, "decode", 106),
        ("attend", "32x8k", 70, 0, 102, "decode", 95),
        ("attend", "32x8k:4", 91, 0, 134, "drafts", 149),
        ("attend", "1x32k:2k+3x1k", 12, 1.1e6, 134, "prefill", 2005),
        ("store", "8k", 15, 0, 134, "store", 20),
        ("store", "64", 1.6, 0, 134, "store", 3),
    ],
)
def test_targets(op, size, floor, teraflop_us, slot_bytes, work, target):
    row = {"size": size, "floor_us": floor, "time_us": 100, "tflops": teraflop_us / 100}
    assert work_of(op, row) == work
    assert round(target_us(work, row, slot_bytes)) == target


def test_a_seed_gives_the_same_cases_and_they_cover_the_options():
    cases = sweep("--list", "--count=500").stdout
    assert cases.startswith(sweep("--list", "--count=20").stdout)
    assert not cases.startswith(sweep("--list", "--count=20", "--seed=1").stdout)
    for word in ("phi-2", ":local", "256x", "+", "store", "separate", "--window", "--portable"):
        assert word in cases


def test_a_ranking_can_be_run_again_and_a_failure_is_reported(tmp_path):
    cases = tmp_path / "cases"
    cases.write_text("-s 1x16,1x16:8\n--op store --tokens 2\n-s 0x1\n")
    options = ("--cases", cases, "--device=cpu", "--shape=4/2/64", "--format=fp8", "--seconds=0")
    first = sweep(*options, "--before=./kvfold")
    ranked = [line.split("#")[1].split() for line in first.stdout.splitlines() if line[0] == "-"]
    assert first.returncode == 1 and 'the batch is "0"' in first.stderr
    assert len(ranked) == 3 and all("was" in words for words in ranked)
    assert ranked == sorted(ranked, key=lambda words: -float(words[0]))
    cases.write_text(first.stdout)
    assert sweep(*options).returncode == 0


def test_growth_pairs_each_size_with_ten_times_its_context(tmp_path):
    for line in sweep("--list", "--growth", "--count=50").stdout.splitlines():
        usual, longer = (re.findall(r"x(\d+)", size) for size in line.split()[5].split(","))
        assert [10 * int(context) for context in usual] == list(map(int, longer))
    cases = tmp_path / "cases"
    cases.write_text("-s 1x16,1x160\n-s 1x16,1x160 --window 8\n")
    ranking = sweep("--growth", "--cases", cases, "--device=cpu", "-f", "fp8", "--seconds=0").stdout
    works = [line.split("#")[1].split()[1] for line in ranking.splitlines() if line[0] == "-"]
    assert sorted(works) == ["1.00", "10.00"]


@pytest.mark.parametrize(("time", "workspace", "ratio"), [(9, 0, 1), (30, 0, 3), (9, 1000, 2)])
def test_growth_counts_the_worse_of_time_and_memory(time, workspace, ratio):
    row = {"options": "-", "work": "decode", "shape": "", "kernel": ""}
    usual = row | {"time_us": 1, "tflops": 1, "bytes": 100, "workspace_bytes": 0}
    longer = row | {
        "time_us": time,
        "tflops": 10 / time,
        "bytes": 1000,
        "workspace_bytes": workspace,
    }
    assert f"worst {ratio:.2f}" in list(by_growth([usual, longer]))[-1]
