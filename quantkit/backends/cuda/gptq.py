"""GPTQ's inner loop as one kernel. As CuPy calls, each weight column would take five launches."""

from __future__ import annotations

import numpy as np

from quantkit.backends.cuda.driver import launch_flat
from quantkit.backends.cuda.memory import contiguous, empty
from quantkit.backends.protocol import Tensor


def round_columns(
    targets: Tensor, factors: Tensor, zero_points: Tensor, bounds: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """As `_round_columns` in algorithms/gptq.py, to the integers within `bounds` less the zero points."""
    size, count = targets.shape
    operands = contiguous(targets), contiguous(factors), contiguous(zero_points, np.int8)
    values, compensated = empty(targets.shape), empty(targets.shape)
    launch_flat("gptq.round_columns", count, *operands, values, compensated, size, count, *bounds)
    return values, compensated
