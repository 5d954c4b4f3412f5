"""The result of an evaluation. Every rendering is made from its JSON form."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.evaluation.gate import Check
from quantkit.evaluation.intervals import Estimate

SCHEMA_VERSION = 1
SIZE_FIGURES = ("bytes", "bits_per_weight")


def json_ready(value: Any) -> Any:
    """Plain JSON values, with null for what is not finite."""
    if isinstance(value, dict):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return json_ready(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def figure_names(figures: tuple[str, ...]) -> list[str]:
    """How requirements name the figures that each model has. A bare name means the quantized model's."""
    return [f"{side}{name}" for name in (*figures, *SIZE_FIGURES) for side in ("", "quantized.", "float.")]


@dataclass(frozen=True)
class Report:
    """What `quantkit.evaluate` returns. docs/reports.md describes `to_dict()`."""

    model: str
    task: str  # "weights" where the architecture is unknown, so that nothing could be run
    samples: int
    summary: str
    original: dict[str, Any]
    quantized: dict[str, Any]
    metrics: dict[str, Estimate]
    checks: list[Check] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    spread: dict[str, Any] = field(default_factory=dict)
    changed: list[dict[str, Any]] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def estimates(self) -> dict[str, Estimate]:
        """All that a requirement can name."""
        sides = (("float.", self.original), ("quantized.", self.quantized), ("", self.quantized))
        figures = {
            prefix + name: Estimate(value)
            for prefix, side in sides
            for name, value in side.items()
            if isinstance(value, int | float)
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
            "gate": {"passed": self.passed, "checks": [check.to_dict() for check in self.checks]},
            "data": self.data,
            "recipe": self.recipe,
            "environment": self.environment,
            "spread": self.spread,
            "changed": self.changed,
            "layers": self.layers,
            "warnings": self.warnings,
        }
        return dict(json_ready(document))
