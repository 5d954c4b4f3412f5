"""Sums of outer products over a batch's rows, such as a Hessian. Their bits do not depend on the number of threads.

On the native backend they are int8 matmuls, with a scale for each channel. That adds about a ten-thousandth to a
Hessian's diagonal, which is damped by a hundredth anyway.
"""

from __future__ import annotations

import numpy as np

from quantkit.backends import Backend, Packed, native
from quantkit.backends.specs import LinearSpec
from quantkit.execution.blas import matmul
from quantkit.quant import InputPlan, QTensor, Scheme, quantization
from quantkit.quant.arrays import Array, namespace

_MIN_INT8_WIDTH = 128  # for narrower rows, quantizing costs more than it saves
_SCHEME = Scheme("block", 2048)  # of rows, so that one large value coarsens no more than these


class OuterProducts:
    """Products with one matrix x of [rows, channels]."""

    def __init__(self, ops: Backend, x: Array) -> None:
        self._ops, self._x = ops, x
        self._packed: Packed = None
        if ops.name == "native" and x.shape[1] >= _MIN_INT8_WIDTH and (quantizer := native.block_quantizer()):
            self._channels = self._transposed(x)
            block_shape = (1, min(_SCHEME.block_size, len(x)))
            scales = quantization.scales_for(*quantizer.min_max(self._channels, block_shape), _SCHEME)
            if np.isfinite(scales).all():
                codes = quantizer.quantize_blocks(self._channels, scales, None, block_shape, _SCHEME)
                weight = QTensor(codes, scales, None, _SCHEME, block_shape)
                self._packed = ops.pack_linear(LinearSpec(weight, None, InputPlan("dynamic")))

    def gram(self) -> Array:
        """x.T @ x."""
        return self.with_rows(self._x) if self._packed is None else self._ops.linear(self._channels, self._packed)

    def with_rows(self, other: Array) -> Array:
        """other.T @ x."""
        if self._packed is not None:
            return self._ops.linear(self._transposed(other), self._packed)
        return matmul(other.T, self._x, self._ops.threads) if namespace(other) is np else other.T @ self._x

    def _transposed(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._ops.to_nchw(np.ascontiguousarray(x, np.float32)[None, None])[0, :, 0])
