"""A quantized tensor: its quantized values, scales and zero points."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.base import limits
from quantkit.base.errors import InputError, brief, check_count
from quantkit.quant import blocks, quantization, serial
from quantkit.quant.arrays import WEIGHT_DTYPES, Array, Shape, device_of, namespace, to_device
from quantkit.quant.ggml_search import GgmlSearch
from quantkit.quant.number_formats import GgmlFormat
from quantkit.quant.scheme import Scheme, grid_shape


@dataclass(frozen=True, eq=False, repr=False)
class QTensor:
    """Element i stands for (decode(codes[i]) - zero_points[b]) * scales[b] + offsets[b], where b is i's block.

    `codes` are the quantized values, held as int8 in every number format. An integer decodes to itself. Scales and
    zero points have as many axes as `codes`. Shape operations never requantize: they keep `scheme`, and shrink
    `block_shape` where they cut through blocks.
    """

    codes: Array
    scales: Array
    zero_points: Array | None
    scheme: Scheme
    block_shape: Shape
    offsets: Array | None = None  # float32, in a number format that has them

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_shape", tuple(check_count("A block's extent", n) for n in self.block_shape))
        if self.codes.dtype != np.int8 or not len(self.block_shape) == self.codes.ndim <= limits.TENSOR_RANK:
            raise InputError(f"`codes` must be int8, with at most {limits.TENSOR_RANK} axes, each in `block_shape`.")
        grid = grid_shape(self.shape, self.block_shape)
        if self.scales.shape != grid or self.scales.dtype not in (np.float16, np.float32):
            raise InputError(f"Scales must be float16 or float32 of shape {list(grid)}.")
        points = self.zero_points
        if (points is not None) != self.scheme.affine:
            raise InputError("An affine scheme has zero points, and a symmetric one has none.")
        if points is not None and (points.shape != grid or points.dtype != np.int8):
            raise InputError(f"Zero points must be int8 of shape {list(grid)}.")
        if (None if self.offsets is None else self.offsets.shape) != (grid if self.scheme.format.has_offsets else None):
            raise InputError(f"A number format with offsets needs them in shape {list(grid)}, and no other takes any.")
        scale_dtype = "f16" if self.scales.dtype == np.float16 else "f32"
        if scale_dtype != self.scheme.scale_dtype:
            object.__setattr__(self, "scheme", replace(self.scheme, scale_dtype=scale_dtype))

    @classmethod
    def quantize(
        cls,
        x: Any,
        scheme: Scheme | None = None,
        scale: Any = None,
        zero_point: Any = None,
        *,
        input_axis: int = -1,
    ) -> QTensor:
        """Quantize `x` by RTN with MinMax scales, or with the given scale and zero point: one, or one per block."""
        scheme = Scheme() if scheme is None else scheme
        if not isinstance(scheme, Scheme):
            raise InputError(f"The scheme must be a Scheme, such as Scheme('channel'), not {brief(scheme)}.")
        values = _as_floats(x)
        block_shape = scheme.block_shape(values.shape, input_axis)
        low, high = quantization.min_max(values, block_shape)
        xp = namespace(values)
        if not (xp.isfinite(low).all() and xp.isfinite(high).all()):
            raise InputError(f"Cannot quantize: {count_non_finite(values):,} values are NaN or infinite.")
        if isinstance(scheme.format, GgmlFormat):
            if scale is not None or zero_point is not None or values.ndim != 2:
                raise InputError(f"{scheme.format.name} is for matrices, and finds its own scales.")
            return _searched(values, scheme) if input_axis % 2 else _searched(values.T, scheme).transpose()
        found = quantization.scales_for(low, high, scheme) if scale is None else _given_scales(scale, low, scheme)
        if scale is not None and ((found == 0) & (low != high)).any():
            raise InputError("A scale of zero fits only a block of zeros.")
        scales = quantization.stored_scales(found, scheme)
        if zero_point is None:
            zero_points = quantization.zero_points_for(low, scales, scheme)
        elif scale is None:
            raise InputError("A given zero point needs a given scale.")
        else:
            zero_points = _given_zero_points(zero_point, low, scheme)
        codes = quantization.quantize_blocks(values, scales, zero_points, block_shape, scheme)
        return cls(codes, scales, zero_points, scheme, block_shape)

    def dequantize(self) -> Array:
        """The float32 values, on this tensor's device."""
        points = None if self.zero_points is None else blocks.spread(self.zero_points)
        values = quantization.dequantize_values(
            blocks.split(self.codes, self.block_shape), blocks.spread(self.scales), points, self.scheme
        )
        if self.offsets is not None:
            values += blocks.spread(self.offsets)
        return blocks.join(values, self.shape)

    @property
    def shape(self) -> Shape:
        return tuple(self.codes.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> str:
        return device_of(self.codes)

    def to(self, device: str) -> QTensor:
        """Move this tensor to "cpu" or "cuda"."""
        return self._map_arrays(lambda array: to_device(array, device), self.block_shape)

    def to_bytes(self) -> bytes:
        host = self.to("cpu")
        return serial.encode(host.codes, host.scales, host.zero_points, self.scheme, self.block_shape, host.offsets)

    @classmethod
    def from_bytes(cls, data: bytes) -> QTensor:
        return cls(*serial.decode(data))

    def transpose(self, axes: int | Sequence[int] | None = None, *more: int) -> QTensor:
        order = tuple(reversed(range(self.ndim))) if axes is None else (*np.atleast_1d(axes).tolist(), *more)
        self.codes.transpose(order)  # raises the array library's own error for bad axes
        return self._map_arrays(lambda array: array.transpose(order), tuple(self.block_shape[axis] for axis in order))

    def swapaxes(self, a: int, b: int) -> QTensor:
        order = list(range(self.ndim))
        order[a], order[b] = order[b], order[a]
        return self.transpose(order)

    def reshape(self, shape: int | Sequence[int], *more: int) -> QTensor:
        return self._rearrange(lambda array: array.reshape(shape, *more))

    def flip(self, axes: int | Sequence[int] | None = None) -> QTensor:
        return self._rearrange(lambda array: namespace(array).flip(array, axes))

    def take(self, indices: Any, axis: int | None = None) -> QTensor:
        index = np.asarray(to_device(indices, "cpu"))
        if index.size == 0:
            index = index.astype(np.intp)
        size = math.prod(self.shape) if axis is None else self.shape[axis]
        if index.size and not -size <= index.min() <= index.max() < size:  # CuPy would wrap around
            raise IndexError(f"An index is out of bounds for an axis of size {size}.")
        return self._rearrange(lambda array: array.take(to_device(index, self.device), axis))

    def broadcast_to(self, shape: int | Sequence[int]) -> QTensor:
        return self._rearrange(lambda array: namespace(array).broadcast_to(array, shape))

    def __getitem__(self, key: Any) -> QTensor:
        return self._rearrange(lambda array: array[key])

    def __repr__(self) -> str:
        return f"QTensor({self.scheme}, shape={self.shape}, block_shape={self.block_shape}, device={self.device!r})"

    def _with_grids(self, codes: Array, change: Callable[[Array], Array], block_shape: Shape) -> QTensor:
        """A tensor of these codes, with `change` applied to the scales, the zero points and the offsets."""
        points, offsets = (None if grid is None else change(grid) for grid in (self.zero_points, self.offsets))
        return QTensor(codes, change(self.scales), points, self.scheme, block_shape, offsets)

    def _map_arrays(self, change: Callable[[Array], Array], block_shape: Shape) -> QTensor:
        return self._with_grids(change(self.codes), change, block_shape)

    def _rearrange(self, move: Callable[[Array], Array]) -> QTensor:
        """Apply a shape operation to the values and to their block indices, and derive the new blocks from those."""
        xp = namespace(self.codes)
        codes = xp.asarray(move(self.codes))
        block_ids = xp.asarray(move(blocks.block_indices(self.shape, self.block_shape, self.codes)))
        block_shape = blocks.largest_blocks(block_ids)
        corners = block_ids[tuple(slice(None, None, extent) for extent in block_shape)]
        return self._with_grids(codes, lambda grid: xp.asarray(grid.ravel()[corners]), block_shape)


def _searched(values: Array, scheme: Scheme) -> QTensor:
    assert isinstance(scheme.format, GgmlFormat)
    scheme.stored_bytes(values.shape)  # refuses rows that its blocks do not divide
    scales, offsets = GgmlSearch(scheme.format).best(values)
    block_shape = (1, scheme.block_size)
    codes = quantization.quantize_with_offsets(values, scales, offsets, block_shape, scheme)
    return QTensor(codes, scales, None, scheme, block_shape, offsets)


def count_non_finite(values: Array) -> int:
    return int((~namespace(values).isfinite(values.astype(np.float32, copy=False))).sum())


def _as_floats(x: Any) -> Array:
    if isinstance(x, QTensor):
        raise InputError("This tensor is already quantized. Call dequantize() first to requantize it.")
    try:
        values = namespace(x).asarray(x)
    except ValueError:
        raise InputError("Only a rectangular array can be quantized: these rows differ in length.") from None
    if values.dtype in WEIGHT_DTYPES:
        return values
    if values.dtype.kind not in "fiu":
        raise InputError(f"Only real numbers can be quantized, not {values.dtype}.")
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _per_block(what: str, given: Any, like: Array) -> Array:
    xp = namespace(like)
    try:
        array = xp.asarray(to_device(given, device_of(like)), dtype=np.float64)
    except (TypeError, ValueError):
        raise InputError(f"A {what} must be a number or an array of numbers, not {brief(given)}.") from None
    if array.size == 1:
        return xp.full(like.shape, array.ravel()[0])
    if array.squeeze().shape in (like.squeeze().shape, (like.size,)):
        return array.reshape(like.shape)
    raise InputError(f"Give one {what}, or one for each block: shape {list(like.shape)}, not {list(array.shape)}.")


def _given_scales(scale: Any, like: Array, scheme: Scheme) -> Array:
    with np.errstate(over="ignore"):
        scales = _per_block("scale", scale, like).astype(np.float32)
    signed = scheme.format.signed_scales and not scheme.affine
    if not namespace(scales).isfinite(scales).all() or (not signed and (scales < 0).any()):
        raise InputError("A scale must be finite, and may be negative only for symmetric integers under 8 bits.")
    return scales


def _given_zero_points(zero_point: Any, like: Array, scheme: Scheme) -> Array | None:
    points = _per_block("zero point", zero_point, like)
    if not scheme.affine:
        if points.any():
            raise InputError("A symmetric scheme has no zero point. Use Scheme(affine=True).")
        return None
    qmin, qmax = scheme.code_range
    if not ((points >= qmin) & (points <= qmax) & (points == points.round())).all():
        raise InputError(f"A zero point must be a whole number from {qmin} to {qmax}.")
    return points.astype(np.int8)
