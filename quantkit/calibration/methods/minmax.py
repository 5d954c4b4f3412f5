"""The range from the least value to the largest, which clips nothing."""

from __future__ import annotations

from quantkit.calibration.statistics import Histogram
from quantkit.quant import Scheme
from quantkit.quant.arrays import Array
from quantkit.quant.settings import Settings


def for_stream(
    histogram: Histogram, low: float, high: float, settings: Settings, scheme: Scheme
) -> tuple[float, float]:
    return low, high


def for_blocks(blocks: Array, low: Array, high: Array, settings: Settings, scheme: Scheme) -> tuple[Array, Array]:
    return low[None], high[None]
