"""Signed integers of 2 to 8 bits, symmetric or with a zero point."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from quantkit.quant.arrays import Array, namespace
from quantkit.quant.number_formats.base import NumberFormat

_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))
# A long row gains from clipping. In a block of up to this size, the few values may happen to lie nearer to a wider
# grid, so the scale search tries wider ranges too.
_SHORT_BLOCK = 128


class Integer(NumberFormat):
    is_integer = has_kernel = True

    def __init__(self, bits: int) -> None:
        self.name, self.bits, self.largest = f"int{bits}", bits, 2 ** (bits - 1) - 1

    def encode(self, values: Array) -> Array:
        """Halves round away from zero. The caller adds the zero point, and then saturates."""
        xp = namespace(values)
        return xp.trunc(values + xp.copysign(_JUST_UNDER_HALF, values))

    def decode(self, codes: Array) -> Array:
        return codes.astype(np.float32)

    def scales(self, low: Array, high: Array, affine: bool, positive: bool) -> Array:
        """A signed scale maps the value of largest magnitude to the most negative code, as llama.cpp's Q4_0 does."""
        xp, (qmin, qmax) = namespace(low), self.code_range(affine)
        if affine:
            return xp.asarray((high.astype(np.float64) - low) / (qmax - qmin), dtype=np.float32)
        if self.signed_scales and not positive:
            return xp.where(-low >= high, low, high) / np.float32(qmin) + np.float32(0)
        return xp.maximum(xp.abs(low) / np.float32(-qmin), high / np.float32(qmax))

    def integer_bounds(self, affine: bool) -> tuple[int, int]:
        return self.code_range(affine)

    def nearest(self, zero_points: Array | None, affine: bool) -> Callable[[Array, Array], None]:
        offset = np.float32(0) if zero_points is None else zero_points.astype(np.float32)
        low, high = (bound - offset for bound in self.code_range(affine))

        def write(values: Array, out: Array) -> None:
            xp = namespace(values)
            xp.minimum(xp.maximum(xp.rint(values, out=out), low, out=out), high, out=out)

        return write

    def pack_unsigned(self, codes: np.ndarray) -> np.ndarray:
        """Offset binary, as ONNX Runtime and compressed-tensors store it: each code plus 2^(bits - 1)."""
        return self.pack(codes.view(np.uint8) + np.uint8(2 ** (self.bits - 1)))


class Int8(Integer):
    def code_range(self, affine: bool) -> tuple[int, int]:
        """Symmetric codes leave out -128, so that a kernel can negate any of them."""
        return (-128 if affine else -127), 127

    def clip_ratios(self, block_size: int) -> Sequence[float]:
        return (1.0, 1.006, 1.012, 1.018, 0.995) if block_size <= _SHORT_BLOCK else super().clip_ratios(block_size)


class NarrowInteger(Integer):
    signed_scales = True

    def clip_ratios(self, block_size: int) -> Sequence[float]:
        """The fewer the codes, the more there is to gain by clipping."""
        if block_size > _SHORT_BLOCK:
            return tuple(np.geomspace(1, 0.3, 16))
        if self.bits < 4:
            return tuple(np.geomspace(1.06, 0.3 * self.bits - 0.15, 8))
        return tuple(1 + 0.04 * steps / 2 ** (self.bits - 4) for steps in (0, -1, 1, -2, 2, -3, 3, -4))


INT8, INT4 = Int8(8), NarrowInteger(4)
INTEGER_FORMATS = (INT8, *(INT4 if bits == INT4.bits else NarrowInteger(bits) for bits in range(7, 1, -1)))
