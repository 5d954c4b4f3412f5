"""Zero-shot classification and extractive question answering, through the commands."""

import numpy as np
import pytest
from PIL import Image

import quantkit
from quantkit import InputError, QuantkitWarning
from quantkit.data import single_input
from support.tiny import write_model

pytestmark = pytest.mark.filterwarnings("ignore:Only .* scored", "ignore:.*chance", "ignore:.*swapped")

CLASSES = ["bad", "good", "this"]


def write_images(folder, count=9):
    paths = [folder / CLASSES[index % 3] / f"{index}.png" for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(index).integers(256, size=(3, 3, 3), dtype=np.uint8)).save(path)
    return paths


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_accuracy_is_that_of_the_nearest_prompt(tmp_path, kind):
    folder, images = write_model(kind, tmp_path / "float"), write_images(tmp_path / "photos")
    model = quantkit.load(folder)
    nearest = (model.encode(images) @ model.encode([f"This is a photo of {name}." for name in CLASSES]).T).argmax(
        axis=1
    )
    assert [each["classes"][0]["label"] for each in model.predict(images, labels=CLASSES)] == [
        CLASSES[i] for i in nearest
    ]
    rows = "".join(
        f"{path},{index if row < 6 else (index + 1) % 3}\n"
        for row, (path, index) in enumerate(zip(images, nearest, strict=True))
    )
    (table := tmp_path / "photos.csv").write_text("image,label\n" + rows)
    small = quantkit.quantize(folder, tmp_path / "int8")
    assert quantkit.evaluate(small, data=table, labels=",".join(CLASSES)).to_dict()["float"]["accuracy"] == 6 / 9
    by_folder = quantkit.evaluate(small, data=tmp_path / "photos").to_dict()
    assert by_folder["float"]["accuracy"] == np.mean(nearest == np.arange(9) % 3)
    with pytest.warns(QuantkitWarning, match="its labels are numbers"):
        assert "accuracy" not in quantkit.evaluate(small, data=table).to_dict()["float"]


def test_siglips_probabilities_are_sigmoids_and_a_files_name_is_an_image(tmp_path):
    model, image = quantkit.load(write_model("siglip", tmp_path / "float")), write_images(tmp_path, 1)[0]
    best = model.predict(image, labels=CLASSES)["classes"][0]
    cosine = model.encode(str(image)) @ model.encode(f"This is a photo of {best['label']}.")
    assert best["probability"] == pytest.approx(1 / (1 + np.exp(1.5 - np.exp(2.5) * cosine)), rel=1e-4)
    with pytest.raises(InputError, match="not the dict"):
        model.predict([{"text": "good"}])


def test_the_text_towers_error_is_measured(tmp_path):
    folder = write_model("clip", tmp_path / "float")
    small = quantkit.quantize(folder, tmp_path / "text", bits=4, exclude=["vis*"])
    assert quantkit.evaluate(small, limit=4).metrics["kl"].value > 1e-4


def test_labels_are_refused_where_they_mean_nothing(tmp_path):
    image = write_images(tmp_path, 1)[0]
    with pytest.raises(InputError, match="Labels are for zero-shot"):
        quantkit.run(write_model("vit", tmp_path / "vit"), file=image, labels="cat,dog")
    with pytest.raises(InputError, match="must name 2 to"):
        quantkit.run(write_model("clip", tmp_path / "clip"), file=image, labels="cat=dog")


def test_the_answer_is_the_likeliest_span_of_the_context(tmp_path):
    model, prompt = (
        quantkit.load(write_model("bert-answers", tmp_path)),
        "is it good\tthey are not bad but this was for you",
    )
    logits = model(
        **{name: row[None] for name, row in single_input(tmp_path, model.network.traits, prompt, None).items()}
    )[0, 5:-1]
    start, end = max(
        ((s, e) for s in range(9) for e in range(s, 9)), key=lambda span: logits[span[0], 0] + logits[span[1], 1]
    )
    assert quantkit.run(tmp_path, prompt)["text"] == " ".join(prompt.split()[3:][start : end + 1])
    with pytest.raises(InputError, match="a tab between"):
        quantkit.run(tmp_path, "is it good")


def test_a_question_needs_its_context(tmp_path):
    small = quantkit.quantize(write_model("bert-answers", tmp_path / "float"), tmp_path / "int8")
    with pytest.raises(InputError, match="needs its context"):
        quantkit.evaluate(small, data=["is it good", "is it bad"])


@pytest.mark.parametrize("kind", ["bert-answers", "modernbert-masked-lm", "modernbert-embeddings", "dinov2"])
def test_the_onnx_export_measures_as_its_source_does(tmp_path, kind):
    folder = write_model(kind, tmp_path / "float")
    small = quantkit.quantize(folder, tmp_path / "int8", target="onnx")
    exported = quantkit.export_model(small, format="onnx", output=tmp_path / "onnx")
    ours, theirs = (
        next(iter(quantkit.evaluate(model, against=folder, limit=32).metrics.values())).value
        for model in (small, exported)
    )
    assert theirs == pytest.approx(ours, rel=0.25)
