"""Quantized matmuls and convolutions: the activation quantization and exact integer sums that all backends match."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from quantkit.backends.specs import ConvSpec, LinearSpec, TableSpec
from quantkit.execution.blas import matmul, single_threaded
from quantkit.quant import InputPlan, QTensor
from quantkit.quant.matrices import effective_weight

_TINY = np.finfo(np.float32).tiny


def quantize_inputs(x: np.ndarray, plan: InputPlan) -> tuple[np.ndarray, np.ndarray]:
    """Quantize each row of `x` to int8 with one scale. Return the values minus their zero point, and the scales.

    All of this is float32, with no fused multiply-add, so that every backend gets the same values.
    """
    low, high = x.min(axis=1, keepdims=True, initial=0), x.max(axis=1, keepdims=True, initial=0)
    if plan.activations == "static":
        scale = np.full_like(low, plan.scale)
    elif plan.affine:
        scale = (high - low) / np.float32(255)
    else:
        scale = np.maximum(-low, high) / np.float32(127)
    inverse = np.where(scale >= _TINY, np.float32(1) / scale, np.float32(0))
    if not plan.affine:
        qmin, qmax = -127, 127
    elif plan.activations == "static":
        qmin, qmax = -128 - plan.zero_point, 127 - plan.zero_point
    else:
        qmin = np.rint(low * inverse)
        qmax = qmin + 255
    xq = np.clip(np.rint(x * inverse), qmin, qmax)
    finite = np.isfinite(low) & np.isfinite(high)
    return np.where(finite, xq, np.float32(0)), np.where(finite, scale, np.float32(np.nan))


def _integer_matmul(xq: np.ndarray, codes: np.ndarray, zero_points: np.ndarray | None, threads: int) -> np.ndarray:
    """The exact result of xq @ (codes - zero_points).T, in a float type that holds every partial sum."""
    wide = np.float32 if codes.shape[1] * 255 * 255 < 2**24 else np.float64
    centred: np.ndarray = codes.astype(wide)
    if zero_points is not None:
        centred -= zero_points[:, None]
    return matmul(xq.astype(wide, copy=False), centred.T, threads)


def _spans(size: int, block: int) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(start, start + block) for start in range(0, size, block))


def _blockwise_matmul(x: np.ndarray, weight: QTensor, plan: InputPlan, threads: int, shared: int = 1) -> np.ndarray:
    """`shared` blocks in a row have one scale of the activations."""
    y, size = np.zeros((len(x), weight.shape[0]), np.float32), weight.block_shape[1]
    with single_threaded():
        for block, span in _spans(x.shape[1], size):
            if block % shared == 0:
                run, scale = quantize_inputs(x[:, span.start : span.start + shared * size], plan)
            xq, codes = run[:, block % shared * size :][:, :size], weight.scheme.format.decode(weight.codes[:, span])
            zero_points = None if weight.zero_points is None else weight.zero_points[:, block]
            sums = _integer_matmul(xq, codes, zero_points, threads).astype(np.float32, copy=False)
            y += sums * scale * weight.scales[:, block].astype(np.float32)
            if weight.offsets is not None:
                y += xq.sum(axis=1, keepdims=True) * scale * weight.offsets[:, block]
    return y


def linear(x: np.ndarray, spec: LinearSpec, threads: int) -> np.ndarray:
    x = spec.plan.on_inputs(x)
    if isinstance(spec.weight, QTensor) and spec.plan.activations != "float":
        y = _blockwise_matmul(x, spec.weight, spec.plan, threads, spec.shared_blocks)
    else:
        y = matmul(x, effective_weight(spec.weight, InputPlan(), 1).T, threads)
    return y if spec.bias is None else y + spec.bias


def embed(ids: np.ndarray, spec: TableSpec) -> np.ndarray:
    weight = spec.weight
    if not isinstance(weight, QTensor):
        return weight[ids].astype(np.float32)
    zero_points, offsets = (None if grid is None else grid[ids] for grid in (weight.zero_points, weight.offsets))
    rows = QTensor(weight.codes[ids], weight.scales[ids], zero_points, weight.scheme, weight.block_shape, offsets)
    return effective_weight(rows, spec.plan, 1)


def taps(
    x: np.ndarray,
    size: tuple[int, ...],
    kernel: tuple[int, ...],
    stride: tuple[int, int],
    dilation: tuple[int, int] = (1, 1),
) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each kernel position, yield its row, its column and the input pixels under it for an output of `size`."""
    for row, column in np.ndindex(*kernel):
        pixels = x[:, row * dilation[0] :: stride[0], column * dilation[1] :: stride[1]]
        yield row, column, pixels[:, : size[0], : size[1]]


def conv(x: np.ndarray, spec: ConvSpec, threads: int) -> np.ndarray:
    """A convolution as a sum of matmuls, one for each group and kernel position."""
    shape, weight, plan = spec.output_shape(x.shape), spec.weight, spec.plan
    x = plan.on_inputs(x)
    quantized = weight if isinstance(weight, QTensor) and plan.activations != "float" else None
    if quantized is None:
        weight = effective_weight(weight, InputPlan(), 1)
    elif not spec.blocked:
        xq, image_scales = quantize_inputs(x.reshape(len(x), np.prod(x.shape[1:])), plan)
        x = xq.reshape(x.shape)
    x = np.pad(x, ((0, 0), spec.padding[:2], spec.padding[2:], (0, 0)))
    outputs, channels = shape[3] // spec.groups, weight.shape[1]
    y = np.zeros((np.prod(shape[:3]), shape[3]), np.float64)
    for row, column, pixels in taps(x, shape[1:3], weight.shape[2:], spec.stride, spec.dilation):
        for group, outs in _spans(shape[3], outputs):
            inputs = pixels[..., group * channels : (group + 1) * channels].reshape(-1, channels)
            tap = (outs, slice(None), row, column)
            if quantized is None:
                y[:, outs] += matmul(inputs, np.asarray(weight[tap]).T, threads)
            elif spec.blocked:
                points = None if quantized.zero_points is None else quantized.zero_points[tap]
                part = QTensor(
                    quantized.codes[tap], quantized.scales[tap], points, quantized.scheme, quantized.block_shape[:2]
                )
                y[:, outs] += _blockwise_matmul(inputs, part, plan, threads)
            else:
                points = None if quantized.zero_points is None else quantized.zero_points[outs].ravel()
                y[:, outs] += _integer_matmul(inputs, quantized.codes[tap], points, threads)
    result = y.astype(np.float32).reshape(shape)
    if quantized is not None and not spec.blocked:
        result = result * image_scales.reshape(-1, 1, 1, 1) * quantized.scales.ravel().astype(np.float32)
    return result if spec.bias is None else result + spec.bias
