"""A graph with transformers' inputs and outputs, beside a config and a tokenizer, has that model's task."""

import json
import sys

import numpy as np
import pytest

import quantkit
from quantkit.data import load_tokenizer
from quantkit.evaluation.tasks.detection import box_iou, matched_count
from support import onnx_graphs as graphs
from support.onnx_graphs import Builder, in_runtime
from support.reports import valid
from support.tiny import write_model

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
TEXTS = ["it is good", "it is not so bad as we thought that it would be", "no"]


def text_model(folder, architecture, **options):
    """Laid out as the hub's ONNX repositories are."""
    write_model("bert-embeddings", folder)
    for name in ("model.safetensors", "modules.json"):
        (folder / name).unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture], "hidden_size": 64}))
    (folder / "onnx").mkdir()
    return graphs.encoder(folder / "onnx" / "model.onnx", config["vocab_size"], **options)


def alone_in_runtime(file, ids):
    return next(
        iter(in_runtime(file, {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), int)}).values())
    )[0]


@pytest.mark.parametrize("length", ["length", 40])
def test_an_embedder_is_mean_pooled_over_its_tokens_whatever_its_padding(length, tmp_path):
    free, file = (
        text_model(tmp_path / name, "BertModel", length=each) for name, each in (("free", "length"), ("m", length))
    )
    tokenizer = load_tokenizer(tmp_path / "m")
    expected = [alone_in_runtime(free, tokenizer.encode(text)).mean(axis=0) for text in TEXTS]
    np.testing.assert_allclose(quantkit.load(file).encode(TEXTS), expected, atol=1e-4)


def test_the_two_commands_need_no_flag_and_the_export_agrees(cli, tmp_path):
    text_model(tmp_path / "m", "BertModel")
    assert cli("quantize", "m", "--preset", "fast").status == 0
    report = valid(cli("eval", "--limit", 20, "--json").json)
    assert report["task"] == "embeddings"
    assert cli("export", "--format", "onnx", "-o", "exported").status == 0
    exported = cli("eval", "exported", "--against", "m", "--limit", 20, "--json").json
    errors = [each["metrics"]["cosine_distance"]["value"] for each in (report, exported)]
    assert errors[1] == pytest.approx(errors[0], rel=0.1)


@pytest.mark.parametrize(("architecture", "task"), [("XForMaskedLM", "masked-lm"), ("XForCausalLM", "causal-lm")])
def test_a_language_model_gives_each_tokens_logits_from_its_own_head(architecture, task, tmp_path):
    file = text_model(tmp_path / "m", architecture, tied_head=True)
    model, ids = quantkit.load(file), [5, 9, 14, 3]
    assert (model.task, model.network.head.path) == (task, "embedding.weight")
    left_padded = model(input_ids=[[0, 0, *ids], [7] * 6], attention_mask=[[0, 0, 1, 1, 1, 1], [1] * 6])
    np.testing.assert_allclose(left_padded[0, 2:], alone_in_runtime(file, ids), atol=1e-4)
    report = quantkit.evaluate(quantkit.quantize(file, tmp_path / "small"), limit=4, window=32)
    assert 0 < report.metrics["kl"].value < 0.01


def test_generation_with_no_cache_is_greedy_decoding_of_full_passes(tmp_path):
    file, ids = text_model(tmp_path / "m", "XForCausalLM", tied_head=True), [5, 9, 14]
    generated = quantkit.load(file).generate([ids], 4)[0].tolist()
    assert generated == [int(alone_in_runtime(file, ids + generated[:n])[-1].argmax()) for n in range(4)]


def image_model(folder, architecture, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "x", "architectures": [architecture], **config}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"shortest_edge": 24, "longest_edge": 30}}))
    b = Builder()
    x = b.Conv(b.input("pixel_values", "batch", 3, "h", "w"), b.weight("stem.weight", 32, 3, 3, 3, scale=1))
    return b, b.Flatten(b.GlobalMaxPool(x))


def test_an_image_classifier_reads_images_and_names_its_labels(tmp_path):
    from PIL import Image

    b, features = image_model(tmp_path / "m", "XForImageClassification", id2label={"0": "cat", "1": "dog"})
    file = b.save(tmp_path / "m" / "model.onnx", output=b.linear(features, "classifier", 32, 2))
    assert quantkit.evaluate(quantkit.quantize(file, tmp_path / "small"), limit=4).task == "image-classification"
    result = quantkit.load(file).predict(Image.new("RGB", (50, 20), "red"))
    assert {each["label"] for each in result["classes"]} == {"cat", "dog"}


def test_a_detector_reports_each_output_and_its_detections(tmp_path):
    b, features = image_model(tmp_path / "m", "XForObjectDetection", id2label={"0": "cat", "1": "dog"})
    queries = b.Reshape(b.linear(features, "queries", 32, 8 * 32), [0, 8, 32])
    outputs = {
        "logits": b.linear(queries, "classes", 32, 3),
        "pred_boxes": b.Sigmoid(b.linear(b.Mul(queries, 0.02), "boxes", 32, 4)),
    }
    file = b.save(tmp_path / "m" / "model.onnx", **outputs)
    report = quantkit.evaluate(quantkit.quantize(file, tmp_path / "small"), limit=8, require="detection_agreement>=0.8")
    assert (report.task, report.passed, list(report.outputs)) == ("object-detection", True, list(outputs))


def test_detections_match_once_by_class_and_overlap():
    box, shifted, far = [0.5, 0.5, 0.2, 0.2], [0.55, 0.5, 0.2, 0.2], [0.1, 0.1, 0.1, 0.1]
    assert box_iou(np.array([box]), np.array([box, shifted, far]))[0] == pytest.approx([1, 0.6, 0])

    def found(*pairs):
        return np.ones(len(pairs)), np.array([label for label, _ in pairs]), np.array([each for _, each in pairs])

    assert matched_count(found((0, box), (1, far)), found((0, shifted), (0, box), (0, far))) == 1


@pytest.mark.parametrize("config", [{"model_type": "swin"}, {"architecture": "mobilenetv3_small_100"}])
def test_without_the_libraries_an_unknown_type_says_what_to_install(config, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (write_model("vit", tmp_path / "m") / "config.json").write_text(json.dumps(config))
    for outcome in (cli("quantize", "m"), cli("eval")):
        assert outcome.status == 0
        assert 'pip install ".[torch]"' in " ".join((outcome.err + outcome.out).split())
