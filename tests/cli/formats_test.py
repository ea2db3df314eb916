import pytest

from tests.cli.command import refusal, report, run


def test_reproduces_the_published_sizes_of_qwen3():
    words = ("--model", "qwen3-30b-a3b", "--context", 4096, "--format", "f16,f16/turbo3")
    rows = report("formats", *words)["rows"]
    assert [row["context_bytes"] // 2**20 for row in rows] == [384, 229]


@pytest.mark.parametrize(("memory", "size"), [("1GB", 10**9), ("1.5 GiB", 3 << 29), ("2g", 2**31)])
def test_counts_the_tokens_that_fit(memory, size):
    words = ("--shape", "8/2/128", "--layers", 3, "--format", "turboquant_k8v4")
    (row,) = report("formats", *words, "--memory", memory)["rows"]
    assert row["bytes_per_token"] == 3 * 2 * 196
    assert row["tokens_in_memory"] == size // row["bytes_per_token"]


def test_adds_up_kinds_of_layer():
    (row,) = report("formats", "--model", "gemma4-31b", "--format", "fp8")["rows"]
    assert row["bytes_per_token"] == 2 * (50 * 16 * 256 + 10 * 4 * 512)


def test_all_is_every_key_codec_with_every_value_codec():
    rows = report("formats", "--format", "all")["rows"]
    keys, values = ({row[side] for row in rows} for side in ("key_codec", "value_codec"))
    assert len(rows) == len(keys) * len(values) > 100


def test_names_a_bad_argument():
    assert "with a unit" in refusal("formats", "--memory", "24")
    assert "--shape" in refusal("formats", "--layers", 3)


def test_help():
    assert all(name in run().stdout for name in ("eval", "bench", "formats"))
    assert "--memory" in run("formats", "--help").stdout
    assert run("formats", "--nonsense").returncode == 2
