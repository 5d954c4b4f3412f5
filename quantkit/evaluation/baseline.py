"""`--baseline`: checks whether any metric has regressed since an earlier report on the same data."""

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
from quantkit.base.words import counted, plural
from quantkit.data.tasks.options import flag_of
from quantkit.evaluation.accumulators import MIN_UNITS
from quantkit.evaluation.gate import Check
from quantkit.evaluation.intervals import Estimate, t_quantile
from quantkit.evaluation.metrics import SIZE_METRICS, Degradation
from quantkit.evaluation.paired import PairedTest, PairedUnits
from quantkit.evaluation.result import Report
from quantkit.evaluation.tasks import known_metrics, metric_named
from quantkit.evaluation.weight_error import Schemes

DEFAULT_TOLERANCE = 0.05
_WEIGHT_MARGIN_DB = 0.5  # weight SQNR has no interval, and varies a little between checkpoints with one recipe
_OPTIONS = (
    *("window", "min_context", "shots", "chat", "template", "max_new_tokens", "stop", "answer_pattern"),
    *("query_prefix", "document_prefix", "candidates"),
)


@dataclass(frozen=True)
class Baseline:
    name: str
    report: Report

    @classmethod
    def read(cls, source: str | Path | Report) -> Baseline:
        if isinstance(source, Report):
            name, report = "the baseline", source
        else:
            name, report = str(source), Report.from_dict(read_json_object(user_path(source)), source)
        if not all(math.isfinite(estimate.value) for estimate in report.metrics.values()):
            raise InputError(f"{name}: its figures are not finite, so it cannot be a baseline.")
        return cls(name, report)

    def check_comparable(self, task: str, data: Mapping[str, Any]) -> None:
        """Refuse a baseline with another task, other data or other scoring options. Paths may differ."""
        old = self.report.data
        if task != self.report.task:
            fault = f"its task is {brief(self.report.task)}, and this run's is {task}"
        elif differing := next((key for key in _OPTIONS if old.get(key) != data.get(key)), None):
            fault = (
                f"{flag_of(differing)} was {brief(old.get(differing))} there, and is {brief(data.get(differing))} here"
            )
        elif old.get("name") == data.get("name") and old.get("units") != data.get("units"):
            fault = f"it scored {old.get('units')} samples, and this run would score {data.get('units')} (see --limit)"
        elif old.get("hash") != data.get("hash") or old.get("tags_hash") not in (None, data.get("tags_hash")):
            fault = f"it scored other data, labels or tokens ({brief(old.get('name'))}) than this run would"
        else:
            return
        raise InputError(
            f"{self.name}: not a baseline for this run, as {fault}. Use the same data and options, or make a new one."
        )

    def to_dict(self) -> dict[str, Any]:
        """The parts of the baseline that the new report includes."""
        document = self.report.to_dict()
        return {"name": Path(self.name).name, **{key: document[key] for key in ("model", "quantized", "metrics")}}

    def checks(self, report: Report, tolerance: float | None = None) -> list[Check]:
        return self.compare(report, tolerance)[0]

    def compare(self, report: Report, tolerance: float | None = None) -> tuple[list[Check], dict[str, Any]]:
        """The checks, and the report's "baseline" entry. The default tolerance applies only to paired comparisons."""
        self.check_comparable(report.task, report.data)
        if not any(map(_is_compared, self.report.metrics.keys() & report.metrics.keys())):
            raise InputError(f"{self.name}: has none of this run's metrics, so it cannot be a baseline.")
        pairs, unit = PairedUnits.of(self.report.units, report.units), report.data.get("unit", "sample")
        if tolerance is None:
            tolerance = DEFAULT_TOLERANCE if pairs else 0.0
        units = pairs.count if pairs else report.data.get("units", 0)
        scope = counted(units, f"distinct {unit}" if pairs and pairs.repeats > 1 else unit)
        if 0 < units < MIN_UNITS and (pairs or units > 1):
            warn(f"On {scope} the noise is large, so the baseline catches only a gross regression. Use more.")
        name, note = Path(self.name).name, ""
        if pairs:
            checks, missed = _paired_checks(self.report, report, pairs, tolerance)
            note = f"Paired with {name} on {scope}, with a tolerance of {100 * tolerance:.12g}%.{missed}"
        else:
            old, new = (_comparable(each) | _geometric_mean(each) for each in (self.report, report))
            checks = [_interval_check(key, old[key], new[key], tolerance) for key in new if key in old]
            if units:
                note = (
                    f"{name} keeps no errors for this run's {plural(unit)}, so only whole intervals are compared, "
                    "which misses smaller regressions. Write the baseline again with --report for a paired comparison."
                )
        if not checks:
            raise InputError(f"{self.name}: no metric can be compared with it on {scope}. Use more data.")
        return checks, {
            **self.to_dict(),
            "paired_units": pairs.count if pairs else 0,
            "tolerance": tolerance,
            "note": note,
            "changed_layers": changed_layers(self.report.schemes, report.schemes),
        }


def _is_compared(name: str) -> bool:
    return metric_named(name) is not None and name not in SIZE_METRICS


def _degradation(name: str) -> Degradation:
    """`name` is a metric, or its geometric mean, such as `typical_kl`."""
    metric = metric_named(name.removeprefix("typical_"))
    assert metric is not None
    return metric.degradation


def _paired_checks(baseline: Report, report: Report, pairs: PairedUnits, tolerance: float) -> tuple[list[Check], str]:
    """The checks and, if all pass, a sentence on how large a rise in the main error they could have missed."""
    old, new, unit = _comparable(baseline), _comparable(report), report.data.get("unit", "sample")
    checks: dict[str, Check] = {}
    for name in (name for name in new if name in old):
        found = []
        if test := pairs.mean(name):
            found.append(_paired_check(name, old[name].value, new[name].value, test, tolerance, unit))
        # Comparing intervals also covers metrics that are not means, and units beyond those that a report stores.
        if pairs.count >= MIN_UNITS and old[name].low is not None and new[name].low is not None:
            found.append(_interval_check(name, old[name], new[name], tolerance, pairs.interval_inflation))
        if found:
            checks[name] = min(found, key=lambda check: check.passed)
    main = report.spread.get("metric", "")
    before = {main: old[main].value} if main in checks else {}
    if test := pairs.geometric_mean(main, tolerance):
        name = f"typical_{main}"
        before[name], after = map(_degradation(main).to_metric, (test.before, test.after))
        checks[name] = _paired_check(name, before[name], after, test, tolerance, unit)
    rises = [
        f"{worst / value - 1:,.0%} in {key}"
        for key, value in before.items()
        if value > 0 and (worst := checks[key].could_miss)
    ]
    passed = all(check.passed for check in checks.values())
    missed = f" This data could have missed a rise of up to {' or '.join(rises)}." if passed and rises else ""
    return list(checks.values()), missed


def _paired_check(name: str, old: float, new: float, test: PairedTest, tolerance: float, unit: str) -> Check:
    """A check that fails if the degradation rose by more than the tolerance plus the test's margin."""
    degradation, rise = _degradation(name), test.after - test.before
    allowed = degradation.allowance(test.before, tolerance)
    passed = math.isfinite(new) and rise <= allowed + test.margin
    threshold = degradation.to_metric(degradation.from_metric(new) - rise + allowed + test.margin)
    worst = degradation.to_metric(degradation.from_metric(old) + max(rise, allowed) + test.margin)
    why = f"the change is beyond the noise: worse in {test.worse:,} of {counted(test.units, unit)}"
    return _check(name, old, new, threshold, worst if passed else None, why)


def _interval_check(name: str, old: Estimate, new: Estimate, tolerance: float, inflation: float = 1.0) -> Check:
    """A check that fails if the new interval is entirely worse than the old one, by more than the tolerance."""
    degradation = _degradation(name)
    sign, before = degradation.direction, degradation.from_metric(old.value)
    tolerated = before + degradation.allowance(before, tolerance)
    allowed = abs(degradation.to_metric(tolerated) - degradation.to_metric(before))
    worst_before, best_now = (old.high, new.low) if sign > 0 else (old.low, new.high)
    margin, why = 0.0, "there is too little data to tell the change from noise"
    if worst_before is not None and best_now is not None:
        margin = inflation * sign * (worst_before - old.value + new.value - best_now)
        why = "the change is beyond the noise"
    threshold = old.value + sign * (allowed + margin)
    passed = math.isfinite(new.value) and sign * new.value <= sign * threshold
    worst = old.value + sign * (max(sign * (new.value - old.value), allowed) + margin)
    return _check(name, old.value, new.value, threshold, worst if passed else None, why)


def _check(name: str, old: float, new: float, threshold: float, could_miss: float | None, why_failed: str) -> Check:
    """Build the check of one metric. `could_miss` is None if it failed."""
    if could_miss is not None:
        move = "rise" if _degradation(name).direction > 0 else "fall"
        reason = f"it was {old:.4g}, and this data could miss a {move} to {could_miss:.4g}"
    else:
        reason = f"it was {old:.4g}, and {why_failed}" if math.isfinite(new) else "the figure is not finite"
    requirement = f"{name} no worse than the baseline"
    return Check(requirement, name, new, threshold, could_miss is not None, reason, could_miss=could_miss)


def _comparable(report: Report) -> dict[str, Estimate]:
    """The metrics to compare with a baseline, with their intervals adjusted for that comparison."""
    found = {name: estimate for name, estimate in report.metrics.items() if _is_compared(name)}
    if "kl_p99" in found and not found["kl_p99"].reliable:  # its upper bound is then just the largest value seen
        del found["kl_p99"]
    for name in [name for name, metric in known_metrics().items() if metric.skewed and name in found]:
        # With few units the lower bound is zero, which would hide any regression. Mirror the upper one in log space.
        if (error := found[name]).low is not None and error.high:
            found[name] = replace(error, low=max(error.low, error.value * (error.value / error.high)))
    if weights := found.get("weight_sqnr_db"):
        half = _WEIGHT_MARGIN_DB / 2
        found["weight_sqnr_db"] = replace(weights, low=weights.value - half, high=weights.value + half)
    return found


def _geometric_mean(report: Report) -> dict[str, Estimate]:
    """The main error's geometric mean, estimated from its histogram, for an unpaired comparison.

    A few outliers can widen the arithmetic mean's interval until it hides any regression, but not this one. Each unit
    counts as one observation, and the interval is at least one bin wide.
    """
    spread, units = report.spread, report.data.get("units", 0)
    counts = np.array(spread.get("counts", ()), float)
    if units < 2 or not counts.sum() or not _is_compared(spread["metric"]):
        return {}
    edges = np.log10(np.array(spread["edges"], float))
    middles = (edges[:-1] + edges[1:]) / 2
    mean = np.average(middles, weights=counts)
    error = math.sqrt(np.average((middles - mean) ** 2, weights=counts) / (units - 1))
    half_width = max(t_quantile(units - 1) * error, (edges[1] - edges[0]) / 2)
    typical = Estimate(float(10**mean), float(10 ** (mean - half_width)), float(10 ** (mean + half_width)), True)
    return {f"typical_{spread['metric']}": typical}


def changed_layers(old: Schemes, new: Schemes) -> list[dict[str, str]]:
    """The weights whose scheme differs between two reports. Empty if either report does not record its schemes."""
    if not (old and new):
        return []
    before, after = ({name: scheme for scheme, names in side.items() for name in names} for side in (old, new))
    return [
        {"name": name, "baseline": before.get(name, "float"), "scheme": after.get(name, "float")}
        for name in after | before
        if before.get(name) != after.get(name)
    ]
