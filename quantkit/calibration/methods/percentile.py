"""The range that holds a share of the values. Where that share is all zeros, as in a sparse input, it is MinMax."""

from __future__ import annotations

import numpy as np

from quantkit.calibration.statistics import Histogram
from quantkit.quant import Scheme
from quantkit.quant.arrays import Array, namespace
from quantkit.quant.settings import Settings


def for_stream(
    histogram: Histogram, low: float, high: float, settings: Settings, scheme: Scheme
) -> tuple[float, float]:
    values, counts = histogram.occupied()

    def quantile(of: np.ndarray) -> float:
        return float(np.quantile(of, settings.percentile / 100, weights=counts, method="inverted_cdf"))

    if scheme.affine:
        floor, ceiling = min(-quantile(-values), 0.0), max(quantile(values), 0.0)
    else:
        size = quantile(abs(values))
        floor, ceiling = max(min(values[0], 0.0), -size), min(max(values[-1], 0.0), size)
    return (floor, ceiling) if ceiling - floor > np.finfo(np.float32).tiny else (low, high)


def for_blocks(blocks: Array, low: Array, high: Array, settings: Settings, scheme: Scheme) -> tuple[Array, Array]:
    xp, percentile = namespace(blocks), settings.percentile
    if scheme.affine:
        floor, ceiling = xp.percentile(blocks, [100 - percentile, percentile], axis=0).astype(np.float32)
    else:
        ceiling = xp.percentile(abs(blocks), percentile, axis=0).astype(np.float32)
        floor = -ceiling
    floor, ceiling = xp.clip(floor, low, 0), xp.clip(ceiling, 0, high)
    sparse = floor == ceiling
    return xp.where(sparse, low, floor)[None], xp.where(sparse, high, ceiling)[None]
