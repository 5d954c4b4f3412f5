"""Paired t-tests between two reports on the same data. Pairing removes the variance due to each unit's difficulty."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from quantkit.evaluation.accumulators import MIN_UNITS
from quantkit.evaluation.intervals import t_quantile
from quantkit.evaluation.result import Report
from quantkit.evaluation.tasks import metric_named

_EPSILON = 1e-12  # added before a logarithm, as an error may be zero
# A single unit gives no variance estimate. Different kernels can change one prediction's error several times over, so
# it may rise by this multiple of itself, and the mean of n predictions by this multiple over sqrt(n).
_SINGLE_UNIT_MARGIN = 9.0


@dataclass(frozen=True)
class PairedTest:
    """A metric's degradation in the baseline and in this run, over the units that they share."""

    before: float
    after: float
    margin: float  # the largest increase that is not statistically significant
    worse: int  # the number of units that got worse
    units: int


@dataclass(frozen=True)
class PairedUnits:
    """The distinct units that both reports keep. Each counts once, however often the data repeats it."""

    errors: dict[str, np.ndarray]  # by metric: [baseline or this run, total or weight, unit]
    count: int
    repeats: float  # how many times a unit occurs in the data, on average

    @classmethod
    def of(cls, old: Mapping[str, Any], new: Mapping[str, Any]) -> PairedUnits | None:
        """Pair two reports' "units". Returns None if fewer than half match, as when the baseline has none."""
        _, *places = np.intersect1d(old.get("keys", []), new.get("keys", []), return_indices=True)
        if 2 * len(places[0]) <= len(new.get("keys", [])):
            return None
        errors = {}
        for name in old["errors"].keys() & new["errors"].keys():
            sides = zip((old["errors"][name], new["errors"][name]), places, strict=True)
            both = np.array([np.array([side["totals"], side["weights"]], float)[:, place] for side, place in sides])
            if (weighed := (both[:, 1] > 0).all(axis=0)).any():
                errors[name] = both[:, :, weighed]
        counts = np.array(new["counts"], float)
        return cls(errors, len(places[0]), float(np.square(counts).sum() / counts.sum()))

    @property
    def interval_inflation(self) -> float:
        """The factor by which to widen an interval that treated repeated units as independent."""
        copies = round(self.count * self.repeats)
        return math.sqrt(self.repeats) * t_quantile(self.count - 1) / t_quantile(copies - 1)

    def mean(self, name: str) -> PairedTest | None:
        """A paired t-test of the metric, one-sided at 0.5%. None if it has too few per-unit errors."""
        if name not in self.errors or (metric := metric_named(name)) is None:
            return None
        degradation, (totals, weights) = metric.degradation, self.errors[name].swapaxes(0, 1)
        units, weight = totals.shape[1], weights.sum(axis=1, keepdims=True)
        with np.errstate(all="ignore"):
            means = totals.sum(axis=1, keepdims=True) / weight
            variance = np.square(np.subtract(*((totals - means * weights) / weight))).sum()
            worse = int(np.less(*(totals / weights)).sum())
        before, after = means.ravel().tolist()
        if units == 1:
            margin = before * _SINGLE_UNIT_MARGIN / math.sqrt(weight.min() if name == "kl" else 1) + _EPSILON
            return None if degradation.floor else PairedTest(before, after, margin, worse, units)
        if degradation.discrete:  # One gain and one loss are added, as in `Mean.difference`.
            variance += 2 / weight.min() ** 2
        margin = t_quantile(units - 1, 0.995) * math.sqrt(variance * units / (units - 1))
        return PairedTest(before, after, margin + _EPSILON, worse, units)

    def geometric_mean(self, name: str, tolerance: float, level: float = 0.975) -> PairedTest | None:
        """A one-sided paired t-test of the errors' logarithms, which is robust to a few large errors."""
        if name not in self.errors or (units := self.errors[name].shape[2]) < 2:
            return None
        totals, weights = self.errors[name].swapaxes(0, 1)
        with np.errstate(all="ignore"):
            logs = np.log(np.maximum(totals / weights, 0) + _EPSILON)
            before, after = np.exp(logs.mean(axis=1)).tolist()
            factor = np.exp(t_quantile(units - 1, level) * np.subtract(*logs).std(ddof=1) / math.sqrt(units))
        return PairedTest(before, after, before * (1 + tolerance) * float(factor - 1), int(np.less(*logs).sum()), units)


@dataclass(frozen=True)
class Verdict:
    """Which of two models does better in a metric, and whether that is beyond the noise, two-sided at 1%."""

    metric: str
    better: str
    worse: str
    significant: bool
    units: int  # the distinct units that the test paired


def paired_verdicts(reports: Mapping[str, Report]) -> list[Verdict]:
    """For each two models, and each metric that is a mean over units.

    A few large values would hide any difference in a skewed error such as KL, so its logarithms are tested.
    """
    verdicts = []
    for one, other in combinations(reports, 2):
        forward, back = (PairedUnits.of(reports[a].units, reports[b].units) for a, b in ((one, other), (other, one)))
        for name in reports[one].metrics:
            if not (forward and back and (test := forward.mean(name)) and math.isfinite(test.after - test.before)):
                continue
            better, worse, pairs = (one, other, forward) if test.after >= test.before else (other, one, back)
            is_skewed = (metric := metric_named(name)) and metric.skewed
            test = (pairs.geometric_mean(name, 0, 0.995) if is_skewed else pairs.mean(name)) or test
            is_real = test.units >= MIN_UNITS and test.after - test.before > test.margin
            verdicts.append(Verdict(name, better, worse, is_real, test.units))
    return verdicts
