"""Small floats: FP8 E4M3, and FP4 E2M1 with the block scales of NVFP4 and of MXFP4."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from quantkit.quant.arrays import Array, namespace
from quantkit.quant.number_formats.base import NumberFormat

_EXPONENT = np.uint32(0x7F800000)  # of a float32


class MiniFloat(NumberFormat):
    """A code is the value's sign times the bits of its magnitude. Ties round to even, and large values saturate."""

    def __init__(self, name: str, bits: int, mantissa_bits: int, least_normal: float, largest: float) -> None:
        self.name, self.bits, self.largest = name, bits, largest
        self._steps, self._least_normal = 2**mantissa_bits, np.float32(least_normal)
        exponents, mantissas = np.divmod(np.arange(2 ** (bits - 1)), self._steps)
        sizes = np.where(exponents, (1 + mantissas / self._steps) * 2.0 ** (exponents - 1), mantissas / self._steps)
        self._magnitudes = (least_normal * sizes[least_normal * sizes <= largest]).astype(np.float32)

    def code_range(self, affine: bool) -> tuple[int, int]:
        return 1 - len(self._magnitudes), len(self._magnitudes) - 1

    def rounded(self, values: Array) -> Array:
        xp = namespace(values)
        values = xp.clip(xp.asarray(values, np.float32), np.float32(-self.largest), np.float32(self.largest))
        powers = (xp.asarray(values).view(np.uint32) & _EXPONENT).view(np.float32)
        step = xp.maximum(powers, self._least_normal) / np.float32(self._steps)
        return xp.rint(values / step) * step

    def encode(self, values: Array) -> Array:
        xp, nearest = namespace(values), self.rounded(values)
        powers = xp.maximum((xp.asarray(nearest).view(np.uint32) & _EXPONENT).view(np.float32), self._least_normal)
        octaves = xp.frexp(powers / self._least_normal)[1] - 1
        return xp.copysign((octaves + abs(nearest) / powers) * self._steps, nearest).astype(np.float32)

    def decode(self, codes: Array) -> Array:
        xp = namespace(codes)
        values = np.concatenate([self._magnitudes, -self._magnitudes[:0:-1]])  # a negative index counts from the end
        return xp.asarray(xp.asarray(values).take(codes, mode="wrap") if xp is np else xp.asarray(values)[codes])

    def nearest(self, zero_points: Array | None, affine: bool) -> Callable[[Array, Array], None]:
        def write(values: Array, out: Array) -> None:
            out[...] = self.rounded(values)

        return write

    def to_bits(self, codes: np.ndarray) -> np.ndarray:
        """Each code as other runtimes store it: a sign bit, and then the magnitude."""
        return np.asarray(abs(codes).view(np.uint8) | ((codes < 0).view(np.uint8) << (self.bits - 1)))

    def from_bits(self, bits: np.ndarray) -> np.ndarray:
        """The inverse of `to_bits`. E4M3's NaN gives a code outside `code_range`."""
        magnitudes = (bits & (2 ** (self.bits - 1) - 1)).view(np.int8)
        return np.where(bits >> (self.bits - 1), -magnitudes, magnitudes)


class Fp8(MiniFloat):
    def __init__(self) -> None:
        super().__init__("fp8", 8, 3, 2.0**-6, 448)
        self.input_format = self

    def clip_ratios(self, block_size: int) -> Sequence[float]:
        """A float's relative error does not depend on the scale, so nothing is gained by clipping."""
        return (1.0,)


class Nvfp4(MiniFloat):
    """A block's scale has the four significant bits of an E4M3. The tensor's global scale is then a power of two."""

    fixed_block = 16

    def __init__(self) -> None:
        super().__init__("nvfp4", 4, 1, 1, 6)

    def scales(self, low: Array, high: Array, affine: bool, positive: bool) -> Array:
        xp = namespace(low)
        mantissas, exponents = xp.frexp(super().scales(low, high, affine, positive))
        return xp.ldexp(xp.rint(mantissas * 16) / 16, exponents).astype(np.float32)

    def clip_ratios(self, block_size: int) -> Sequence[float]:
        """The grid is coarsest between 4 and 6, so a peak may do better at 4."""
        return (1.0, 0.92, 1.08, 0.85, 1.17, 1.28, 1.39, 1.5, 1.62)


class Mxfp4(MiniFloat):
    """A block's scale is a power of two, which takes its peak to between 3.5 and 7."""

    fixed_block = 32

    def __init__(self) -> None:
        super().__init__("mxfp4", 4, 1, 1, 6)

    def scales(self, low: Array, high: Array, affine: bool, positive: bool) -> Array:
        xp = namespace(low)
        mantissas, exponents = xp.frexp(xp.maximum(abs(low), high))
        return xp.ldexp(xp.sign(mantissas), exponents - 3 + (mantissas >= 0.875)).astype(np.float32)

    def clip_ratios(self, block_size: int) -> Sequence[float]:
        return (1.0, 0.5, 2.0)


FP8, NVFP4, MXFP4 = Fp8(), Nvfp4(), Mxfp4()
