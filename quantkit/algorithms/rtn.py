"""Round-to-nearest (RTN), which quantizes a weight where no algorithm has a solver for it."""

from __future__ import annotations

import numpy as np

from quantkit.algorithms.base import WeightJob
from quantkit.algorithms.scale_search import Grid, ScaleSearch
from quantkit.quant import Rotate, quantization
from quantkit.quant.arrays import Array, device_of, to_device

_IMPORTANCE_FLOOR = 0.05  # of the mean, as a channel that was silent in calibration may not be later


class RoundToNearest:
    """Where there are statistics, the scale search weighs each input channel by its mean square, as an imatrix does."""

    def __init__(self, job: WeightJob, search: ScaleSearch) -> None:
        self.rows_per_output, self._search, self._importance = job.matrix.kernel_positions, search, _importance(job)

    def solve(self, weights: Array) -> tuple[Array, Grid]:
        scheme = self._search.scheme
        importance = None if self._importance is None else to_device(self._importance, device_of(weights))
        grid, block_shape = self._search.best_grid(weights, importance), self._search.block_shape(weights.shape)
        if grid.offsets is not None:
            return quantization.quantize_with_offsets(weights, grid.scales, grid.offsets, block_shape, scheme), grid
        return quantization.quantize_blocks(weights, grid.scales, grid.zero_points, block_shape, scheme), grid


def _importance(job: WeightJob) -> np.ndarray | None:
    """Each input channel's weight in the scale search. None after a Hadamard rotation, which evens them out."""
    rotated = any(isinstance(transform, Rotate) for transform in job.plan.transforms)
    if job.moments is None or job.matrix.info.groups > 1 or rotated:
        return None
    squares = job.plan.on_inputs(np.sqrt(job.moments.mean_squares)) ** 2
    return (squares / squares.mean() + _IMPORTANCE_FLOOR).astype(np.float32) if squares.any() else None
