"""Over seeded samples of a known population, each score's interval covers the truth, or says that it is unreliable."""

import numpy as np
import pytest

from quantkit.evaluation.paired_scores import score_rows
from quantkit.evaluation.tasks.answers import CHRF, answer_statistics
from quantkit.evaluation.tasks.label_scores import MACRO_F1, RMSE, label_statistics
from quantkit.evaluation.tasks.retrieval import NDCG
from quantkit.evaluation.tasks.scoring import EXACT_MATCH, MICRO_F1
from support.scoring import rows
from support.task_data import words


def row_statistics(score, random, harm):
    """`harm` is about the share of rows that quantization changes."""
    is_changed = random.random() < harm
    if score is EXACT_MATCH:
        return (before := random.random() < 0.8, 1), (before != is_changed, 1)
    if score is NDCG:
        return (before := random.choice([0, 0.63, 1]), 1), (
            before * random.choice([0, 0.5, 0.8]) if is_changed else before,
            1,
        )
    if score is CHRF:
        reference = words(random.integers(10**6), 9)
        return tuple(
            answer_statistics(text, [reference], None)[CHRF]
            for text in (reference[:30], words(0) if is_changed else reference[:30])
        )
    if score is RMSE:
        before = random.normal(size=1)
        return label_statistics(0.0, before, before + harm * random.standard_t(5))[RMSE]
    marks = random.random(5) < [0.5, 0.3, 0.2, 0.1, 0.05]
    before = 2 * marks - 1 + random.normal(size=5)
    return label_statistics(tuple(np.flatnonzero(marks)), before, before + 3 * harm * random.normal(size=5))[score]


@pytest.mark.parametrize("score", [EXACT_MATCH, NDCG, CHRF, MICRO_F1, MACRO_F1, RMSE], ids=lambda score: score.name)
@pytest.mark.parametrize(("count", "harm"), [(30, 0.02), (30, 0.3), (100, 0.02)])
def test_the_interval_covers_the_true_change(score, count, harm):
    random, samples = np.random.default_rng(0), rows([None] * count)
    population = np.array([row_statistics(score, random, harm) for _ in range(1000)], float)
    truth, covered = np.diff(score.of_sums(population.sum(axis=0)))[0], []
    for _ in range(100):
        drawn = [{score: each} for each in population[random.integers(len(population), size=count)]]
        *_, delta = score_rows(samples, drawn)[0][f"{score.name} sums"].change(score)
        assert delta.reliable
        covered.append(delta.low <= truth <= delta.high)
    assert np.mean(covered) >= 0.9
