"""Spearman's rank correlation of each model's scores with the labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.base.errors import warn
from quantkit.data import Sample
from quantkit.evaluation.accumulators import Accumulators, Reservoir
from quantkit.evaluation.intervals import Estimate, t_quantile
from quantkit.evaluation.metrics import CHANCE, GAIN, Metric
from quantkit.evaluation.tasks.base import Scores

SPEARMAN_METRICS = {
    "spearman_delta": Metric("the change in rank correlation with the labels", GAIN, worst=-1, unchanged=0)
}
SPEARMAN_FIGURES = {"spearman": Metric("the rank correlation with the labels", GAIN, worst=CHANCE)}
KEPT_ROWS = 20_000
_RESAMPLES = 300
_MIN_ROWS = 30


def correlation_accumulators(samples: Sequence[Sample], expected: np.ndarray, actual: np.ndarray) -> Accumulators:
    rows = [
        (sample.key, (float(sample.label), float(before), float(after)))
        for sample, before, after in zip(samples, expected, actual, strict=True)
        if isinstance(sample.label, int | float)
    ]
    return {"scores": Reservoir(rows, KEPT_ROWS)} if rows else {}


def with_correlation(scores: Scores, accumulated: Accumulators) -> Scores:
    """Add the Spearman metrics to `scores`, if the data had numeric labels."""
    if "scores" not in accumulated:
        return scores
    columns = accumulated["scores"].values().T
    if np.ptp(columns[0]) == 0:
        warn("All the data's scores are equal, so there is no Spearman correlation with them.")
        return scores
    before, after, delta = spearman_change(columns)
    if before < 0.1 and delta.reliable:
        warn(f"The float model's Spearman correlation with the scores is only {before:.2f}. Check --label-column.")
    return replace(
        scores,
        original=scores.original | {"spearman": before},
        quantized=scores.quantized | {"spearman": after},
        metrics=scores.metrics | {"spearman_delta": delta},
        sentence=f"{scores.sentence}, and its Spearman correlation goes from {before:.4f} to {after:.4f}, "
        + delta.significance(0),
    )


def spearman_change(columns: np.ndarray) -> tuple[float, float, Estimate]:
    """Each model's correlation, and their difference with a paired bootstrap interval.

    `columns` holds the labels, the float model's scores and the quantized model's scores.
    """
    if not np.isfinite(columns).all():
        return math.nan, math.nan, Estimate(math.nan)
    count, dense_ranks = columns.shape[1], [np.unique(column, return_inverse=True)[1] for column in columns]
    before, after = _correlations(dense_ranks, np.ones(count))
    generator = np.random.default_rng(0)
    draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    error = float(np.diff([_correlations(dense_ranks, weights) for weights in draws]).std(ddof=1))
    # The error is at least the effect of swapping two adjacent ranks, so that the interval never has zero width.
    half, delta = t_quantile(count - 1) * max(error, 12 / (count**3 - count)), after - before
    return before, after, Estimate(delta, delta - half, delta + half, count >= _MIN_ROWS)


def _correlations(dense_ranks: list[np.ndarray], weights: np.ndarray) -> tuple[float, float]:
    """Both correlations in one resample, which draws each row `weights` times. Ties get their mean rank."""
    ranks = []
    for dense in dense_ranks:
        ties = np.bincount(dense, weights)
        centred = (np.cumsum(ties) - (ties + weights.sum()) / 2)[dense]
        ranks.append(centred / (math.sqrt((weights * centred**2).sum()) or 1))
    return float((weights * ranks[0] * ranks[1]).sum()), float((weights * ranks[0] * ranks[2]).sum())
