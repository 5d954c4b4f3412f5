"""One range for a whole stream of values, by MinMax, percentile or least squared error."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quantkit.calibration.statistics import Histogram
from quantkit.quant import InputPlan, Scheme, rounding
from quantkit.quant.settings import Settings

_SHRINKS = 2.0 ** (-np.arange(97) / 12)


def choose_range(histogram: Histogram, settings: Settings, scheme: Scheme) -> tuple[float, float]:
    """The range that `scheme`'s codes should span. It includes zero."""
    low, high = min(histogram.low, 0.0), max(histogram.high, 0.0)
    if settings.calibration == "minmax":
        return low, high
    values, counts = histogram.occupied()
    if settings.calibration == "percentile":
        return _percentile(values, counts, settings.percentile, scheme.affine) or (low, high)
    return _least_error(values, counts, low, high, scheme)


def _percentile(values: np.ndarray, counts: np.ndarray, percentile: float, affine: bool) -> tuple[float, float] | None:
    """None where all that it would keep is zero, as in a sparse input."""

    def quantile(of: np.ndarray) -> float:
        return float(np.quantile(of, percentile / 100, weights=counts, method="inverted_cdf"))

    if affine:
        low, high = min(-quantile(-values), 0.0), max(quantile(values), 0.0)
    else:
        size = quantile(abs(values))
        low, high = max(min(values[0], 0.0), -size), min(max(values[-1], 0.0), size)
    return (low, high) if high - low > np.finfo(np.float32).tiny else None


def _least_error(
    values: np.ndarray, counts: np.ndarray, low: float, high: float, scheme: Scheme
) -> tuple[float, float]:
    """Within a range, error is taken as even over a step: the bins are too wide to see single codes."""
    lows, highs = np.meshgrid(low * _SHRINKS, high * _SHRINKS) if scheme.affine else (low * _SHRINKS, high * _SHRINKS)
    lows, highs = lows.ravel(), highs.ravel()
    steps = abs(rounding.ideal_scales(lows, highs, scheme)).astype(np.float64)
    reach = np.maximum(-lows, highs)
    floors, ceilings = (lows, highs) if scheme.affine else (-reach, reach)
    errors = _clipped(values, counts, ceilings) + _clipped(-values[::-1], counts[::-1], -floors)
    errors += counts[abs(values) > np.finfo(np.float32).tiny].sum() * steps**2 / 12
    best = int(errors.argmin())
    return float(lows[best]), float(highs[best])


def _clipped(values: np.ndarray, counts: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For each limit, the squared error of cutting the rising `values` off there."""
    tails = [np.append(np.cumsum((counts * values**power)[::-1])[::-1], 0) for power in range(3)]
    count, total, squares = (tail[np.searchsorted(values, limits, side="right")] for tail in tails)
    return squares - 2 * limits * total + count * limits**2


def static_plan(plan: InputPlan, histogram: Histogram, settings: Settings) -> InputPlan:
    """`plan` with a fixed scale, from the histogram of the inputs after its transforms."""
    scheme = Scheme("tensor", affine=plan.affine)
    low, high = (np.array(bound, np.float32) for bound in choose_range(histogram, settings, scheme))
    scale = rounding.ideal_scales(low, high, scheme)
    if scale == 0:  # an input that calibration never woke would be rounded to nothing
        return plan
    zero_point = rounding.zero_points_for(low, scale, scheme)
    return replace(
        plan, activations="static", scale=float(scale), zero_point=0 if zero_point is None else int(zero_point)
    )
