"""The error of each unit (a window, row or file). Reports store these for the paired test of `--baseline`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantkit.data.samples import Sample

KEPT_UNITS = 2000
_DIGITS = 6

ErrorsByMetric = dict[str, tuple[ArrayLike, ArrayLike]]
"""For each metric: every unit's total degradation (see metrics.py) and its weight, such as its number of tokens."""

_Row = Mapping[str, tuple[float, float]]


@dataclass
class UnitErrors:
    """Accumulates the errors of the distinct units with the smallest input hashes, which are the same in every run."""

    units: dict[int, tuple[int, _Row]] = field(default_factory=dict)  # by hash: how often it occurs, and its errors

    @classmethod
    def of(cls, samples: Sequence[Sample], errors: ErrorsByMetric) -> UnitErrors:
        columns = {name: np.column_stack(np.broadcast_arrays(*pair)).tolist() for name, pair in errors.items()}
        kept = cls()
        for index, sample in enumerate(samples):
            row = {name: tuple(column[index]) for name, column in columns.items()}
            kept.merge(cls({sample.key: (1, row)}))
        return kept

    def merge(self, later: UnitErrors) -> None:
        for key, (count, row) in later.units.items():
            earlier_count, first_row = self.units.get(key, (0, row))
            self.units[key] = (earlier_count + count, first_row)
        if len(self.units) > 1.1 * KEPT_UNITS:
            self.units = self._kept()

    def add(self, name: str, errors: Mapping[int, float]) -> None:
        """Give the units that are kept their error in one more metric."""
        for key in errors.keys() & self.units.keys():
            count, row = self.units[key]
            self.units[key] = (count, {**row, name: (errors[key], 1)})

    def _kept(self) -> dict[int, tuple[int, _Row]]:
        return {key: self.units[key] for key in sorted(self.units)[:KEPT_UNITS]}

    def to_dict(self) -> dict[str, Any]:
        """The report's "units". A unit that lacks a metric, such as a row with no label, has weight zero for it."""
        kept = self._kept()
        rows = [row for _, row in kept.values()]
        errors = {}
        for name in sorted({name for row in rows for name in row}):
            totals, weights = zip(*(row.get(name, (0, 0)) for row in rows), strict=True)
            if any(weights):
                errors[name] = {"totals": _rounded(totals), "weights": _rounded(weights)}
        keys, counts = [f"{key:016x}" for key in kept], [count for count, _ in kept.values()]
        return {"cap": KEPT_UNITS, "keys": keys, "counts": counts, "errors": errors}


def _rounded(values: Sequence[float]) -> list[float]:
    return [float(f"{value:.{_DIGITS}g}") for value in values]
