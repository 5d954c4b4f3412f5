"""A classifier's scores beyond accuracy: micro and macro F1 over several labels, and RMSE for a single output."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quantkit.data.samples import Label
from quantkit.evaluation.metrics import ERROR, Metric
from quantkit.evaluation.paired_scores import RowStatistics, Score, ratio
from quantkit.evaluation.tasks.scoring import MICRO_F1


def _macro_f1(sums: np.ndarray) -> np.ndarray:
    """The statistics are micro F1's for each class. As in scikit-learn, a class that never occurs scores 0."""
    return np.asarray(ratio(sums.reshape(*sums.shape[:-1], -1, 2)).mean(axis=-1))


def _root_mean(sums: np.ndarray) -> np.ndarray:
    return np.sqrt(ratio(sums))


MACRO_F1 = replace(Score.fraction("f1_macro", "macro F1", "the mean of each class's F1"), of_sums=_macro_f1, flips={})
RMSE = Score(
    "rmse",
    "RMSE",
    Metric("the root mean square error from the labels", ERROR),
    Metric("the change in RMSE", replace(ERROR, floor=0.01), unchanged=0),
    {},
    _root_mean,
)
LABEL_SCORES = (MICRO_F1, MACRO_F1, RMSE)


def label_statistics(label: Label, before: np.ndarray, after: np.ndarray) -> RowStatistics:
    """From one row's label and both models' logits."""
    if isinstance(label, tuple):
        wanted = np.isin(np.arange(len(before)), label)
        first, second = (
            np.column_stack([2 * (wanted & (each > 0)), wanted + 1.0 * (each > 0)]) for each in (before, after)
        )
        return {MICRO_F1: (first.sum(axis=0), second.sum(axis=0)), MACRO_F1: (first.ravel(), second.ravel())}
    if isinstance(label, int | float) and len(before) == 1:
        return {RMSE: (((before[0] - label) ** 2, 1), ((after[0] - label) ** 2, 1))}
    return {}
