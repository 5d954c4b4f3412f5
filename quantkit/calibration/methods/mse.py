"""The range of the least squared error, among multiples of the MinMax range."""

from __future__ import annotations

import numpy as np

from quantkit.calibration.statistics import Histogram
from quantkit.quant import Scheme, rounding
from quantkit.quant.arrays import Array, namespace
from quantkit.quant.settings import Settings

_SHRINKS = 2.0 ** (-np.arange(97) / 12)
_SHORT_BLOCK = 128

# What the MinMax range is multiplied by, for (bits, whether the block is short). A long row gains from clipping. A
# short block gains by luck, as its few values lie nearer to one grid than to another, so wider ranges are tried too.
_FACTORS = {
    (8, True): (1.0, 1.006, 1.012, 1.018, 0.995),
    (4, True): (1.0, 0.96, 1.04, 0.92, 1.08, 0.88, 1.12, 0.84),
    (8, False): tuple(np.linspace(1, 0.72, 8)),
    (4, False): tuple(np.geomspace(1, 0.3, 16)),
}


def for_stream(
    histogram: Histogram, low: float, high: float, settings: Settings, scheme: Scheme
) -> tuple[float, float]:
    """Within a range, error is taken as even over a step: the bins are too wide to see single codes."""
    values, counts = histogram.occupied()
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


def for_blocks(blocks: Array, low: Array, high: Array, settings: Settings, scheme: Scheme) -> tuple[Array, Array]:
    factors = _FACTORS[scheme.bits, len(blocks) <= _SHORT_BLOCK]
    column = namespace(blocks).asarray(factors, dtype=np.float32)[:, None]
    with np.errstate(over="ignore", under="ignore"):
        return low * column, high * column
