"""Streaming statistics. They merge, so memory does not grow with the data, and workers can each take a part of it.

A unit is an independent observation, such as a window of text or a row. An item is one value in it, such as a token's.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.evaluation.intervals import Estimate, skewed_interval, t_quantile, wilson_interval

MIN_UNITS = 4
_ENOUGH_EFFECTIVE_UNITS = 40
_MIN_SKEW = 1.0
_ORDERS = np.arange(5)


Accumulators = dict[str, Any]
"""Accumulators by name. Each has a `merge` method, which `merge_into` calls."""


@dataclass
class Count:
    value: int = 0

    def merge(self, later: Count) -> None:
        self.value += later.value


@dataclass
class Counts:
    counts: Counter[Any] = field(default_factory=Counter)

    def merge(self, later: Counts) -> None:
        self.counts.update(later.counts)


@dataclass
class Mean:
    """The mean over items, with a confidence interval that treats each unit as a cluster.

    `moments[a, b]` is the sum over units of total^a * items^b.
    """

    moments: np.ndarray = field(default_factory=lambda: np.zeros((5, 5)))

    @classmethod
    def of(cls, totals: Any, items: Any = 1) -> Mean:
        """Build from each unit's total and its number of items."""
        totals, items = np.broadcast_arrays(np.asarray(totals, np.float64), np.asarray(items, np.float64))
        with np.errstate(all="ignore"):
            return cls((totals[:, None, None] ** _ORDERS[:, None] * items[:, None, None] ** _ORDERS).sum(axis=0))

    def merge(self, later: Mean) -> None:
        with np.errstate(all="ignore"):
            self.moments = self.moments + later.moments

    @property
    def units(self) -> int:
        return int(self.moments[0, 0])

    @property
    def items(self) -> int:
        return int(self.moments[0, 1])

    @property
    def value(self) -> float:
        return float(self.moments[1, 0] / self.moments[0, 1]) if self.moments[0, 1] else math.nan

    @property
    def total(self) -> float:
        return float(self.moments[1, 0])

    def _residuals(self, order: int) -> float:
        """The sum over units of (total - mean * items)^order."""
        terms = (math.comb(order, b) * (-self.value) ** b * self.moments[order - b, b] for b in range(order + 1))
        return float(sum(terms))

    def _standard_error(self) -> float | None:
        if self.units < 2 or not self.moments[0, 1] or not np.isfinite(self.moments).all():
            return None
        return math.sqrt(max(self._residuals(2), 0) * self.units / (self.units - 1)) / float(self.moments[0, 1])

    def estimate(self, signed: bool = False) -> Estimate:
        """The mean and its interval, for a non-negative error such as KL, or for a `signed` difference."""
        error = self._standard_error()
        if error is None:
            return Estimate(self.value)
        squares = self._residuals(2)
        if squares <= 1e-6 * self.moments[2, 0]:  # With so little variance, the higher moments are rounding error.
            skew, effective = 0.0, float(self.units)
        else:
            skew = self._residuals(3) / squares**1.5
            effective = 3 * squares**2 / self._residuals(4) if signed else self.moments[1, 0] ** 2 / self.moments[2, 0]
        if not signed:  # Errors have a long upper tail, even if a small sample does not show it.
            skew = max(skew, _MIN_SKEW / math.sqrt(self.units))
        low, high = skewed_interval(self.value, error, skew, self.units)
        # If a few units dominate the sum, the effective sample size is small and the tail is undersampled.
        reliable = self.units >= MIN_UNITS and effective >= min(_ENOUGH_EFFECTIVE_UNITS, 0.6 * self.units)
        return Estimate(self.value, low if signed else max(low, 0.0), high, bool(reliable))

    def difference(self, min_units: int = MIN_UNITS) -> Estimate:
        """The mean and its interval, for paired differences in counts of mistakes.

        One gain and one loss are added (Bonett and Price, 2012), so that the interval never has zero width.
        """
        if self._standard_error() is None:
            return Estimate(self.value)
        padded = Mean(self.moments + Mean.of([-1, 1], self.items / self.units).moments)
        half = t_quantile(padded.units - 1) * (padded._standard_error() or 0.0)
        low, high = min(padded.value - half, self.value), max(padded.value + half, self.value)
        return Estimate(self.value, low, high, self.units >= min_units)

    def proportion(self) -> Estimate:
        """The mean and its Wilson interval, for items that are each 0 or 1."""
        error = self._standard_error()
        if error is None:
            return Estimate(self.value)
        return Estimate(
            self.value, *wilson_interval(self.value, error, self.items, self.units), self.units >= MIN_UNITS
        )


_BINS_PER_DECADE = 200
_MIN_POWER, _MAX_POWER = -12, 4
_EDGES = np.logspace(_MIN_POWER, _MAX_POWER, (_MAX_POWER - _MIN_POWER) * _BINS_PER_DECADE + 1)


@dataclass
class Distribution:
    """A histogram of the items' errors, in fixed bins 1.2% wide. Its quantiles have Woodruff intervals."""

    # For each edge, sums over units of: a, a^2 and a * items, where a counts a unit's items above the edge.
    above: np.ndarray = field(default_factory=lambda: np.zeros((3, len(_EDGES)), np.int64))
    units: int = 0
    items: int = 0
    squared_items: int = 0
    finite: bool = True

    @classmethod
    def of(cls, units: Iterable[Any]) -> Distribution:
        """Build from each unit's array of errors."""
        total = cls()
        for unit in units:
            values = np.sort(np.atleast_1d(unit))
            count, above = len(values), len(values) - np.searchsorted(values, _EDGES, side="right")
            finite = bool(np.isfinite(values).all())
            total.merge(cls(np.stack([above, above * above, above * count]), 1, count, count * count, finite))
        return total

    def merge(self, later: Distribution) -> None:
        self.above = self.above + later.above
        self.units += later.units
        self.items += later.items
        self.squared_items += later.squared_items
        self.finite &= later.finite

    def _edge(self, tail: float) -> int:
        """The index of the first edge that at most the fraction `tail` of the items exceed."""
        return min(int(np.searchsorted(-self.above[0], -tail * self.items * (1 + 1e-12))), len(_EDGES) - 1)

    def _value(self, tail: float) -> float:
        edge = self._edge(tail)
        return float(_EDGES[edge]) if edge else 0.0

    def quantile(self, level: float) -> Estimate:
        if not (self.finite and self.items):
            return Estimate(math.nan)
        tail = 1 - level
        if self.units < 2:
            return Estimate(self._value(tail))
        total, squares, mixed = map(float, self.above[:, self._edge(tail)])
        seen = total / self.items
        residuals = max(squares - 2 * seen * mixed + seen**2 * self.squared_items, 0)
        error = math.sqrt(residuals * self.units / (self.units - 1)) / self.items
        low, high = wilson_interval(tail, error, self.items, self.units)
        reliable = self.units >= MIN_UNITS and low * self.items >= 1  # or the bound lies past the largest item
        return Estimate(self._value(tail), self._value(high), self._value(low), reliable)

    def histogram(self) -> dict[str, list[float]]:
        """A coarser histogram for reports, with four bins per decade. The first bin includes all smaller values."""
        step = _BINS_PER_DECADE // 4
        counts = -np.diff([self.items, *self.above[0, step:-1:step], 0])
        used = np.flatnonzero(counts)
        first, last = (used[0], used[-1] + 1) if used.size and self.finite else (0, 0)
        return {"edges": _EDGES[::step][first : last + 1].tolist(), "counts": counts[first:last].tolist()}


@dataclass
class TopK:
    """The entries with the largest "change". Ties keep their order, and NaN counts as the largest."""

    entries: list[dict[str, Any]] = field(default_factory=list)
    capacity: int = 8

    def __post_init__(self) -> None:
        self.entries.sort(key=lambda entry: -math.inf if math.isnan(entry["change"]) else -entry["change"])
        del self.entries[self.capacity :]

    def merge(self, later: TopK) -> None:
        self.entries = TopK(self.entries + later.entries, self.capacity).entries


@dataclass
class Reservoir:
    """A bounded random sample, for statistics that cannot be streamed: the entries with the smallest hashes."""

    entries: list[tuple[int, Any]]
    capacity: int
    distinct: bool = False  # whether entries with the same hash count once

    def merge(self, later: Reservoir) -> None:
        self.entries += later.entries
        if len(self.entries) > self.capacity * 1.1:
            self._trim()

    def _trim(self) -> None:
        entries = dict(reversed(self.entries)).items() if self.distinct else self.entries
        self.entries = sorted(entries, key=lambda entry: entry[0])[: self.capacity]

    def kept(self) -> list[tuple[int, Any]]:
        self._trim()
        return self.entries

    def values(self) -> np.ndarray:
        return np.array([value for _, value in self.kept()])
