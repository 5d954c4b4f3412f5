"""Packing weights into the kernels' layout, and unpacking them. They are uploaded first, and packed on the GPU."""

from __future__ import annotations

import math

import numpy as np

from quantkit.backends.cuda.driver import ceil_div, launch, launch_flat, round_up, threads_for
from quantkit.backends.cuda.memory import empty, on_device, zeros
from quantkit.backends.cuda.operands import BF16, F16, F32, INT4, INT8, Matrix
from quantkit.backends.protocol import Tensor
from quantkit.quant import QTensor
from quantkit.quant.matrices import Weight

_STEP = 32  # the depth of one int8 MMA
_WIDEST_TILE = 256


def pack_matrix(weight: Weight, gated: bool = False, blocked: bool | None = None, sums: bool = False) -> Matrix:
    """Pack a weight of [out, in] or [out, in, height, width]. By default, `blocked` means several blocks a row."""
    rows, width, taps = weight.shape[0], weight.shape[1], math.prod(weight.shape[2:])
    if isinstance(weight, QTensor):
        values, block, kind = weight.codes, min(weight.block_shape[1], width), INT8
    else:
        values, block, kind = (
            weight,
            width,
            F32 if weight.itemsize == 4 else F16 if weight.dtype == np.float16 else BF16,
        )
    blocks, span = -(-width // block), round_up(block, _STEP)
    blocked = blocks > 1 if blocked is None else blocked
    matrix = Matrix(None, None, None, None, rows, width, block, blocks, span, taps * blocks * span, kind, blocked)
    bits = np.moveaxis(values, 1, -1).view(f"i{values.itemsize}").reshape(-1, width)
    matrix = matrix._replace(values=padded(on_device(bits, bits.dtype), matrix, gated).reshape(rows, -1))
    if not isinstance(weight, QTensor):
        return matrix
    points = None if weight.zero_points is None else on_device(_by_row(weight.zero_points, gated), np.int8)
    matrix = matrix._replace(scales=on_device(_by_row(weight.scales, gated)), zero_points=points)
    if sums:
        matrix = matrix._replace(sums=zeros((round_up(rows, _WIDEST_TILE),), np.int32))
        launch("packing.sum_codes", rows, 128, matrix.values, matrix.sums, matrix.stride // 4)
    return _as_int4(matrix) if weight.scheme.bits == 4 else matrix


def _by_row(grid: np.ndarray, gated: bool) -> np.ndarray:
    """Scales or zero points in the order of the packed rows, flat, with room for a whole last tile."""
    rows: np.ndarray = np.moveaxis(grid, 1, -1).reshape(len(grid), -1)
    if gated:
        rows = rows.reshape(2, len(rows) // 2, -1).swapaxes(0, 1)
    return np.pad(rows.ravel(), (0, -rows.size % _WIDEST_TILE))


def padded(rows: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    """Pad each block of these rows, which are as wide as the matrix, to the matrix's span."""
    size = matrix.blocks * matrix.span
    if size == matrix.width and not gated:
        return rows
    result = empty((len(rows), size), rows.dtype)
    launch("packing.pad_blocks", len(rows), threads_for(size, 256), rows, result, matrix, rows.itemsize, gated)
    return result


def _as_int4(matrix: Matrix) -> Matrix:
    values = empty((matrix.rows, matrix.stride // 2), np.int8)
    launch_flat("packing.pack_int4", values.size // 4, matrix.values, values, values.size // 4)
    return matrix._replace(values=values, format=INT4)


def as_int8(matrix: Matrix) -> Matrix:
    """Unpack int4 weights to int8 scratch, which the tensor-core GEMM takes."""
    if matrix.format == INT8:
        return matrix
    values, words = empty((matrix.rows, matrix.stride), np.int8), matrix.values.size // 4
    launch_flat("packing.unpack_int4", words, matrix.values, values, words)
    return matrix._replace(values=values, format=INT8)


def to_bf16(x: Tensor) -> Tensor:
    """Cast float32 to bfloat16, held as int16."""
    y = empty(x.shape, np.int16)
    launch_flat("packing.narrow", ceil_div(x.size, 8), x, y, x.size)
    return y


def bf16_terms(x: Tensor) -> list[Tensor]:
    """Three bfloat16 arrays, held as int16, whose sum is exactly `x`. The largest is first."""
    terms = empty((3, round_up(x.size, 128)), np.int16)
    launch_flat("packing.split_bf16", ceil_div(x.size, 8), x, terms, x.size, terms.shape[1])
    return [term[: x.size].reshape(x.shape) for term in terms]


def float_rows(matrix: Matrix, count: int, ids: Tensor = None, first: int = 0) -> Tensor:
    """`count` rows as float32: those that `ids` names, or those from `first` on."""
    rows = empty((count, matrix.width))
    launch("packing.widen_rows", count, threads_for(matrix.width, 256), matrix, ids, first, rows)
    return rows
