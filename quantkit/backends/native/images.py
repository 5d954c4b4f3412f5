"""Converting convolution, pooling and GroupNorm specs to the C++ extension's objects."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from quantkit.backends.native import layers
from quantkit.backends.native.layers import contiguous, extension
from quantkit.backends.protocol import Int8Images
from quantkit.backends.specs import ConvSpec, NormSpec, PoolSpec
from quantkit.quant import QTensor


def group_norm(spec: NormSpec) -> Any:
    return extension.GroupNorm(spec.groups, contiguous(spec.weight), contiguous(spec.bias), spec.eps)


def pooling_window(spec: PoolSpec, shape: tuple[int, ...]) -> Any:
    spec.output_shape(shape)
    rows, columns = spec.padding
    return extension.Window(spec.kernel or shape[1:3], spec.stride, (1, 1), (rows, rows, columns, columns))


static_plan = functools.lru_cache(1024)(layers.input_plan)  # for the plans that each run passes


def operand(x: np.ndarray | Int8Images | None, takes_int8: bool = False) -> tuple[np.ndarray | None, Any]:
    """A convolution's input or residual as the extension takes it, and the plan of its codes if it has those."""
    if not isinstance(x, Int8Images):
        return x, None
    return (x.codes, static_plan(x.plan)) if takes_int8 else (x.dequantize(), None)


def convolution(engine: Any, spec: ConvSpec) -> Any:
    _, channels, height, width = spec.weight.shape
    window = extension.Window((height, width), spec.stride, spec.dilation, spec.padding)
    if spec.groups > 1 and channels == 1 and not spec.blocked and height * width <= extension.Depthwise.most_taps:
        return _depthwise(spec, window)
    biases = [None] * spec.groups if spec.bias is None else list(map(contiguous, np.split(spec.bias, spec.groups)))
    return extension.Conv(engine, _matrices(spec), biases, layers.input_plan(spec.plan), window, channels, spec.blocked)


def _gemm_layout(kernel: np.ndarray, groups: int) -> np.ndarray:
    """Reshape [out, channels, height, width] to the GEMM layout [groups, out / groups, height * width * channels]."""
    return np.moveaxis(kernel, 1, -1).reshape(groups, len(kernel) // groups, -1)


def _matrices(spec: ConvSpec) -> list[Any]:
    weight = spec.weight
    if not isinstance(weight, QTensor):
        return [extension.Weights(contiguous(part)) for part in _gemm_layout(weight, spec.groups)]
    codes, channels = weight.codes, weight.shape[1]
    block = min(weight.block_shape[1], channels) if spec.blocked else codes[0].size
    if spec.blocked and channels % block:  # pad each kernel position's last block; the activations there are zero
        codes = np.pad(codes, ((0, 0), (0, -channels % block), (0, 0), (0, 0)))
    points = [None] * spec.groups if weight.zero_points is None else _gemm_layout(weight.zero_points, spec.groups)
    parts = zip(_gemm_layout(codes, spec.groups), _gemm_layout(weight.scales, spec.groups), points, strict=True)
    return [extension.Weights(*map(contiguous, arrays), block, weight.scheme.bits) for arrays in parts]


def _depthwise(spec: ConvSpec, window: Any) -> Any:
    weight, outputs = spec.weight, spec.weight.shape[0]
    if isinstance(weight, QTensor):
        gains = weight.scales.ravel().astype(np.float32)
        values = weight.codes.astype(np.float32) - (0 if weight.zero_points is None else weight.zero_points)
    else:
        gains, values = np.ones(outputs, np.float32), weight.astype(np.float32)
    bias = np.zeros(outputs, np.float32) if spec.bias is None else spec.bias
    arrays = map(contiguous, (values.reshape(outputs, -1).T, gains, bias))
    return extension.Depthwise(*arrays, layers.input_plan(spec.plan), window, spec.groups)
