"""llama.cpp's types that are more than integers with a scale: K-quants, IQ4, Q4_1 and Q5_1.

A value is `decode(code) * scale + offset`. In a super-block of 256 values, each block's scale is a small integer times
the super-block's f16 scale, and its offset likewise. `ggml_layout` has their bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.quant.arrays import Array, namespace
from quantkit.quant.number_formats.base import NumberFormat

SUPER_BLOCK = 256
_IQ4_VALUES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
# The index of the nearest value for each half unit from -128 up, as the midpoints are whole or half.
_IQ4_INDICES = np.searchsorted((_IQ4_VALUES[1:] + _IQ4_VALUES[:-1]) / 2, np.arange(512) / 2 - 127.75).astype(np.int8)


@dataclass(eq=False)
class GgmlFormat(NumberFormat):
    """Signed integers, or with `has_offsets`, unsigned ones."""

    name: str
    bits: int
    fixed_block: int = 32
    has_offsets: bool = False
    multiples: tuple[int, int] | None = None  # the range of a block's integer scale; None where it is an f16 itself

    signed_scales = has_kernel = True

    def __post_init__(self) -> None:
        self.largest = max(-self.bounds[0], self.bounds[1])
        self.input_block = self.row_multiple

    @property
    def row_multiple(self) -> int:
        """The values that are stored together."""
        return SUPER_BLOCK if self.multiples else self.fixed_block

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the largest value, before scaling."""
        return (0, 2**self.bits - 1) if self.has_offsets else self.code_range(False)

    def encode(self, values: Array) -> Array:
        xp = namespace(values)
        return xp.clip(xp.rint(values), *self.bounds) - np.float32(self.bounds[0] - self.code_range(False)[0])

    def decode(self, codes: Array) -> Array:
        return codes.astype(np.float32) + np.float32(self.bounds[0] - self.code_range(False)[0])

    def integer_bounds(self, affine: bool) -> tuple[int, int] | None:
        return int(self.bounds[0]), int(self.bounds[1])

    def nearest(self, zero_points: Array | None, affine: bool) -> Callable[[Array, Array], None]:
        low, high = map(np.float32, self.bounds)

        def write(values: Array, out: Array) -> None:
            namespace(values).rint(values, out=out).clip(low, high, out=out)

        return write


class Iq4(GgmlFormat):
    """Sixteen int8 values, closer together near zero."""

    @property
    def bounds(self) -> tuple[float, float]:
        return -127, 113

    def _look_up(self, table: np.ndarray, values: Array) -> Array:
        xp = namespace(values)
        places = values * np.float32(2)
        places += np.float32(256)
        return xp.asarray(table).take(places.clip(0, 511, out=places).astype(np.intp))

    def encode(self, values: Array) -> Array:
        return self._look_up(_IQ4_INDICES - 8, values)

    def decode(self, codes: Array) -> Array:
        return namespace(codes).asarray(_IQ4_VALUES).take(codes + 8)

    def integer_bounds(self, affine: bool) -> None:
        return None

    def nearest(self, zero_points: Array | None, affine: bool) -> Callable[[Array, Array], None]:
        table = _IQ4_VALUES[_IQ4_INDICES]

        def write(values: Array, out: Array) -> None:
            out[...] = self._look_up(table, values)

        return write


GGML_FORMATS = (
    GgmlFormat("q2_k", 2, 16, True, (0, 15)),
    GgmlFormat("q3_k", 3, 16, False, (-32, 31)),
    GgmlFormat("q4_k", 4, 32, True, (0, 63)),
    GgmlFormat("q5_k", 5, 32, True, (0, 63)),
    GgmlFormat("q6_k", 6, 16, False, (-128, 127)),
    GgmlFormat("q4_1", 4, 32, True),
    GgmlFormat("q5_1", 5, 32, True),
    Iq4("iq4_nl", 4),
    Iq4("iq4_xs", 4, 32, False, (-32, 31)),
)
