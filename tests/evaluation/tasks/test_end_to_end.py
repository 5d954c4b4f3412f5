"""Each task through the command line, on a tiny model."""

import json

import numpy as np
import pytest
import soundfile

import quantkit
from quantkit.data.synthetic import synthetic_clip, synthetic_image
from support import tiny

TEXTS = ["it is good", "we are not at the bad end of it " * 3, "no", "they go by the sea", "this was for you"]
PAIRS = "".join(f"{text} too\t{TEXTS[at - 1]} too\t{at % 2}\n" for at, text in enumerate(TEXTS))
FILES = "file,label\n" + "".join(f"{at}.SUFFIX,{at % 2}\n" for at in range(5))
AGREEMENT = {"kl", "kl_p99", "top1_agreement"}
CLASSES = AGREEMENT | {"accuracy_delta", "flips"}
CASES = {
    "mpnet-embeddings": (PAIRS, {"cosine_distance", "neighbour_overlap", "sqnr_db", "spearman_delta"}, "embedding"),
    "distilbert-classifier": (PAIRS, CLASSES, "classes"),
    "bert-reranker": (PAIRS, CLASSES | {"sqnr_db", "spearman_delta"}, "score"),
    "roberta-masked-lm": (PAIRS, AGREEMENT, "masks"),
    "bert-tagger": (PAIRS, AGREEMENT, "tokens"),
    "vit": (FILES.replace("SUFFIX", "png"), CLASSES, "classes"),
    "wav2vec2": (FILES.replace("SUFFIX", "wav"), AGREEMENT | {"transcript_agreement", "wer_delta"}, "text"),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_task_gives_its_metrics_whatever_the_batches(cli, tmp_path, kind):
    table, metrics, answer = CASES[kind]
    (tmp_path / "data.csv").write_text(table)
    for at in range(5):
        if kind == "vit":
            synthetic_image(str(at)).save(tmp_path / f"{at}.png")
        elif kind == "wav2vec2":
            soundfile.write(tmp_path / f"{at}.wav", synthetic_clip("a")[0][3000 : 7000 + 500 * at], 16_000)
    quantkit.quantize(tiny.write_model(kind, tmp_path / "float"), "int8", activations="float")
    alone, padded = (cli("eval", "int8", "--data", "data.csv", "--json", "--batch-size", n).json for n in (1, 4))
    assert set(alone["metrics"]) == metrics | {"size_ratio"}
    for name, estimate in alone["metrics"].items():
        assert padded["metrics"][name]["value"] == pytest.approx(estimate["value"], rel=0.02, abs=1e-9)
    assert 0 < alone["changed"][0]["change"] < 0.05
    assert (alone["data"]["units"], sum(alone["spread"]["counts"]) >= 5) == (5, True)
    given = {"vit": ("--input", "0.png"), "wav2vec2": ("--input", "0.wav")}.get(kind, ("--prompt", "it is <mask>"))
    assert cli("run", "int8", *given, "--json").json[answer]


@pytest.mark.filterwarnings("ignore:Only 42 tokens")
def test_perplexity_is_that_of_the_models_own_logits(tmp_path):
    folder, ids = tiny.write_model("llama", tmp_path / "float"), np.random.default_rng(0).integers(320, size=(3, 20))
    (folder / "tokenizer.json").unlink()
    np.savez(tmp_path / "ids.npz", input_ids=ids)
    logits = quantkit.load(folder)(input_ids=ids).astype(np.float64)[:, 5:-1]
    losses = np.log(np.exp(logits).sum(axis=2)) - np.take_along_axis(logits, ids[:, 6:, None], 2)[..., 0]
    report = quantkit.evaluate(quantkit.quantize(folder, tmp_path / "int8"), data=tmp_path / "ids.npz", min_context=5)
    assert report.samples == 3 * 14
    assert report.original["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-4)


def test_twenty_tokens_are_scored_with_a_warning(cli, tmp_path):
    quantkit.quantize(tiny.write_model("qwen2", tmp_path / "float"), "int8")
    (tmp_path / "a.txt").write_text("7" * 20)
    report = cli("eval", "--data", "a.txt", "--json").json
    assert report["samples"] == 19
    assert "too few" in json.dumps(report["warnings"])


def test_an_empty_data_flag_is_refused(cli, tmp_path):
    quantkit.quantize(tiny.write_model("qwen2", tmp_path / "float"), "int8")
    assert cli("eval", "--data", "").refused("--data must be a path")
    assert cli("quantize", "float", "--preset", "fast", "--data", "").refused("--data must be a path")
