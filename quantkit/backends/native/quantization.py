"""The native `BlockQuantizer`, which matches `quant.quantization` bit for bit."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from quantkit.backends.native.layers import contiguous, extension
from quantkit.quant import quantization
from quantkit.quant.arrays import Shape
from quantkit.quant.scheme import Scheme, grid_shape


@functools.cache
def _engine(kernels: str) -> Any:
    return extension.Engine(kernels, 1)


class _RowLayout:
    """Views a tensor as a matrix whose blocks lie along its rows, which is possible for all but tiles."""

    def __init__(self, shape: Shape, block_shape: Shape) -> None:
        extents = list(map(min, shape, block_shape))
        inner = [axis for axis, extent in enumerate(extents) if extent > 1]
        self.is_possible = len(inner) < 2 or all(extents[axis] == shape[axis] for axis in inner)
        self.order = [axis for axis in range(len(shape)) if axis not in inner] + inner
        self.count = math.prod(size for axis, size in enumerate(shape) if axis not in inner)
        self.block = math.prod(extents)

    def matrix(self, array: np.ndarray) -> np.ndarray | None:
        return contiguous(array.transpose(self.order).reshape(self.count, -1))

    def tensor(self, matrix: np.ndarray, shape: Shape) -> np.ndarray:
        return matrix.reshape([shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


class NativeBlockQuantizer:
    """A picklable `BlockQuantizer` that runs on the calling thread, with the GIL released."""

    def __init__(self, kernels: str) -> None:
        self.kernels = kernels

    def min_max(self, values: np.ndarray, block_shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        rows, grid = _RowLayout(values.shape, block_shape), grid_shape(values.shape, block_shape)
        if not rows.is_possible:
            return quantization.min_max(values, block_shape)
        low, high = _engine(self.kernels).block_min_max(rows.matrix(values), rows.block)
        return rows.tensor(low, grid), rows.tensor(high, grid)

    def quantize_blocks(
        self, values: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None, block_shape: Shape, scheme: Scheme
    ) -> np.ndarray:
        rows = _RowLayout(values.shape, block_shape)
        if not (scheme.format.is_integer and rows.is_possible):
            return quantization.quantize_blocks(values, scales, zero_points, block_shape, scheme)
        points = None if zero_points is None else rows.matrix(zero_points)
        codes = _engine(self.kernels).quantize_blocks(
            rows.matrix(values), rows.block, rows.matrix(scales.astype(np.float32)), points, *scheme.code_range
        )
        return rows.tensor(codes, values.shape)
