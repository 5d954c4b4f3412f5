"""The ways to choose a range. Each name in `quant.settings.CALIBRATIONS` is a module here that fits `Method`."""

from __future__ import annotations

import importlib
from typing import Protocol, cast

from quantkit.calibration.statistics import Histogram
from quantkit.quant import Scheme
from quantkit.quant.arrays import Array
from quantkit.quant.settings import Settings


class Method(Protocol):
    """`low` and `high` are the MinMax range. Every range includes zero."""

    def for_stream(
        self, histogram: Histogram, low: float, high: float, settings: Settings, scheme: Scheme
    ) -> tuple[float, float]:
        """One range for a layer's inputs, or for a whole tensor."""

    def for_blocks(
        self, blocks: Array, low: Array, high: Array, settings: Settings, scheme: Scheme
    ) -> tuple[Array, Array]:
        """The [candidates, count] ranges to try on weights of [extent, count]. Each block keeps its best."""


def method_of(settings: Settings) -> Method:
    return cast(Method, importlib.import_module(f"{__name__}.{settings.calibration}"))
