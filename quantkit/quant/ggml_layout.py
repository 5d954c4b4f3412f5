"""The bytes of llama.cpp's block types. GGUF files have them, and so do quantkit's own for a `GgmlFormat`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.base.errors import InputError
from quantkit.quant.number_formats import NUMBER_FORMATS, NumberFormat
from quantkit.quant.number_formats.ggml import GgmlFormat

_F16_STEP = 2.0**-24  # every f16 is a multiple of this


class _Field(NamedTuple):
    """`bits` of each item of an array, from its bit `shift` up. Each `width` bytes take `width` items at a time."""

    array: str  # "q", the codes; "s", the blocks' integer scales and then offsets; "d", the f16 scale and offset
    bits: int
    shift: int = 0
    width: int = 1


_HALVES, _SIX_BITS = _Field("d", 16), _Field("s", 6)
_NIBBLES, _FIFTH_BITS = _Field("q", 4, 0, 16), _Field("q", 1, 4)


@dataclass(frozen=True)
class GgmlType:
    name: str  # as in GGUF
    format_name: str
    fields: tuple[_Field, ...]

    @property
    def format(self) -> NumberFormat:
        return NUMBER_FORMATS[self.format_name]

    @property
    def _multiples(self) -> tuple[int, int] | None:
        return self.format.multiples if isinstance(self.format, GgmlFormat) else None

    @property
    def row_multiple(self) -> int:
        return 256 if self._multiples else 32

    @property
    def block(self) -> int:
        """The values that share a scale."""
        return self.format.fixed_block or 32

    def _field_bytes(self, field: _Field) -> int:
        halves = 1 + self.format.has_offsets
        counts = {"q": self.row_multiple, "s": halves * self.row_multiple // self.block, "d": halves}
        return counts[field.array] * field.bits // 8

    def row_bytes(self, width: int) -> int:
        if width % self.row_multiple:
            raise InputError(f"{self.name} needs rows of a multiple of {self.row_multiple} values, not {width}.")
        return width // self.row_multiple * sum(map(self._field_bytes, self.fields))

    def _biases(self) -> dict[str, int]:
        """What is added to make codes and integer scales unsigned. Those that fill a byte are in two's complement."""
        lows = {"q": self.format.code_range(False)[0], "s": (self._multiples or (0,))[0]}
        return {array: 0 if low <= -127 else -low for array, low in lows.items()}

    def pack(self, codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray | None) -> np.ndarray:
        """[rows, bytes], from [rows, width] codes and each block's scale and offset."""
        count, biases = codes.size // self.row_multiple, self._biases()
        arrays = {"q": (codes.reshape(count, -1) + np.int8(biases["q"])).view(np.uint8)}
        grids = [grid.reshape(count, -1) for grid in (scales, offsets) if grid is not None]
        if self._multiples:
            pairs = [_factor(-grid if index else grid, *self._multiples) for index, grid in enumerate(grids)]
            grids = [half for half, _ in pairs]
            arrays["s"] = (np.concatenate([whole for _, whole in pairs], axis=1) + biases["s"]).astype(np.uint8)
        arrays["d"] = np.concatenate(grids, axis=1).astype("<f2").view(np.uint8)
        packed = [_pack_field(arrays[field.array], field) for field in self.fields]
        return np.concatenate(packed, axis=1).reshape(len(codes), -1)

    @np.errstate(all="ignore")
    def unpack(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The inverse of `pack`. Scales are f16 if they are stored so and there are no offsets."""
        ends, rows, biases = np.cumsum(list(map(self._field_bytes, self.fields))), len(data), self._biases()
        arrays: dict[str, np.ndarray] = {}
        for field, part in zip(self.fields, np.split(data.reshape(-1, ends[-1]), ends[:-1], axis=1), strict=True):
            found = _unpack_field(np.ascontiguousarray(part), field)
            arrays[field.array] = found | arrays[field.array] if field.array in arrays else found
        codes = (arrays["q"].view(np.int8) - np.int8(biases["q"])).reshape(rows, -1)
        halves = arrays["d"].view("<f2")[..., None]
        if self._multiples:
            whole = (arrays["s"].view(np.int8) - np.int8(biases["s"])).reshape(*halves.shape[:2], -1)
            halves = halves.astype(np.float32) * whole * np.array([[1], [-1]], np.float32)[: halves.shape[1]]
        scales, *offsets = (grid.reshape(rows, -1) for grid in halves.swapaxes(0, 1))
        if not isinstance(self.format, GgmlFormat):
            return codes, scales, None
        return codes, scales.astype(np.float32), offsets[0].astype(np.float32) if offsets else None


def _pack_field(items: np.ndarray, field: _Field) -> np.ndarray:
    if field.bits >= 8:
        return items
    if field is _SIX_BITS:  # four whole items of each kind, with the top bits of the other four, and then their nibbles
        first, last = items.reshape(-1, 2, 2, 4).transpose(2, 0, 1, 3)
        return np.concatenate([(first | (last >> 4 << 6)).reshape(-1, 8), (last[:, 0] & 15) | (last[:, 1] << 4)], 1)
    planes = (items >> field.shift) & (2**field.bits - 1)
    if (field.bits, field.width) == (1, 1):
        return np.packbits(planes, axis=1, bitorder="little")
    planes = planes.reshape(len(items), -1, 8 // field.bits, field.width)
    packed = planes[:, :, 0].copy()
    for index in range(1, 8 // field.bits):
        packed |= planes[:, :, index] * np.uint8(1 << field.bits * index)
    return packed.reshape(len(items), -1)


def _unpack_field(data: np.ndarray, field: _Field) -> np.ndarray:
    if field.bits >= 8:
        return data
    if field is _SIX_BITS:
        first, nibbles = data[:, :8].reshape(-1, 2, 4), np.stack([data[:, 8:] & 15, data[:, 8:] >> 4], axis=1)
        return np.concatenate([first & 63, nibbles | (first >> 6 << 4)], axis=2).reshape(-1, 16)
    if (field.bits, field.width) == (1, 1):
        return np.unpackbits(data, axis=1, bitorder="little") * np.uint8(1 << field.shift)
    planes = [((data >> shift) & (2**field.bits - 1)).reshape(-1, field.width) for shift in range(0, 8, field.bits)]
    return np.stack(planes, axis=1).reshape(len(data), -1) * np.uint8(1 << field.shift)


def _factor(scales: np.ndarray, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """An f16 for each row, and integers from `low` to `high`, whose products are exactly `scales`."""
    units = (scales.astype(np.float64) / _F16_STEP).astype(np.int64)
    divisors = np.gcd.reduce(units, axis=1, keepdims=True)
    least = units // np.maximum(divisors, 1)
    halves, whole, left = np.zeros(divisors.shape, np.float16), least.copy(), np.arange(len(scales))
    for multiple in (sign * size for size in range(1, max(-low, high) + 1) for sign in (1, -1)):
        with np.errstate(over="ignore"):
            tried = (divisors[left] * _F16_STEP / multiple).astype(np.float16)
        integers = least[left] * multiple
        fits = ((tried.astype(np.float32) * integers == scales[left]) & (low <= integers) & (integers <= high)).all(1)
        halves[left[fits]], whole[left[fits]], left = tried[fits], integers[fits], left[~fits]
        if not len(left):
            return halves, whole
    raise InputError("These scales are not integers times an f16, as a super-block's must be.")


_Q2_CODES = _Field("q", 2, 0, 32)
GGML_TYPES = {
    name: GgmlType(name, format_name or name.lower(), fields)
    for name, format_name, fields in (
        ("Q8_0", "int8", (_HALVES, _Field("q", 8))),
        ("Q5_0", "int5", (_HALVES, _FIFTH_BITS, _NIBBLES)),
        ("Q4_0", "int4", (_HALVES, _NIBBLES)),
        ("Q5_1", None, (_HALVES, _FIFTH_BITS, _NIBBLES)),
        ("Q4_1", None, (_HALVES, _NIBBLES)),
        ("Q6_K", None, (_Field("q", 4, 0, 64), _Field("q", 2, 4, 32), _Field("s", 8), _HALVES)),
        ("Q5_K", None, (_HALVES, _SIX_BITS, _Field("q", 1, 4, 32), _Field("q", 4, 0, 32))),
        ("Q4_K", None, (_HALVES, _SIX_BITS, _Field("q", 4, 0, 32))),
        ("Q3_K", None, (_Field("q", 1, 2, 32), _Q2_CODES, _Field("s", 4, 0, 8), _Field("s", 2, 4, 4), _HALVES)),
        ("Q2_K", None, (_Field("s", 4, 0, 16), _Q2_CODES, _HALVES)),
        ("IQ4_NL", None, (_HALVES, _NIBBLES)),
        ("IQ4_XS", None, (_HALVES, _Field("s", 2, 4), _Field("s", 4), _NIBBLES)),
    )
}


def ggml_type_of(number_format: NumberFormat) -> GgmlType:
    return next(each for each in GGML_TYPES.values() if each.format is number_format)


def own_layout(number_format: NumberFormat) -> GgmlType | None:
    """The layout in which quantkit's own files store a format, if it is llama.cpp's."""
    return ggml_type_of(number_format) if isinstance(number_format, GgmlFormat) else None
