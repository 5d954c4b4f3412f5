"""The result of an evaluation, and its JSON form, from which every report format is rendered."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from quantkit.base.errors import InputError, brief
from quantkit.evaluation.gate import Check
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import SIZE_FIGURES

SCHEMA_VERSION = 1
_PARTS: dict[str, type] = {
    "samples": int,
    **dict.fromkeys(("model", "task", "summary"), str),
    **dict.fromkeys(("data", "recipe", "environment", "spread", "units", "schemes"), dict),
    **dict.fromkeys(("changed", "layers", "blocks", "warnings"), list),
}


def json_ready(value: Any) -> Any:
    """Convert to plain JSON values, with null for NaN and infinity."""
    if isinstance(value, dict):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return json_ready(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def figure_names(figures: Iterable[str]) -> list[str]:
    """The names that requirements can use for per-model figures. A bare name means the quantized model's."""
    return [f"{side}{name}" for name in (*figures, *SIZE_FIGURES) for side in ("", "quantized.", "float.")]


@dataclass(frozen=True)
class Report:
    """The result of `quantkit.evaluate`. docs/reports.md describes `to_dict()`."""

    model: str
    task: str  # "weights" where the architecture is unknown, so that nothing could be run
    samples: int  # scored predictions, such as tokens; data["units"] counts the windows or rows
    summary: str
    original: dict[str, Any]  # the float model's own figures
    quantized: dict[str, Any]
    metrics: dict[str, Estimate]
    checks: list[Check] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    spread: dict[str, Any] = field(default_factory=dict)  # the histogram of the main error
    changed: list[dict[str, Any]] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)
    blocks: list[dict[str, Any]] = field(default_factory=list)
    baseline: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)
    units: dict[str, Any] = field(default_factory=dict)  # each window's or row's error, for a paired baseline
    schemes: dict[str, list[str]] = field(default_factory=dict)  # the names of the weights that have each scheme
    outputs: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # each one's metrics, if there are several

    @classmethod
    def from_dict(cls, document: dict[str, Any], where: object = "The report") -> Self:
        """Read and validate a saved report's measurements. Its checks are not restored."""
        advice = "Give a file that `quantkit eval --report FILE.json` wrote."
        version = document.get("schema_version")
        if "jobs" in document:
            raise InputError(f"{where}: the report of a whole batch. Give one job's report.json, from its folder.")
        if "metrics" not in document or version is None:
            raise InputError(f"{where}: not the report of one evaluation. {advice}")
        if version != SCHEMA_VERSION:
            raise InputError(f"{where}: has schema version {brief(version)}, and this quantkit reads {SCHEMA_VERSION}.")
        try:
            parts = {name: _typed(document.get(name, kind()), kind) for name, kind in _PARTS.items()}
            _check_spread(parts["spread"])
            _check_units(parts["units"])
            for names in parts["schemes"].values():
                _list_of(names, str)
            _count(parts["data"].get("units", 0))
            metrics = _estimates(document["metrics"])
            outputs = {name: _estimates(each) for name, each in _typed(document.get("outputs", {}), dict).items()}
            original, quantized = _typed(document["float"], dict), _typed(document["quantized"], dict)
            _count(quantized["bytes"])
        except (KeyError, TypeError, OverflowError) as error:
            raise InputError(f"{where}: a damaged report ({type(error).__name__}: {error}). {advice}") from None
        return cls(original=original, quantized=quantized, metrics=metrics, outputs=outputs, **parts)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def estimates(self) -> dict[str, Estimate]:
        """Every metric and per-model figure, under each name that a requirement can use for it."""
        sides = (("float.", self.original), ("quantized.", self.quantized), ("", self.quantized))
        figures = {
            prefix + name: Estimate(math.nan if value is None else value)
            for prefix, side in sides
            for name, value in side.items()
            if isinstance(value, int | float) or value is None
        }
        return figures | self.metrics

    def to_dict(self) -> dict[str, Any]:
        document = {
            "schema_version": SCHEMA_VERSION,
            "model": self.model,
            "task": self.task,
            "samples": self.samples,
            "summary": self.summary,
            "float": self.original,
            "quantized": self.quantized,
            "metrics": {name: estimate.to_dict() for name, estimate in self.metrics.items()},
            "outputs": {
                output: {name: estimate.to_dict() for name, estimate in metrics.items()}
                for output, metrics in self.outputs.items()
            },
            "gate": {"passed": self.passed, "checks": [check.to_dict() for check in self.checks]},
            "data": self.data,
            "recipe": self.recipe,
            "environment": self.environment,
            "spread": self.spread,
            "changed": self.changed,
            "layers": self.layers,
            "blocks": self.blocks,
            "baseline": self.baseline,
            "warnings": self.warnings,
            "schemes": self.schemes,
            "units": self.units,
        }
        return dict(json_ready(document))


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{brief(value)} is not of type {kind.__name__}")
    return value


def _list_of(values: Any, kind: type) -> list[Any]:
    return [_typed(value, kind) for value in _typed(values, list)]


def _count(value: Any) -> None:
    if not 0 <= _typed(value, int) < 2**63:
        raise TypeError(f"{brief(value)} is not a count")


def _number(value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float)):
        raise TypeError(f"{brief(value)} is not a number")
    return float(value) if value is not None and math.isfinite(value) else None


def _estimates(items: Any) -> dict[str, Estimate]:
    return {name: _estimate(_typed(item, dict)) for name, item in _typed(items, dict).items()}


def _estimate(item: dict[str, Any]) -> Estimate:
    value, low, high = _number(item["value"]), _number(item.get("low")), _number(item.get("high"))
    return Estimate(math.nan if value is None else value, low, high, bool(item.get("reliable")))


def _check_units(units: dict[str, Any]) -> None:
    if not units:
        return
    keys, counts = _list_of(units["keys"], str), _list_of(units["counts"], int)
    errors = _list_of(list(_typed(units["errors"], dict).values()), dict)
    columns = [list(map(_number, _typed(each[part], list))) for each in errors for part in ("totals", "weights")]
    if any(len(column) != len(keys) for column in (counts, *columns)) or not all(0 < n < 2**63 for n in counts):
        raise TypeError("its units are malformed")


def _check_spread(spread: dict[str, Any]) -> None:
    if counts := _typed(spread.get("counts", []), list):
        edges = _typed(spread["edges"], list)
        _typed(spread["metric"], str)
        for count in counts:
            _count(count)
        if len(edges) != len(counts) + 1 or not all(1e-30 < (_number(edge) or 0) < 1e30 for edge in edges):
            raise TypeError("its spread is not a histogram")
