"""python -m kvfold.quality, on a made-up model whose tokens are characters."""

import copy
import json
import random
import string

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from kvfold.quality.__main__ import main
from kvfold.quality._measure import measure
from kvfold.transformers import KvfoldCache
from kvfold.transformers._layer import BLOCK_TOKENS
from tests.python.arrays import DEVICE, assert_rows_close
from tests.python.transformers.tiny_models import VOCABULARY, prompts, tiny_model

TEXT = "".join(random.Random(0).choices(string.ascii_lowercase + " \n", k=1300))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / 'a "$\\b$" model'
    characters = {character: i for i, character in enumerate(string.printable[::-1][:VOCABULARY])}
    tokenizer = Tokenizer(models.BPE(characters, [], unk_token="~"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny_model(attention="sdpa", num_hidden_layers=5).save_pretrained(folder)
    return folder


def run(folder, content, *arguments):
    text, results = folder / "text.txt", folder / "results.json"
    text.write_bytes(content)
    common = ["--text", str(text), "--json", str(results), "--scored", "128", "--device", DEVICE]
    main([str(folder), *common, "--formats", "turboquant_3bit_nc", "q8_0", *arguments])
    return json.loads(results.read_text())


def test_table_json_and_plot(folder, capsys):
    report = run(folder, TEXT.encode(), "--plot", str(folder / "plot.png"))
    plain, ours, upstream, ours_q8, _ = report["results"]
    assert (report["model"], report["context"]) == (str(folder), 1300)
    assert plain["bytes_per_token"] == 5 * 2 * 256
    assert upstream["bytes_per_token"] == 2 * (4 * 256 + 54)
    assert plain["kl_divergence"] == 0 < ours_q8["kl_divergence"] < ours["kl_divergence"]
    assert report["recommended"] == "q8_0"
    assert 'format="q8_0"' in capsys.readouterr().out
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_saved_on_windows_gives_the_same_results(folder):
    assert run(folder, TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == run(folder, TEXT.encode())


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (TEXT.encode("utf-16-le"), [], "not UTF-8"),
        (b"short", [], "has 5 tokens"),
        (b"", ["--context", "200"], "--context: "),
        (b"", ["--context", "1000000"], "at most 2048"),
        (b"", ["--formats", "k8v5"], "format: unknown"),
        (b"", ["--text", "absent.txt"], "absent.txt"),
        (b"", ["--plot", "absent/plot.png"], "--plot: "),
    ],
    ids=range(8),
)
def test_bad_input_is_named(folder, capsys, content, arguments, cause):
    with pytest.raises(SystemExit, match="1"):
        run(folder, content, *arguments)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["gemma2", "lfm2"])
def test_a_lossless_format_scores_as_the_uncompressed_cache(kind):
    results = measure(tiny_model(kind, "eager"), prompts(1300)["input_ids"][0], 200, ["f16"])
    assert max(abs(result.kl_divergence) for result in results) < 1e-5


@torch.no_grad()
def test_scores_are_those_of_decoding_token_by_token():
    ids, model = prompts(1300)["input_ids"], tiny_model(num_hidden_layers=1)
    cache = KvfoldCache(model.config, "turbo2", balance_keys=False, max_logit_noise=None)
    model(ids[:, :-201], past_key_values=cache)
    in_blocks = copy.deepcopy(cache)
    steps = [model(part, past_key_values=cache).logits for part in ids[:, -201:].split(1, dim=1)]
    blocks = [
        model(part, past_key_values=in_blocks).logits
        for part in ids[:, -201:].split(BLOCK_TOKENS, dim=1)
    ]
    assert_rows_close(torch.cat(steps, dim=1), torch.cat(blocks, dim=1), 1e-2)
