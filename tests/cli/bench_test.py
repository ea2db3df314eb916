import json

import pytest

from tests.cli.command import refusal, report, run

BENCH = ("bench", "--device", "cpu", "--seconds", 0)
SMALL = (*BENCH, "--shape", "4/2/64", "--format", "turboquant_k8v4")
TOKEN_BYTES = 2 * 100
PAIR_FLOPS = 4 * 4 * 64


def rows(*words):
    return report(*words)["rows"]


def visible_pairs(row):
    return round(row["tflops"] * row["time_us"] * 1e6 / PAIR_FLOPS)


def test_ratios_come_from_the_same_run():
    packed, plain = rows(*SMALL, "--format", "bf16", "--batch", 2, "--context", 40)
    assert (packed["size"], packed["bytes"]) == ("2x40", 80 * TOKEN_BYTES)
    assert packed["speedup_over_bf16"] == pytest.approx(plain["time_us"] / packed["time_us"])
    assert packed["share_of_floor"] == pytest.approx(packed["floor_us"] / packed["time_us"])
    assert packed["output_ok"] and packed["kernel"].startswith("cpu")


def test_every_combination_of_lists_is_a_row():
    layouts = ["head-major", "token-major", "separate"]
    lists = ("--page-size", "7,unpaged", "--layout", ",".join(layouts), "--queries", "1,3")
    found = rows(*SMALL, *lists, "--size", "2x20", "--no-baseline")
    assert [(row["size"], row["page_size"], row["layout"]) for row in found] == [
        (size, page, layout)
        for size in ("2x20", "2x20:3")
        for page in ("7", "unpaged")
        for layout in layouts
    ]
    assert all(row["speedup_over_bf16"] is None for row in found)


def test_counts_only_what_is_visible():
    (causal,) = rows(*SMALL, "--size", "1x10:3")
    assert visible_pairs(causal) == 8 + 9 + 10
    options = ("--softcap", 30, "--sinks", "--alibi", "--exact-tail")
    (windowed,) = rows(*SMALL, "--size", "1x1m:3", "--window", 5, *options)
    assert (visible_pairs(windowed), windowed["bytes"]) == (15, 7 * TOKEN_BYTES)


def test_an_exact_window_is_counted_in_bf16():
    (row,) = rows(*SMALL, "--size", "1x100+1x5", "--exact-window", 20, "--key-balance")
    assert row["bytes"] == 80 * TOKEN_BYTES + 25 * 2 * (2 * 64 * 2)
    assert row["output_ok"]


def test_a_mixed_batch_is_compared_with_its_parts():
    mixed, *parts = rows(*SMALL, "--size", "3x10-50+1x30:4,3x10-50,1x30:4", "--no-baseline")
    assert mixed["bytes"] == sum(part["bytes"] for part in parts)
    assert 30 < parts[0]["bytes"] / TOKEN_BYTES < 150
    total = sum(part["time_us"] for part in parts)
    assert mixed["time_over_parts"] == pytest.approx(mixed["time_us"] / total)


def test_a_model_brings_each_kind_of_layer():
    local, full = rows(
        *BENCH, "-m", "openai/GPT-OSS-20B", "-f", "turbo2", "-s", "1x130", "--no-baseline"
    )
    assert (local["model"], full["model"]) == ("gpt-oss-20b:local", "gpt-oss-20b:global")
    assert (local["bytes"], full["bytes"]) == (128 * 8 * 68, 130 * 8 * 68)


def test_store_counts_input_and_output():
    (row,) = rows(*SMALL, "--op", "store", "--tokens", 20)
    assert row["bytes"] == 20 * (2 * 256 + TOKEN_BYTES)
    assert row["output_ok"] and row["floor_us"] > 0


def test_rotates_through_enough_bytes_or_says_so():
    (row,) = rows(*SMALL, "--size", "1x16k", "--no-baseline")
    assert row["cold"] and row["copies"] * row["bytes"] > 250e6
    assert "* Rotates through too little data" in run(*SMALL, "--size", "1x16").stdout


def test_obeys_threads_and_portable():
    result = report(*SMALL, "--size", "1x16", "--threads", 1, "--portable")
    assert (result["threads"], result["portable"]) == (1, True)
    assert "AVX" not in result["rows"][0]["kernel"]


def test_a_case_that_cannot_fit_fails_alone():
    result = run(*SMALL, "--size", "64kx16m,1x16", "--json")
    printed = json.loads(result.stdout)
    assert result.returncode == 1
    assert "TiB of memory, but cpu has" in result.stderr
    assert (len(printed["errors"]), len(printed["rows"])) == (1, 1)


def test_each_line_of_a_file_replaces_options_and_fails_alone():
    lines = "\ufeff-s 1x16 -f q4_0  # A comment.\r\n\n--sise 1x8\r-s 8k\n--op store --tokens 3\n"
    result = run(*SMALL, "--no-baseline", "--json", "--cases", "-", input=lines)
    first, misspelt, wrong, last = map(json.loads, result.stdout.splitlines())
    assert first["options"] == "-s 1x16 -f q4_0"
    assert [row["format"] for row in first["rows"] + last["rows"]] == ["q4_0", "turboquant_k8v4"]
    assert "--sise" in misspelt["errors"][0] and "BATCHxCONTEXT" in wrong["errors"][0]
    assert result.returncode == 1 and "2 of the lines failed" in result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--size 8k", "must be BATCHxCONTEXT"),
        ("--size 0x8k", 'the batch is "0"'),
        ("--size 1x17m", "from 1 to 16m"),
        ("--size 1x9-3", "start with the shorter"),
        ("--size 1x4 --queries 5", "5 queries exceed the context of 4"),
        ("--size 1kx8k:2k", "one call takes"),
        ("--shape 32/8", "such as 32/8/128"),
        ("--shape 32/5/128", "no multiple of 5"),
        ("--model llama9", "llama3-8b, llama3-70b"),
        ("--format auto", "turboquant_k8v4"),
        ("--layout nhd", "head-major, token-major, separate"),
        ("--softcap -1", "must be positive"),
        ("--op store --size 1x8k", "from --tokens"),
        ("--seconds nan", "from 0 to 3600"),
        ("--tokens 64", "is for --op store"),
        ("--cases absent.txt", "cannot read absent.txt"),
        ("--cases /dev/null", "has no cases"),
        ("--cases .", "cannot read ."),
    ],
)
def test_names_a_bad_argument(words, cause):
    assert cause in refusal("bench", "--device", "cpu", *words.split())


def test_never_leaves_the_device_that_was_asked_for():
    assert "must be cpu, cuda or cuda:N" in refusal("bench", "--device", "tpu")
    assert "device" in refusal("bench", "--device", "cuda:99")
