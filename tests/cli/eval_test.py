import numpy as np
import pytest

from tests.cli.command import refusal, report, run, save

EVAL = ("eval", "--device", "cpu", "--format", "fp8_e5m2")


def activations(tokens=50, queries=50, query_heads=4, kv_heads=2, dim=64):
    """Small multiples of 1/32, which every float type holds exactly."""
    random = np.random.default_rng(0)
    shapes = {"q": (queries, query_heads), "k": (tokens, kv_heads), "v": (tokens, kv_heads)}
    return {
        name: (random.integers(-64, 65, (*shape, dim)) / 32).astype(np.float32)
        for name, shape in shapes.items()
    }


def attention(q, k, v, scale=1 / 8, window=np.inf, softcap=None, sinks=-np.inf):
    k, v = (np.repeat(x.astype(float), q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    logits = np.einsum("qhd,khd->qkh", q, k) * scale
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    weights = np.exp(logits) * ((distance >= 0) & (distance < window))[..., None]
    return np.einsum("qkh,khd->qhd", weights / (weights.sum(1, keepdims=True) + np.exp(sinks)), v)


def e5m2_error(q, k, v, axis=None, **options):
    def rounded(x):
        fraction, exponent = np.frexp(x)
        return np.ldexp(np.round(fraction * 8) / 8, exponent)

    exact = attention(q, k, v, **options)
    difference = attention(q, rounded(k), rounded(v), **options) - exact
    return pytest.approx(np.sqrt((difference**2).sum(axis) / (exact**2).sum(axis)).max(), rel=1e-3)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "layer.safetensors"


def test_the_sample_ranks_formats_by_their_bits():
    result = report("eval", "--device", "cpu", "--queries", 16)
    rows = {row["format"]: row for row in result["rows"]}
    ranked = ["bf16", "q8_0", "turboquant_k8v4", "turboquant_4bit_nc", "turbo3", "turbo2"]
    errors = [rows[name]["error"] for name in ranked]
    assert errors == sorted(errors)
    assert errors[0] < 1e-4 and errors[-1] < 0.6
    assert (result["device"], result["tokens"], result["shape"]) == ("cpu", 2048, "9/3/64")
    assert rows["turboquant_k8v4"]["bytes_per_token"] == 300
    assert rows["fp8"]["compression"] == 2
    assert all(row["decode_us"] > 0 and row["store_ns_per_token"] > 0 for row in rows.values())


def test_the_table_names_the_device_and_the_model():
    lines = run("eval", "--format", "turbo3", "--queries", 1).stdout.splitlines()
    assert lines[0].startswith(("Device: cpu", "Device: cuda:0"))
    assert "SmolLM2" in lines[1]
    assert lines[-1].endswith("are padded, and so compress less, in turbo3.")


def test_errors_agree_with_numpy(file):
    tensors = activations(queries=20)
    (row,) = report(*EVAL, save(file, tensors))["rows"]
    assert row["error"] == e5m2_error(**tensors)
    assert row["worst_head_error"] == e5m2_error(**tensors, axis=(0, 2))
    (row,) = report(*EVAL, file, "--queries", 3)["rows"]
    assert row["error"] == e5m2_error(**tensors | {"q": tensors["q"][-3:]})


def test_reads_a_long_file_in_steps(file):
    tensors = activations(tokens=9000, queries=2, query_heads=1, kv_heads=1)
    assert report(*EVAL, save(file, tensors))["rows"][0]["error"] == e5m2_error(**tensors)


def test_applies_the_layers_options(file):
    tensors = activations() | {"sinks": np.arange(4, dtype=np.float32)}
    save(file, tensors, scale="0.3", window="9", softcap="2.5")
    expected = e5m2_error(**tensors, scale=0.3, window=9, softcap=2.5)
    assert report(*EVAL, file)["rows"][0]["error"] == expected


@pytest.mark.parametrize(
    ("names", "convert"),
    [
        ("query key value", lambda x: x.astype(np.float16)),
        ("Q K V", lambda x: (x.view(np.uint32) >> 16).astype(np.uint16)),
        ("queries keys values", lambda x: x.astype(np.float64)),
        ("query_states key_states value_states", lambda x: x.swapaxes(0, 1)[None]),
        ("layers.3.q layers.3.k layers.3.v", lambda x: x[None]),
        ("q k v", lambda x: x.swapaxes(0, 1)),
    ],
)
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_reads_what_users_save(file, names, convert, kv_heads):
    tensors = activations(tokens=130, queries=130, kv_heads=kv_heads)
    save(file, dict(zip(names.split(), map(convert, tensors.values()), strict=True)))
    assert report(*EVAL, file)["rows"][0]["error"] == e5m2_error(**tensors)


def test_asks_when_either_axis_could_be_the_heads(file):
    tensors = activations(tokens=6, queries=6, query_heads=8, kv_heads=8)
    assert "either axis could be the heads" in refusal(*EVAL, save(file, tensors))
    assert report(*EVAL, file, "--layout", "token-major")["shape"] == "8/8/64"
    assert report(*EVAL, file, "--layout", "head-major")["shape"] == "6/6/64"
    assert report(*EVAL, save(file, tensors, layout="token-major"))["shape"] == "8/8/64"


def test_asks_which_layer(file):
    layers = {1: activations(tokens=50), 10: activations(tokens=60)}
    save(file, {f"layers.{i}.{name}": x for i in layers for name, x in layers[i].items()})
    assert "--prefix" in refusal(*EVAL, file)
    assert report(*EVAL, file, "--prefix", "layers.1")["tokens"] == 50
    assert report(*EVAL, file, "--prefix", "layers.10")["tokens"] == 60


def test_counts_saturated_vectors(file):
    tensors = activations()
    tensors["v"][3:6, 1, 0] = 1000
    rows = report("eval", save(file, tensors), "--device", "cpu", "--format", "fp8,bf16")["rows"]
    assert [row["saturated_vectors"] for row in rows] == [3, 0]


def with_element(name, value):
    tensors = activations()
    tensors[name][7, 1, 3] = value
    return tensors


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"model.layers.0.self_attn.q_proj.weight": np.ones((4, 4))}, "a model's weights"),
        ({"k": np.ones(1), "v": np.ones(1)}, 'no tensor named q, query or queries. It holds "k"'),
        (with_element("k", np.nan), "k holds NaN at token 7, head 1, element 3"),
        (with_element("q", np.inf), "q holds an infinity"),
        (activations(dim=16), "head size is 16"),
        (activations(query_heads=3), "3 query heads are no multiple of 2"),
        (activations(query_heads=3, kv_heads=4), "3 query heads are no multiple of 4"),
        (activations(queries=51), "51 queries are more than the 50 keys"),
        (activations(queries=0), "empty"),
        (activations() | {"v": np.ones((50, 2, 32))}, "same shape"),
        (activations() | {"v": np.zeros((50, 2, 64))}, "all zeros"),
        (activations() | {"k": np.ones((50, 2, 64), np.uint8)}, "must be uncompressed"),
        (activations() | {"q": np.ones((50, 256))}, "must be [tokens, heads, head_dim]"),
        (activations() | {"q": np.ones((2, 4, 50, 64))}, "a batch of 2"),
        (activations() | {"sinks": np.ones(3)}, "there are 4 query heads"),
    ],
)
def test_names_what_is_unsuitable(file, tensors, cause):
    message = refusal(*EVAL, save(file, tensors))
    assert message.startswith(f"kvfold: {file}: ")
    assert cause in message


def test_names_a_broken_file(file):
    assert "No such file" in refusal("eval", file)
    assert 'scale is "big"' in refusal("eval", save(file, activations(), scale="big"))
    file.write_bytes(file.read_bytes()[:-1])
    assert "is truncated" in refusal("eval", file)


def test_finds_a_relative_path_under_bazel_run_and_keeps_text_as_text(tmp_path):
    name = 'modèle "1".safetensors'
    save(tmp_path / name, activations(), model="007", text="a\x1b[2J\n")
    environment = {"BUILD_WORKING_DIRECTORY": str(tmp_path)}
    result = report(*EVAL, name, env=environment)
    assert (result["source"], result["model"], result["text"]) == (name, "007", "a\x1b[2J\n")
    assert "\x1b" not in run(*EVAL, name, env=environment).stdout
