import math

import numpy as np
import pytest

from quantkit.base.errors import InputError, QuantkitWarning
from quantkit.evaluation.tasks import embeddings
from quantkit.evaluation.tasks.correlation import spearman_change
from support.scoring import rows, scores

pytestmark = pytest.mark.filterwarnings("error")


def circle(degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=-1)


def noisy(shape, noise=0.1):
    generator = np.random.default_rng(0)
    before = generator.normal(size=shape).astype(np.float32)
    return before, (before + noise * generator.normal(size=shape)).astype(np.float32)


def test_the_distance_is_one_minus_the_cosine_whatever_the_lengths():
    result = scores("embeddings", rows([None] * 3), [[3, 0], [0, 0], [0, 0]], [5 * circle(60), [0, 0], [1, 0]])
    assert result.metrics["cosine_distance"].value == pytest.approx((0.5 + 0 + 1) / 3)


def test_neighbours_that_change_are_counted():
    before, after = circle([0, 10, 30, 100, 110]), circle([0, 22, 30, 100, 110])
    assert scores("embeddings", rows([None] * 5), before, after).metrics["neighbour_overlap"].value == 4 / 5


def test_the_neighbours_come_from_a_capped_sample_that_no_order_or_repeat_changes(monkeypatch):
    monkeypatch.setattr(embeddings, "KEPT_EMBEDDINGS", 50)
    samples, (before, after) = rows([None] * 300), noisy((300, 8), 0.3)
    first = scores("embeddings", samples, before, after).metrics["neighbour_overlap"]
    again = [*range(299, -1, -1), *range(100)]
    second = scores("embeddings", [samples[at] for at in again], before[again], after[again], batch=64)
    assert first == second.metrics["neighbour_overlap"]
    assert 0.5 < first.low < first.value < first.high < 1


def test_pairs_are_judged_by_the_ranks_of_their_cosines():
    before = circle([[0, 80], [0, 60], [0, 40], [0, 20], [0, 10]])
    result = scores("embeddings", rows([1.0, 2, 3, 4, 5], second=True), before, before[[1, 0, 2, 3, 4]])
    assert result.metrics["spearman_delta"].value == pytest.approx(-0.1)
    assert not result.metrics["spearman_delta"].reliable
    assert (result.samples, result.changed[0]["quantized"]) == (5, "similarity 0.5000")


def test_equal_scores_leave_spearman_out():
    with pytest.warns(QuantkitWarning, match="scores are equal"):
        assert "spearman_delta" not in scores("embeddings", rows([1.0] * 5, True), *noisy((5, 2, 4))).metrics


def test_an_overflow_leaves_no_figure_that_could_pass():
    before, after = noisy((9, 2, 4))
    after[4, 1, 2] = np.inf
    metrics = scores("embeddings", rows(map(float, range(9)), True), before, after).metrics
    assert len(metrics) == 4
    assert all(math.isnan(estimate.value) for estimate in metrics.values())


def test_any_output_has_a_relative_error():
    before, _ = noisy((40, 3))
    metrics = scores("tensors", rows([None] * 40), before, 1.01 * before).metrics
    assert metrics["relative_error"].value == pytest.approx(0.01, rel=1e-3)
    assert metrics["sqnr_db"].value == pytest.approx(40, abs=0.01)
    assert math.isfinite(scores("tensors", rows([None] * 40), before, before).metrics["sqnr_db"].value)


@pytest.mark.peer
def test_spearman_with_ties_matches_scipy():
    from scipy.stats import spearmanr

    columns = np.round(np.random.default_rng(0).normal(size=(3, 500)) + np.linspace(0, 3, 500), 1)
    before, after, _ = spearman_change(columns)
    assert (before, after) == pytest.approx([spearmanr(columns[0], column)[0] for column in columns[1:]], abs=1e-12)


@pytest.mark.parametrize("task", ["embeddings", "text-classification", "tensors"])
def test_outputs_that_cannot_be_given_to_their_inputs_are_refused(task):
    before, after = noisy((4, 3, 8), 0.1)
    with pytest.raises(InputError, match="12 rows for 4 inputs"):
        scores(task, rows([None] * 4), before, after)
