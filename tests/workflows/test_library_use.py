"""Use from a program or a notebook: `encode`, `predict`, data as lists and arrays, and a report that shows itself."""

import html
import json

import numpy as np
import pytest
from PIL import Image

import quantkit
from quantkit import InputError, QuantkitWarning
from quantkit.data import load_tokenizer
from support import onnx_graphs as graphs
from support.reports import HOSTILE, quantized_pair
from support.tiny import write_model

TEXTS = ["it is not so bad as we thought that it would be", "no", "it is good", "we go"]


def pictures(count):
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(256, size=(40 + n, 50, 3), dtype=np.uint8)) for n in range(count)]


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_encode_keeps_the_order_and_equals_each_text_alone(batch_size, tmp_path):
    model = quantkit.load(folder := write_model("bert-embeddings", tmp_path))
    alone = [model(np.array([load_tokenizer(folder).encode(text)]))[0] for text in TEXTS]
    np.testing.assert_allclose(model.encode(iter(TEXTS), batch_size), alone, atol=1e-5)
    np.testing.assert_allclose(model.encode(TEXTS[1]), alone[1], atol=1e-5)
    with pytest.warns(QuantkitWarning, match="was cut"):
        model.encode(["it is " * 2000])


@pytest.mark.parametrize("kind", ["distilbert-classifier", "bert-tagger", "bert-reranker", "llama"])
def test_predict_gives_what_run_gives(kind, tmp_path):
    folder = write_model(kind, tmp_path)
    inputs = [(text, "it is") for text in TEXTS] if kind == "bert-reranker" else TEXTS
    prompts = [each if isinstance(each, str) else "\t".join(each) for each in inputs]
    assert [each["text"] for each in quantkit.load(folder).predict(inputs)] == [
        quantkit.run(folder, p)["text"] for p in prompts
    ]


def test_predict_takes_images_as_objects_and_as_files(tmp_path):
    folder, images = write_model("vit", tmp_path / "m"), pictures(3)
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    expected = [quantkit.run(folder, file=tmp_path / f"{index}.png")["text"] for index in range(3)]
    found = quantkit.load(folder).predict([images[0], tmp_path / "1.png", str(tmp_path / "2.png")])
    assert [each["text"] for each in found] == expected


def test_predict_splits_a_graphs_outputs_by_sample(tmp_path):
    file, inputs = graphs.recurrent(tmp_path / "m.onnx"), graphs.samples("recurrent", 5)
    found = quantkit.load(file).predict(inputs, batch_size=2)
    hidden = np.stack([each["output"]["hidden"] for each in found], axis=1)
    np.testing.assert_allclose(hidden, graphs.in_runtime(file, inputs)["hidden"], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "call", "words"),
    [
        ("vit", lambda model: model.encode(["a"]), "predict"),
        ("vit", lambda model: model.predict([3]), "path of each image"),
        ("bert-embeddings", lambda model: model.encode(["a", None]), "must be a text"),
        ("bert-embeddings", lambda model: model.encode(3), "Expected texts"),
    ],
)
def test_bad_inputs_are_refused(kind, call, words, tmp_path):
    with pytest.raises(InputError, match=words):
        call(quantkit.load(write_model(kind, tmp_path)))


ROWS = [{"text": text, "label": index % 2} for index, text in enumerate(TEXTS)]


@pytest.mark.parametrize(
    ("kind", "data", "rows"),
    [
        ("bert-embeddings", TEXTS, [{"text": text} for text in TEXTS]),
        ("bert-embeddings", np.array(TEXTS), [{"text": text} for text in TEXTS]),
        ("distilbert-classifier", ROWS, ROWS),
        ("distilbert-classifier", {"text": TEXTS, "label": np.arange(4) % 2}, ROWS),
        ("bert-reranker", [(text, "we go") for text in TEXTS], [{"premise": t, "hypothesis": "we go"} for t in TEXTS]),
    ],
)
@pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
def test_lists_give_the_figures_of_the_same_rows_in_a_file(kind, data, rows, tmp_path):
    small = quantized_pair(tmp_path, kind)
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    from_memory, from_file = (quantkit.evaluate(small, data=each).to_dict() for each in (data, file))
    assert (from_memory["metrics"], from_memory["data"]["hash"]) == (from_file["metrics"], from_file["data"]["hash"])


def test_images_and_arrays_give_the_figures_of_their_files(tmp_path):
    small, images = quantized_pair(tmp_path, "vit"), pictures(4)
    (folder := tmp_path / "images").mkdir()
    for index, image in enumerate(images):
        image.save(folder / f"{index}.png")
    errors = [
        quantkit.evaluate(small, data=each).metrics["kl"].value for each in (folder, images, sorted(folder.iterdir()))
    ]
    assert errors[0] == errors[1] == errors[2]
    file, saved = graphs.with_data("mlp", tmp_path)
    x = np.load(saved)["x"]
    outputs = [
        quantkit.quantize(file, tmp_path / str(n), preset="fast", data=each) for n, each in enumerate((saved, x))
    ]
    assert np.array_equal(*(quantkit.load(each)(x) for each in outputs))
    forms = (saved, x, {"x": x}, x.tolist(), list(x), [{"x": row} for row in x])
    assert len({quantkit.evaluate(outputs[0], data=each).metrics["sqnr_db"].value for each in forms}) == 1


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "no samples"),
        ({"text": TEXTS, "label": [0]}, "one length"),
        ({"text": "one text"}, "a list or an array"),
        ([np.zeros(2), np.zeros(3)], "differ in shape"),
        ([("a", 1)], "two texts"),
        ([{"text": object()}], "not text"),
        (3, "must be a path"),
    ],
)
def test_bad_data_is_refused(data, words, tmp_path):
    with pytest.raises(InputError, match=words):
        quantkit.evaluate(quantized_pair(tmp_path, "bert-embeddings"), data=data)


def test_a_report_displays_itself_and_keeps_text_as_text(tmp_path):
    report = quantkit.evaluate(quantized_pair(tmp_path, "bert-embeddings"), data=list(HOSTILE))
    frame = report._repr_html_()
    assert isinstance(report, quantkit.Report)
    assert (frame.count("<"), " sandbox " in frame) == (2, True)
    assert "<script>" not in html.unescape(frame)
    assert all("cosine_distance" in each for each in (frame, report._repr_markdown_()))
    assert report.summary in repr(report)
