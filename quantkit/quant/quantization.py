"""The arithmetic of quantization: ranges to scales and zero points, and floats to quantized values and back."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from quantkit.quant import blocks
from quantkit.quant.arrays import Array, Shape, namespace
from quantkit.quant.scale_format import F16_MAX
from quantkit.quant.scheme import Scheme

# f16's smallest step is 2^-24, so this is the least value that it holds to 8 significant bits.
_MIN_F16_SCALE = 2.0**-17
_F32_MAX = np.finfo(np.float32).max


class BlockQuantizer(Protocol):
    """The two full passes over a weight in RTN. This module implements them, and so do the native kernels."""

    def min_max(self, values: Array, block_shape: Shape) -> tuple[Array, Array]: ...

    def quantize_blocks(
        self, values: Array, scales: Array, zero_points: Array | None, block_shape: Shape, scheme: Scheme
    ) -> Array: ...


def min_max(values: Array, block_shape: Shape) -> tuple[Array, Array]:
    """Each block's minimum and maximum as float32, extended to include zero. NaN propagates to both."""
    xp = namespace(values)
    blocked = blocks.split(values.astype(np.float32, copy=False), block_shape)
    axes = blocks.inner_axes(blocked)
    low, high = xp.minimum(blocked.min(axis=axes), 0), xp.maximum(blocked.max(axis=axes), 0)
    return xp.asarray(low + 0), xp.asarray(high + 0)  # which of 0 and -0 is larger depends on the machine


def scales_for(low: Array, high: Array, scheme: Scheme, positive: bool = False) -> Array:
    """The float32 scales that cover the ranges from `low` to `high`. With `positive`, none is negative."""
    with np.errstate(under="ignore"):
        return namespace(low).asarray(scheme.format.scales(low, high, scheme.affine, positive))


def fits_f16(scales: Array) -> bool:
    """Whether f16 holds every scale to at least 8 significant bits."""
    magnitudes = abs(scales)
    return bool(((magnitudes == 0) | ((magnitudes >= _MIN_F16_SCALE) & (magnitudes <= F16_MAX))).all())


def stored_scales(scales: Array, scheme: Scheme) -> Array:
    """Cast scales to the scheme's `scale_dtype`, or keep float32 where f16 cannot hold them all."""
    use_f16 = scheme.scale_dtype == "f16" and fits_f16(scales)
    return scales.astype(np.float16 if use_f16 else np.float32, copy=False)


def divisors(scales: Array) -> Array:
    """The scales as float32 divisors. A zero scale becomes infinity, so that its block quantizes to zeros."""
    return namespace(scales).where(scales == 0, np.float32(np.inf), scales.astype(np.float32, copy=False))


def _encoded(values: Array, scales: Array, scheme: Scheme) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        return scheme.format.encode(values / divisors(scales))


def zero_points_for(low: Array, scales: Array, scheme: Scheme) -> Array | None:
    """The zero points that map `low` to the smallest quantized value, or None for a symmetric scheme."""
    if not scheme.affine:
        return None
    qmin, qmax = scheme.code_range
    xp = namespace(low)
    return xp.asarray(xp.clip(qmin - _encoded(low, scales, scheme), qmin, qmax), dtype=np.int8)


def quantize_values(values: Array, scales: Array, zero_points: Array | None, scheme: Scheme) -> Array:
    """Quantize float32 values to the nearest, with saturation. Scales and zero points broadcast against them."""
    xp = namespace(values)
    codes = _encoded(values, scales, scheme)
    if zero_points is not None:
        codes = codes + zero_points
    return xp.asarray(xp.clip(codes, *scheme.code_range), dtype=np.int8)


def dequantize_values(codes: Array, scales: Array, zero_points: Array | None, scheme: Scheme) -> Array:
    """Dequantize to float32. Scales and zero points broadcast against `codes`."""
    values = scheme.format.decode(codes)
    if zero_points is not None:
        values -= zero_points
    scales = scales.astype(np.float32, copy=False)
    with np.errstate(under="ignore", over="ignore"):
        values *= scales
    # A weight near float32's maximum may dequantize to a value past it.
    if (abs(scales) > _F32_MAX / max(256, scheme.format.largest)).any():
        return namespace(values).clip(values, -_F32_MAX, _F32_MAX)
    return values


def quantize_blocks(
    values: Array, scales: Array, zero_points: Array | None, block_shape: Shape, scheme: Scheme
) -> Array:
    """Quantize with one scale and zero point for each block."""
    blocked = blocks.split(values.astype(np.float32, copy=False), block_shape)
    offsets = None if zero_points is None else blocks.spread(zero_points)
    return blocks.join(quantize_values(blocked, blocks.spread(scales), offsets, scheme), values.shape)


def quantize_with_offsets(
    values: Array, scales: Array, offsets: Array | None, block_shape: Shape, scheme: Scheme
) -> Array:
    """Quantize with one scale and, if given, one offset for each block."""
    if offsets is not None:
        values = blocks.join(blocks.split(values, block_shape) - blocks.spread(offsets), values.shape)
    return quantize_blocks(values, scales, None, block_shape, scheme)
