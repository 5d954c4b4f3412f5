"""`--baseline`: whether quantizing costs more than it did in an earlier report on the same data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.base.documents import read_json_object
from quantkit.base.errors import InputError, brief, warn
from quantkit.base.paths import user_path
from quantkit.evaluation.gate import Check
from quantkit.evaluation.intervals import Estimate, t_quantile
from quantkit.evaluation.result import Report

# 1 where more is worse, and -1 where less is. Size is a choice and no regression: a requirement can hold it.
DIRECTIONS = {
    **dict.fromkeys(("kl", "kl_p99", "perplexity_ratio", "cosine_distance", "relative_error", "flips", "wer_delta"), 1),
    **dict.fromkeys(("top1_agreement", "accuracy_delta", "neighbour_overlap", "spearman_delta"), -1),
    **dict.fromkeys(("transcript_agreement", "sqnr_db", "weight_sqnr_db"), -1),
}
_NO_COST = {"perplexity_ratio": 1, "accuracy_delta": 0, "spearman_delta": 0, "wer_delta": 0}
_POSITIVE = ("kl", "cosine_distance", "relative_error")
_FEW_UNITS = 4
_WEIGHT_NOISE_DB = 0.5  # weights have no interval, and other values under one recipe move their error a little
_OPTIONS = {"window": "--window", "min_context": "--min-context"}


@dataclass(frozen=True)
class Baseline:
    name: str
    report: Report

    @classmethod
    def read(cls, source: str | Path | Report) -> Baseline:
        if isinstance(source, Report):
            return cls("the baseline", source)
        report = Report.from_dict(read_json_object(user_path(source)), source)
        if not all(math.isfinite(estimate.value) for estimate in report.metrics.values()):
            raise InputError(f"{source}: its figures are not finite, so it cannot be a baseline.")
        return cls(str(source), report)

    def check_comparable(self, task: str, data: Mapping[str, Any]) -> None:
        """The data's hash covers what was scored and how, and no path."""
        old = self.report.data
        if task != self.report.task:
            fault = f"its task is {brief(self.report.task)}, and this model's is {task}"
        elif differing := next((key for key in _OPTIONS if old.get(key) != data.get(key)), None):
            fault = f"{_OPTIONS[differing]} was {brief(old.get(differing))} there, and is {data.get(differing)} here"
        elif old.get("name") == data.get("name") and old.get("units") != data.get("units"):
            fault = f"it scored {old.get('units')} samples, and this run would score {data.get('units')} (see --limit)"
        elif old.get("hash") != data.get("hash"):
            fault = f"it scored other data, labels or tokens ({brief(old.get('name'))}) than this run would"
        else:
            return
        raise InputError(
            f"{self.name}: not a baseline for this run, as {fault}. Use the same data and options, or make a new one."
        )

    def checks(self, report: Report) -> list[Check]:
        self.check_comparable(report.task, report.data)
        old, new = _comparable(self.report), _comparable(report)
        shared = [name for name in new if name in old]
        if not self.report.metrics.keys() & set(shared):
            raise InputError(f"{self.name}: has none of this run's metrics, so it cannot be a baseline.")
        if 1 < (units := report.data.get("units", 0)) < _FEW_UNITS:
            warn(f"On {units} samples the noise is large, so the baseline catches only a gross regression. Use more.")
        return [_check(name, old[name], new[name]) for name in shared]

    def to_dict(self) -> dict[str, Any]:
        """What a later report keeps of it."""
        document = self.report.to_dict()
        return {"name": Path(self.name).name, **{key: document[key] for key in ("model", "quantized", "metrics")}}


def _comparable(report: Report) -> dict[str, Estimate]:
    found = {name: estimate for name, estimate in report.metrics.items() if name in DIRECTIONS}
    if "kl_p99" in found and not found["kl_p99"].reliable:  # its upper bound is then just the largest value seen
        del found["kl_p99"]
    for name in found.keys() & _POSITIVE:
        # On few units the lower bound is zero, under which no error is a regression. Such an error varies by factors.
        if (error := found[name]).low is not None and error.high:
            found[name] = replace(error, low=max(error.low, error.value * (error.value / error.high)))
    if weights := found.get("weight_sqnr_db"):
        half = _WEIGHT_NOISE_DB / 2
        found["weight_sqnr_db"] = replace(weights, low=weights.value - half, high=weights.value + half)
    if typical := _typical(report.spread, report.data.get("units", 0)):
        found[f"typical_{report.spread['metric']}"] = typical
    return found


def _typical(spread: Mapping[str, Any], units: int) -> Estimate | None:
    """The error's geometric mean, from its histogram.

    A few rows can widen the mean's interval until it hides any regression, but not this one's. It counts each unit as
    one observation, and is never surer than half a bin.
    """
    counts = np.array(spread.get("counts", ()), float)
    if units < 2 or not counts.sum():
        return None
    edges = np.log10(np.array(spread["edges"], float))
    middles = (edges[:-1] + edges[1:]) / 2
    mean = np.average(middles, weights=counts)
    error = math.sqrt(np.average((middles - mean) ** 2, weights=counts) / (units - 1))
    reach = max(t_quantile(units - 1) * error, (edges[1] - edges[0]) / 2)
    return Estimate(float(10**mean), float(10 ** (mean - reach)), float(10 ** (mean + reach)), True)


def _check(name: str, old: Estimate, new: Estimate) -> Check:
    """It fails where the whole of the new interval is worse than the whole of the old."""
    sign = DIRECTIONS.get(name, 1)
    worst_before, best_now = (old.high, new.low) if sign > 0 else (old.low, new.high)
    # A baseline that beat the float model was lucky, and its luck is not asked of later runs.
    luck = sign * max(sign * (_NO_COST.get(name, old.value) - old.value), 0)
    threshold, reason = old.value + luck, f"it was {old.value:.4g}"
    if worst_before is not None and best_now is not None:
        threshold = worst_before + luck + (new.value - best_now)
    passed = math.isfinite(new.value) and sign * new.value <= sign * threshold
    if not math.isfinite(new.value):
        reason = "the figure is not finite"
    elif worst_before is None or best_now is None:
        reason += "" if passed else ", and there is too little data to tell the change from noise"
    elif sign * new.value > sign * old.value:
        reason += f", and the change is {'within' if passed else 'beyond'} the noise"
    return Check(f"{name} no worse than the baseline", name, new.value, threshold, passed, reason)
