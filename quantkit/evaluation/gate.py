"""`--require`: parses requirements such as `kl<=0.005` or `kl.high<=0.005`, and checks metrics against them."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.base.errors import InputError, brief, suggestion, warn
from quantkit.base.units import parse_size
from quantkit.base.words import plural
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import CHANCE, Metric
from quantkit.evaluation.tasks import metric_named

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"([a-z_0-9.]{1,80}?)(?:\.(value|low|high))? ?(<=|>=|<|>) ?([-+.,\w ]{1,40}?) ?(%?)", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d\d?|\d{4,}))", re.ASCII)  # but not 1,005, which may be a thousand
_TYPESET = str.maketrans({"\u2264": "<=", "\u2265": ">=", "\u2212": "-"})
_MAX_GROWTH = 1000  # a check that needs this many times more data is reported as undecidable


@dataclass(frozen=True)
class Requirement:
    text: str
    metric: str
    bound: str  # "value", "low" or "high"
    comparison: str
    threshold: float

    @classmethod
    def parse(cls, text: object) -> Requirement:
        tidy = " ".join(text.translate(_TYPESET).split()) if isinstance(text, str) else ""
        match = _FORM.fullmatch(tidy.lower())
        threshold = _threshold(match[1], match[4], bool(match[5])) if match else math.nan
        if not match or not math.isfinite(threshold):
            raise InputError(
                f"{brief(text)} is not a requirement. "
                'Write a metric, <= or >=, and a finite number with a decimal point, in quotes: "kl<=0.005".'
            )
        return cls(tidy, match[1], match[2] or "value", match[3], threshold)

    @property
    def bare_metric(self) -> str:
        """The metric's name without a "float." or "quantized." prefix."""
        return self.metric.rpartition(".")[2]

    def holds(self, value: float) -> bool:
        return math.isfinite(value) and _COMPARISONS[self.comparison](value, self.threshold)


def _threshold(metric: str, text: str, percent: bool) -> float:
    text = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    if _NUMBER.fullmatch(text):
        return float(f"{float(text) / 100:.15g}") if percent else float(text)  # 0.7% is 0.007 to the last bit
    return parse_size(text) if metric.endswith("bytes") and not percent else math.nan


@dataclass(frozen=True)
class Check:
    """The outcome of one requirement, or of one comparison with a baseline."""

    requirement: str
    metric: str
    value: float | None
    threshold: float | None
    passed: bool
    reason: str = ""  # why it failed, if the numbers do not show it, or why the verdict is uncertain
    units_needed: int | None = None  # if it is uncertain, about how many windows or rows would decide it
    could_miss: float | None = None  # for a pass against a baseline, the worst value that might also pass

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def parse_requirements(texts: str | Iterable[str], known: Collection[str]) -> list[Requirement]:
    """Parse requirements, refuse those on unknown metrics, and warn of those that a useless model would meet."""
    requirements = [Requirement.parse(text) for text in (texts if _is_list(texts) else [texts])]
    check_metrics(requirements, known)
    for warning in bound_warnings(requirements):
        warn(warning)
    return requirements


def check_metrics(requirements: Iterable[Requirement], known: Collection[str]) -> None:
    for requirement in requirements:
        if requirement.metric not in known:
            raise InputError(
                f"{brief(requirement.text)}: there is no metric {requirement.metric!r} here."
                f"{suggestion(requirement.metric, known)} There are: {', '.join(n for n in known if '.' not in n)}."
            )


def parse_tolerance(given: object) -> float | None:
    """Parse --tolerance, a fraction of the baseline's error, from a number or from text such as "5%"."""
    if given is None:
        return None
    text = str(given).strip().lower()
    tolerance = _threshold("", text.removesuffix("%").strip(), text.endswith("%"))
    if not 0 <= tolerance < math.inf:
        raise InputError(
            f"tolerance must be a fraction of the baseline's error, such as 0.05 or 5%, not {brief(given)}."
        )
    if tolerance >= 1 and not text.endswith("%"):
        warn(f'A tolerance of {text} lets the error rise by {tolerance:.0%}. Did you mean "{text}%"?')
    return tolerance


def _is_list(texts: object) -> bool:
    return isinstance(texts, Iterable) and not isinstance(texts, str)


def judge(requirement: Requirement, estimates: Mapping[str, Estimate], units: int, unit: str = "sample") -> Check:
    """Check one requirement. `units` is the number of samples scored, and `unit` is their noun, such as "window"."""
    estimate = estimates.get(requirement.metric)
    value = None if estimate is None else getattr(estimate, requirement.bound)
    passed, needed = False, None
    if estimate is None:
        lacking = "it was not measured, as the data has no labels or too few, or the model no such output"
        reason = lacking if units else "accuracy was not measured"
    elif not math.isfinite(estimate.value):
        reason = "the figure is not finite"
    elif value is None:
        reason = "it has no interval, or there is too little data for one"
    else:
        passed = requirement.holds(value) and (estimate.reliable or requirement.bound == "value")
        reason, needed = _uncertainty(requirement, estimate, units, unit)
    return Check(requirement.text, requirement.metric, value, requirement.threshold, passed, reason, needed)


def _uncertainty(requirement: Requirement, estimate: Estimate, units: int, unit: str) -> tuple[str, int | None]:
    """The reason that more data might change the verdict, if any, and about how many units would decide it."""
    low, high, threshold = estimate.low, estimate.high, requirement.threshold
    if low is None or high is None:
        return "", None
    unreliable = "" if estimate.reliable else f"the interval is unreliable, as too few {plural(unit)} carry it"
    if requirement.holds(low) == requirement.holds(high):
        if not unreliable or not requirement.holds(estimate.value):
            return "", None
        return f"{unreliable}; try {_round_up(4 * units):,} {plural(unit)} or more", _round_up(4 * units)
    # An interval's width falls as 1/sqrt(n), and the part that is due to skew falls as 1/n.
    margin, half_widths = abs(threshold - estimate.value), (estimate.value - low, high - estimate.value)
    half_width = half_widths[requirement.holds(estimate.value) == requirement.holds(low)]
    growth = half_width / margin * max(min(half_widths) / margin, 1) if margin else math.inf
    if not growth < _MAX_GROWTH:
        needed, advice = None, "and so near the figure that no likely amount of data would decide it"
    else:
        needed = _round_up(max(units * growth, 4 * units if unreliable else units + 1))
        advice = f"and about {needed:,} {plural(unit)} would decide it"
    return "; ".join(filter(None, (unreliable, f"the threshold lies inside the interval, {advice}"))), needed


def _round_up(count: float) -> int:
    """Round up to two significant digits."""
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return math.ceil(count / step) * step


def finite_checks(estimates: Mapping[str, Estimate]) -> list[Check]:
    """A failed check if any metric is NaN or infinite, whatever the requirements are."""
    broken = next((name for name, estimate in estimates.items() if not math.isfinite(estimate.value)), None)
    reason = "a model's outputs hold NaN or infinite values"
    return [Check("finite outputs", broken, None, None, False, reason)] if broken else []


def bound_warnings(requirements: Sequence[Requirement]) -> list[str]:
    """A warning for each requirement that a useless model would meet. A two-sided range is taken as intended."""
    known = [(each, metric) for each in requirements if (metric := metric_named(each.bare_metric))]
    limited = {each.metric for each, metric in known if _limits_harm(each, metric)}
    checked = [(each, metric) for each, metric in known if _limits_harm(each, metric) or each.metric not in limited]
    return list(dict.fromkeys(filter(None, (_bound_warning(each, metric) for each, metric in checked))))


def _limits_harm(requirement: Requirement, metric: Metric) -> bool:
    """Whether the requirement bounds the metric on its worse side."""
    return requirement.comparison.startswith("<") == (metric.direction > 0)


def _allows_worst(metric: Metric, threshold: float) -> bool:
    return metric.worst is not None and metric.direction * (threshold - metric.worst) >= 0


def _bound_warning(requirement: Requirement, metric: Metric) -> str | None:
    name = requirement.bare_metric
    worse, worse_bound, operator_sign = ("higher", "high", "<") if metric.direction > 0 else ("lower", "low", ">")
    if not _limits_harm(requirement, metric):
        fault = f"faces the wrong way: a {worse} {name} is worse, so the worst model meets it"
    elif _allows_worst(metric, requirement.threshold):
        fault = "is so loose that the worst model meets it"
    elif requirement.bound not in ("value", worse_bound):
        fault = "bounds the interval's better end, so less data makes it easier to meet"
    else:
        return None
    bound = "" if requirement.bound == "value" else f".{worse_bound}"
    comparison = operator_sign + requirement.comparison[1:]
    if number := _intended_threshold(requirement, metric):
        return f'"{requirement.text}" {fault}. Did you mean "{requirement.metric}{bound}{comparison}{number}"?'
    return f'"{requirement.text}" {fault}. Put the worst {name} that you would accept after {comparison}.'


def _intended_threshold(requirement: Requirement, metric: Metric) -> str | None:
    """The threshold with its sign and percent sign corrected, or None if no correction makes it a real limit."""
    threshold = requirement.threshold
    written = requirement.text.rpartition(requirement.comparison)[2].strip()
    percent = written.endswith("%")
    if metric.worst == CHANCE and percent and CHANCE / 2 <= threshold < CHANCE:
        return written.removesuffix("%").strip()  # a fraction that was given a percent sign, such as 0.95%
    if metric.unchanged is None:
        threshold = abs(threshold)
    elif not _limits_harm(requirement, metric):
        threshold = metric.unchanged + metric.direction * abs(threshold - metric.unchanged)
    is_fraction = metric.worst is not None and 0 < abs(metric.worst) <= 2  # unlike decibels and bits
    if is_fraction and not percent and (abs(threshold) > 1 or _allows_worst(metric, threshold)):
        threshold, percent = threshold / 100, True
    if _allows_worst(metric, threshold) or (threshold == 0 and metric.unchanged is None):
        return None
    if threshold == requirement.threshold:
        return written
    return f"{100 * threshold:.12g}%" if percent else f"{threshold:.12g}"
