import base64
import io
import math

import numpy as np
import pytest
from PIL import Image

from quantkit.base.errors import InputError, QuantkitWarning
from quantkit.data import Sample
from quantkit.data.preprocess.images import ImageProcessor
from support.scoring import rows, scores

pytestmark = pytest.mark.filterwarnings("error")
TASK, NAMES = "text-classification", ("no", "yes")


def one_hot(classes, count=2):
    return 4.0 * np.eye(count)[classes]


def test_kl_is_from_the_float_model_to_the_quantized_one_in_nats():
    result = scores(TASK, rows([None]), [np.log([0.5, 0.5])], [np.log([0.9, 0.1]) + 7], labels=NAMES)
    assert result.metrics["kl"].value == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1))
    assert "accuracy_delta" not in result.metrics


def test_flips_count_both_ways_and_unlabelled_rows_are_only_compared():
    labels = [1] * 10 + [0] * 10 + [None] * 5
    before = [1] * 9 + [0] * 11 + [0] * 5
    after = [0, 0, 0] + [1] * 7 + [0] * 10 + [1] * 5
    result = scores(TASK, rows(labels), one_hot(before), one_hot(after), labels=NAMES)
    assert (result.original, result.quantized) == ({"accuracy": 19 / 20}, {"accuracy": 17 / 20})
    assert result.metrics["accuracy_delta"].value == pytest.approx(-2 / 20)
    assert result.metrics["flips"].value == 4 / 20
    assert result.metrics["top1_agreement"].value == 16 / 25
    assert "3 turned wrong and 1 right" in result.sentence
    assert result.changed[0].pop("candidates") == [
        ["yes", pytest.approx(0.982, abs=1e-3), pytest.approx(0.018, abs=1e-3)],
        ["no", pytest.approx(0.018, abs=1e-3), pytest.approx(0.982, abs=1e-3)],
    ]
    assert result.changed[0] | {"change": 0} == {
        **{"change": 0, "kind": "text", "input": "row 0"},
        **{"float": "yes 98.2%", "quantized": "no 98.2%", "label": "yes"},
    }
    assert sum(result.spread["counts"]) == result.samples == 25


def test_no_flip_in_a_small_sample_does_not_prove_that_there_are_none():
    classes = [0, 1] * 25
    metrics = scores(TASK, rows(classes), one_hot(classes), one_hot(classes), labels=NAMES).metrics
    assert metrics["accuracy_delta"].low < -0.03 < 0.03 < metrics["accuracy_delta"].high
    assert metrics["flips"].high > 0.05


@pytest.mark.parametrize("order", [(1, 0), (2, 1, 0), (1, 2, 0), (1, 0, 2, 3, 4)])
def test_labels_in_another_order_are_warned_of(order):
    labels = list(range(len(order))) * 10
    logits = one_hot([order[label] for label in labels], len(order))
    with pytest.warns(QuantkitWarning, match="labelled 'a' are taken for.*another order.*--labels"):
        scores(TASK, rows(labels), logits, logits, labels=tuple("abcde"[: len(order)]))


def test_guessing_is_near_chance_and_one_right_class_is_not():
    logits = np.random.default_rng(0).normal(size=(200, 2))
    with pytest.warns(QuantkitWarning, match="near chance"):
        scores(TASK, rows([0, 1] * 100), logits, logits, labels=NAMES)
    assert scores(TASK, rows([1] * 20), *[one_hot([1] * 20)] * 2, labels=NAMES).original["accuracy"] == 1


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("classes", [1, 2])
def test_an_overflow_leaves_no_figure_that_could_pass(value, classes):
    before = one_hot([0, 1] * 10)[:, :classes]
    after = before.copy()
    after[13, 0] = value
    result = scores(TASK, rows([0, 1] * 10), before, after, labels=NAMES[:classes])
    assert all(math.isnan(estimate.value) for estimate in result.metrics.values())
    assert result.changed[0]["input"] == "row 13"


def test_each_of_several_labels_is_a_choice_of_its_own():
    before, after = [[2, -2, 2], [0, -9, -9]], [[2, -2, -2], [0, -9, -9]]
    result = scores(TASK, rows([(0, 2), ()]), before, after, labels=tuple("abc"), multi_label=True)
    assert result.metrics["kl"].value == pytest.approx(2 * math.tanh(1) / 2)
    assert (result.original["accuracy"], result.quantized["accuracy"]) == (1, 0.5)
    assert (result.changed[0]["float"], result.changed[0]["quantized"]) == ("a, c", "a")


def test_a_reranker_has_a_kl_and_is_judged_by_ranks():
    before = np.array([[-2.0], [-1], [1], [2], [3]])
    result = scores(TASK, rows([0.0, 1.5, 2.0, 3.0, 4.0]), before, before[[0, 1, 2, 4, 3]], labels=("score",))
    assert result.metrics["kl"].value > 0.01
    assert result.metrics["sqnr_db"].value == pytest.approx(10 * math.log10(19 / 2))
    assert [side["spearman"] for side in (result.original, result.quantized)] == pytest.approx([1, 0.9])
    relevant = scores(TASK, rows([0.0, 0.0, 1.0, 1.0, 0.0]), before, before, labels=("score",))
    assert relevant.original["accuracy"] == 0.8


def test_a_label_past_the_outputs_of_a_model_that_names_none_is_refused():
    with pytest.raises(InputError, match="row 1: label 2 is past"):
        scores("image-classification", rows([0, 2]), one_hot([0, 1]), one_hot([0, 1]))


def test_a_thumbnail_shows_what_the_model_saw(tmp_path):
    inputs = ImageProcessor()(Image.new("RGB", (300, 400), (200, 30, 90)), "")
    sample = Sample(inputs, display="caf\udcc3\udca9.png")
    (entry,) = scores("image-classification", [sample], one_hot([0]), one_hot([1]), tmp_path).changed
    image = Image.open(io.BytesIO(base64.b64decode(entry["thumbnail"].removeprefix("data:image/jpeg;base64,"))))
    assert (entry["kind"], entry["input"], image.size) == ("image", "caf\xe9.png", (96, 96))
    np.testing.assert_allclose(image.getpixel((40, 40)), (200, 30, 90), atol=3)
