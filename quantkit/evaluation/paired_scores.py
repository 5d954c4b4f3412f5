"""Scores that each model earns on the same rows, with a jackknife interval on their difference.

A score is a function of statistics that add up over rows. They are summed in a fixed number of groups, which the
jackknife leaves out in turn, so memory does not grow with the data.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from quantkit.data import Sample
from quantkit.evaluation.accumulators import MIN_UNITS, Accumulators, Mean
from quantkit.evaluation.intervals import Estimate, t_quantile
from quantkit.evaluation.metrics import CHANCE, GAIN, MISTAKE_RATE, Metric
from quantkit.evaluation.unit_errors import ErrorsByMetric

_GROUPS = 256
MIN_ROWS = 30  # for a reliable interval on a score that is no mean of values from 0 to 1


def ratio(sums: np.ndarray) -> np.ndarray:
    """A total over its weight, or 0 where there is none."""
    return np.asarray(sums[..., 0] / np.where(sums[..., 1] == 0, 1, sums[..., 1]))


@dataclass(frozen=True)
class Score:
    name: str
    words: str  # as in a sentence
    figure: Metric
    delta: Metric
    flips: Mapping[str, Metric]  # the share of rows whose statistics differ between the models
    of_sums: Callable[[np.ndarray], np.ndarray] = ratio  # from [..., statistics]; by default a total and a weight

    def __hash__(self) -> int:
        return hash(self.name)

    @classmethod
    def fraction(cls, name: str, words: str, description: str) -> Score:
        """A score from 0 to 1, of which more is better."""
        figure = Metric(description, GAIN, percent=True, worst=CHANCE)
        delta = Metric(f"the change in {words}", GAIN, percent=True, worst=-1, unchanged=0)
        return cls(name, words, figure, delta, flips_of(name, words))

    @property
    def metrics(self) -> dict[str, Metric]:
        return {f"{self.name}_delta": self.delta, **self.flips}


def flips_of(name: str, words: str) -> dict[str, Metric]:
    return {f"{name}_flips": Metric(f"rows whose {words} changed", MISTAKE_RATE, percent=True, worst=1)}


def metrics_of(*scores: Score) -> dict[str, Metric]:
    return {name: metric for score in scores for name, metric in score.metrics.items()}


def figures_of(*scores: Score) -> dict[str, Metric]:
    return {score.name: score.figure for score in scores}


@dataclass
class PairedSums:
    groups: dict[int, np.ndarray] = field(default_factory=dict)  # each [float or quantized, statistics]
    flips: Mean = field(default_factory=Mean)
    moves: Counter[int] = field(default_factory=Counter)  # rows by the sign of their own score's change

    def merge(self, later: PairedSums) -> None:
        for group, sums in later.groups.items():
            self.groups[group] = self.groups.get(group, 0) + sums
        self.flips.merge(later.flips)
        self.moves.update(later.moves)

    def change(self, score: Score) -> tuple[float, float, Estimate]:
        sums, rows = np.stack([self.groups[group] for group in sorted(self.groups)]), self.flips.units
        with np.errstate(all="ignore"):
            before, after = score.of_sums(total := sums.sum(axis=0)).tolist()
            partial = np.diff(score.of_sums(total - sums))[:, 0]
        is_mean = score.of_sums is ratio and score.figure.percent
        delta = jackknife(after - before, partial, rows if score.figure.percent else math.inf)
        return before, after, replace(delta, reliable=delta.reliable and rows >= (MIN_UNITS if is_mean else MIN_ROWS))


def jackknife(delta: float, partial: np.ndarray, rows: float) -> Estimate:
    """The interval of `delta`, from its value with each group left out.

    Rare changes may not have shown yet. So as in `Mean.difference`, one of `rows` gains 1, and one loses 1.
    """
    if len(partial) < 2 or not np.isfinite(partial).all():
        return Estimate(delta)
    half = t_quantile(len(partial) - 1) * math.sqrt((len(partial) - 1) * partial.var() + 2 / rows**2)
    return Estimate(delta, delta - half, delta + half, len(partial) >= MIN_UNITS)


RowStatistics = Mapping[Score, tuple[ArrayLike, ArrayLike]]
"""One row's statistics for each score that it counts in: the float model's, and the quantized model's."""


def score_rows(samples: Sequence[Sample], rows: Sequence[RowStatistics]) -> tuple[Accumulators, ErrorsByMetric]:
    accumulated: Accumulators = {}
    errors: dict[str, np.ndarray] = {}
    for index, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        for score, sides in row.items():
            pair = np.array(sides, np.float64)
            with np.errstate(all="ignore"):
                before, after = score.of_sums(pair).tolist()
            flipped = not np.array_equal(*pair)
            sums = PairedSums(
                {sample.key % _GROUPS: pair}, Mean.of([flipped]), Counter([(after > before) - (after < before)])
            )
            accumulated.setdefault(f"{score.name} sums", PairedSums()).merge(sums)
            own = dict.fromkeys(score.flips, (float(flipped), 1.0))
            if score.of_sums is ratio:
                own[f"{score.name}_delta"] = (pair[0, 0] - pair[1, 0], pair[0, 1])
            for name, error in own.items():
                errors.setdefault(name, np.zeros((2, len(samples))))[:, index] = error
    return accumulated, {name: (totals, weights) for name, (totals, weights) in errors.items()}


def measured_scores(accumulated: Accumulators, scores: Iterable[Score]) -> list[tuple[Score, PairedSums]]:
    return [(score, accumulated[key]) for score in scores if (key := f"{score.name} sums") in accumulated]
