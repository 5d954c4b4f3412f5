"""Requirements, such as `kl<=0.005` or `kl.high<=0.005`, and their verdicts."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from quantkit.base.errors import InputError, brief, suggestion
from quantkit.evaluation.intervals import Estimate

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"([a-z_0-9.]{1,80}?)(?:\.(value|low|high))?\s{0,9}(<=|>=|<|>)\s{0,9}([-+.\de]{1,40})(%?)", re.ASCII)


@dataclass(frozen=True)
class Requirement:
    text: str
    metric: str
    bound: str  # "value", "low" or "high"
    comparison: str
    threshold: float

    @classmethod
    def parse(cls, text: object) -> Requirement:
        match = _FORM.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        try:
            threshold = float(match[4]) / (100 if match[5] else 1) if match else math.nan
        except ValueError:
            threshold = math.nan
        if not match or not math.isfinite(threshold):
            raise InputError(
                f'{brief(text)} is not a requirement. Write a metric, <= or >=, and a finite number, in quotes: "kl<=0.005".'
            )
        return cls(str(text).strip(), match[1], match[2] or "value", match[3], threshold)

    def holds(self, value: float) -> bool:
        return math.isfinite(value) and _COMPARISONS[self.comparison](value, self.threshold)


@dataclass(frozen=True)
class Check:
    requirement: str
    metric: str
    value: float | None
    threshold: float | None
    passed: bool
    reason: str = ""  # why it failed, where the numbers do not say; or why a pass is in doubt
    units_needed: int | None = None  # about how many windows or rows would decide it, where these do not

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def parse_requirements(texts: str | Iterable[str], known: Collection[str]) -> list[Requirement]:
    """Refuse, before any work, a requirement that could never be judged."""
    requirements = [Requirement.parse(text) for text in ([texts] if isinstance(texts, str) else texts)]
    for requirement in requirements:
        if requirement.metric not in known:
            raise InputError(
                f"{brief(requirement.text)}: there is no metric {requirement.metric!r} here."
                f"{suggestion(requirement.metric, known)} There are: {', '.join(n for n in known if '.' not in n)}."
            )
    return requirements


def judge(requirement: Requirement, estimates: Mapping[str, Estimate], units: int) -> Check:
    estimate = estimates.get(requirement.metric) if units else None
    value = None if estimate is None else getattr(estimate, requirement.bound)
    passed, needed = False, None
    if estimate is None:
        reason = "it was not measured, as the data has no labels for it" if units else "nothing was scored"
    elif not math.isfinite(estimate.value):
        reason = "the figure is not finite"
    elif value is None:
        reason = "it has no interval, or there is too little data for one"
    else:
        needed = _units_to_decide(estimate, requirement.threshold, units)
        unreliable = requirement.bound != "value" and not estimate.reliable
        passed = requirement.holds(value) and not unreliable
        doubts = ["the interval is unreliable, as too few windows or rows carry it"] * unreliable
        if needed is not None:
            doubts.append(
                f"the threshold lies inside the interval; about {needed / units:.3g} times the data would decide it"
            )
        reason = "; ".join(doubts)
    return Check(requirement.text, requirement.metric, value, requirement.threshold, passed, reason, needed)


def _units_to_decide(estimate: Estimate, threshold: float, units: int) -> int | None:
    """An interval narrows with the root of the data. None where it already lies on one side of the threshold."""
    if estimate.low is None or estimate.high is None or not estimate.low < threshold < estimate.high:
        return None
    reach = (estimate.high if threshold > estimate.value else estimate.low) - estimate.value
    margin = threshold - estimate.value
    return math.ceil(units * min(abs(reach / margin), 1e3) ** 2) if margin else None


def finite_checks(estimates: Mapping[str, Estimate]) -> list[Check]:
    """An output that overflowed fails the gate, whatever was required."""
    broken = next((name for name, estimate in estimates.items() if math.isnan(estimate.value)), None)
    reason = "a model's outputs hold NaN or infinite values"
    return [Check("finite outputs", broken, None, None, False, reason)] if broken else []
