"""`--metric`: a user's own score, as a function of one model's outputs and the labels. More is better."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.architectures.custom import import_named
from quantkit.base.errors import InputError, brief, user_code_error, warn
from quantkit.data.tasks.options import TaskOptions
from quantkit.evaluation.accumulators import Accumulators, Mean
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.paired_scores import MIN_ROWS, jackknife
from quantkit.evaluation.tasks import known_metrics
from quantkit.evaluation.tasks.base import Scores
from quantkit.evaluation.tasks.scoring import change_clause

_GROUPS = 50  # The jackknife calls the function twice for each.


@dataclass(frozen=True)
class CustomMetric:
    name: str
    function: Callable[..., Any]

    @classmethod
    def of(cls, options: TaskOptions) -> CustomMetric | None:
        """The score has its function's name, behind "custom_" if a built-in metric has that name."""
        if (given := options.metric) is None:
            return None
        name = given.rpartition(":")[2] if isinstance(given, str) else getattr(given, "__name__", "")
        name = name.lower() if re.fullmatch(r"\w{1,60}", name, re.ASCII) else "custom"
        is_taken = any(each in known_metrics() for each in (name, f"{name}_delta"))
        return cls("custom_" * is_taken + name, import_named(given, "--metric") if isinstance(given, str) else given)

    @property
    def names(self) -> list[str]:
        """Those that a requirement may use."""
        figures = [side + self.name for side in ("", "quantized.", "float.")]
        return [f"{self.name}_delta", f"{self.name}_flips", *figures]

    def add_to(self, scores: Scores, accumulated: Accumulators) -> Scores:
        """A function that gives a number for each row also gets flips, and a paired test against a baseline."""
        entries = accumulated["metric_rows"].kept()
        if len(entries) < accumulated["metric_count"].value:
            warn(f"--metric is measured on a sample of {len(entries):,} rows.")
        entries = [each for each in entries if each[1][0] is not None] or entries
        keys, count = [key for key, _ in entries], len(entries)
        labels, *sides = (_column(column) for column in zip(*(row for _, row in entries), strict=True))
        first, second = (self._call(side, labels, np.arange(count)) for side in sides)
        if not np.isfinite([first, second]).all():
            raise InputError(f"--metric: {self.name} returned NaN or infinity, on outputs that are finite.")
        groups, flips = np.arange(count) % _GROUPS, {}
        others = [np.flatnonzero(groups != group) for group in range(min(count, _GROUPS))] if count > 1 else []
        if first.ndim:
            partial = [(second - first)[rows].mean() for rows in others]
            flips[f"{self.name}_flips"] = Mean.of(first != second).proportion()
            accumulated["units"].add(f"{self.name}_delta", dict(zip(keys, (first - second).tolist(), strict=True)))
        else:
            partial = [self._call(sides[1], labels, rows) - self._call(sides[0], labels, rows) for rows in others]
        before, after = float(first.mean()), float(second.mean())
        # How far a row's score may move. The interval allows for such a change, even if none has shown yet.
        scale = max(np.abs(first).max(), np.abs(second).max())
        scale = 1 if 0.1 < scale < 1 else scale
        is_discrete = not flips or bool((first == second).any())
        delta = jackknife(after - before, np.array(partial), count / scale if scale and is_discrete else math.inf)
        delta = Estimate(delta.value, delta.low, delta.high, delta.reliable and count >= MIN_ROWS)
        return replace(
            scores,
            original=scores.original | {self.name: before},
            quantized=scores.quantized | {self.name: after},
            metrics=scores.metrics | {f"{self.name}_delta": delta} | flips,
            sentence=scores.sentence + change_clause(self.name, before, after, delta, is_percent=False),
        )

    def _call(self, outputs: Any, labels: Any, rows: np.ndarray) -> np.ndarray:
        outputs, labels = (
            each[rows] if isinstance(each, np.ndarray) else [each[at] for at in rows] for each in (outputs, labels)
        )
        try:
            result = self.function(outputs, None if labels[0] is None else labels)
        except Exception as error:
            plain = InputError(f"--metric: {self.name}(outputs, labels) raised {type(error).__name__}: {error}")
            raise user_code_error(error, "--metric") or plain from error
        with contextlib.suppress(TypeError, ValueError):
            if result is not None and (values := np.asarray(result, np.float64)).shape in ((), rows.shape):
                return values
        raise InputError(f"--metric: {self.name} must return a number, or one for each row, not {brief(result)}.")


def _column(values: Sequence[Any]) -> Any:
    """Numbers, and arrays of one shape, become one array."""
    is_numeric = all(isinstance(each, int | float | np.ndarray | np.generic) for each in values)
    return np.array(values) if is_numeric and len({np.shape(each) for each in values}) == 1 else list(values)


def with_custom_metric(scores: Scores, accumulated: Accumulators, options: TaskOptions) -> Scores:
    is_finite = math.isfinite(next(iter(scores.metrics.values())).value)
    return metric.add_to(scores, accumulated) if is_finite and (metric := CustomMetric.of(options)) else scores
