"""Operations on float or quantized weights: applying and undoing input transforms, scaling and stacking."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantkit.quant.arrays import namespace
from quantkit.quant.ggml_layout import ggml_type_of
from quantkit.quant.inputs import InputPlan
from quantkit.quant.number_formats import INT4, INT8
from quantkit.quant.qtensor import QTensor
from quantkit.quant.scheme import Scheme

Weight = np.ndarray | QTensor


def transform_weight(values: np.ndarray, plan: InputPlan, input_axis: int) -> np.ndarray:
    """Apply `plan`'s transforms to a float weight, so that it gives the same output on transformed inputs."""
    if not plan.transforms:
        return values
    xp = namespace(values)
    return xp.moveaxis(plan.on_weights(xp.moveaxis(values.astype(np.float32), input_axis, -1)), -1, input_axis)


def effective_weight(weight: Weight, plan: InputPlan, input_axis: int) -> np.ndarray:
    """Dequantize a weight and undo `plan`'s transforms: the float32 weight that acts on the layer's raw input."""
    values = weight.dequantize() if isinstance(weight, QTensor) else weight.astype(np.float32)
    if not plan.transforms:
        return values
    xp = namespace(values)
    return xp.moveaxis(plan.undo_on_weights(xp.moveaxis(values, input_axis, -1)), -1, input_axis)


def effective_weight_chunks(
    weight: Weight, plan: InputPlan, input_axis: int, elements: int = 1 << 20
) -> Iterator[np.ndarray]:
    """Yield `effective_weight` in chunks along the first axis, each of about `elements` values."""
    count = weight.shape[0]
    extent = weight.block_shape[0] if isinstance(weight, QTensor) else 1
    unit = count if plan.transforms and input_axis == 0 else extent if extent < count else 1
    step = max(elements // math.prod(weight.shape[1:]) // unit, 1) * unit
    for start in range(0, count, step):
        rows, scale_rows = slice(start, start + step), slice(start // extent, -(-(start + step) // extent))
        if isinstance(weight, QTensor):
            points = None if weight.zero_points is None else weight.zero_points[scale_rows]
            offsets = None if weight.offsets is None else weight.offsets[scale_rows]
            scales = weight.scales[scale_rows]
            chunk: Weight = replace(
                weight, codes=weight.codes[rows], scales=scales, zero_points=points, offsets=offsets
            )
        else:
            chunk = weight[rows]
        yield effective_weight(chunk, plan, input_axis)


def per_output(weight: QTensor) -> QTensor:
    """Repeat scales and zero points so that each output channel (the first axis) has its own."""
    extent = weight.block_shape[0]
    if extent == 1:
        return weight
    rows = np.arange(weight.shape[0]) // extent
    zero_points = None if weight.zero_points is None else weight.zero_points[rows]
    offsets = None if weight.offsets is None else weight.offsets[rows]
    return QTensor(weight.codes, weight.scales[rows], zero_points, weight.scheme, (1, *weight.block_shape[1:]), offsets)


def scale_outputs(weight: Weight, gain: np.ndarray) -> Weight:
    """Multiply each output channel by its gain. Only a quantized weight's scales change, so this adds no error."""
    gain = gain.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
    if not isinstance(weight, QTensor):
        return weight.astype(np.float32) * gain
    weight = per_output(weight)
    offsets = None if weight.offsets is None else weight.offsets * gain
    return replace(weight, scales=weight.scales.astype(np.float32) * gain, offsets=offsets)


def for_kernels(weight: QTensor) -> QTensor:
    """The same values as int4 or int8, which the kernels take, unless it has offsets. Its format needs `has_kernel`."""
    scheme = weight.scheme
    if scheme.format in (INT4, INT8) or scheme.format.has_offsets:
        return weight
    codes = weight.codes if scheme.format.is_integer else scheme.format.decode(weight.codes).astype(np.int8)
    wider = INT4 if scheme.format.largest <= INT4.largest else INT8
    return replace(weight, codes=codes, scheme=replace(scheme, bits=wider.bits, number_format=wider.name))


def stack_outputs(weights: Sequence[Weight]) -> Weight:
    """Concatenate weights along the output axis. All are float, or all are quantized with one scheme."""
    parts = [per_output(weight) for weight in weights if isinstance(weight, QTensor)]
    if not parts:
        arrays = [weight for weight in weights if not isinstance(weight, QTensor)]
        return np.concatenate(arrays, dtype=np.float32 if len({array.dtype for array in arrays}) > 1 else None)
    block = math.gcd(*(chunk.block_shape[1] for chunk in parts))  # slicing a QTensor can shrink its blocks
    starts = np.arange(0, parts[0].shape[1], block)

    def stacked(arrays: list[np.ndarray]) -> np.ndarray:
        pairs = zip(arrays, (chunk.block_shape[1] for chunk in parts), strict=True)
        return np.concatenate([array if own == block else array[:, starts // own] for array, own in pairs])

    points = [chunk.zero_points for chunk in parts if chunk.zero_points is not None]
    offsets = [chunk.offsets for chunk in parts if chunk.offsets is not None]
    return replace(
        parts[0],
        codes=np.concatenate([chunk.codes for chunk in parts]),
        scales=stacked([chunk.scales for chunk in parts]),
        zero_points=stacked(points) if points else None,
        block_shape=(1, block),
        offsets=stacked(offsets) if offsets else None,
    )


def to_blocks(weight: QTensor) -> np.ndarray:
    """A matrix in llama.cpp's blocks, [rows, bytes]."""
    return ggml_type_of(weight.scheme.format).pack(weight.codes, weight.scales, weight.offsets)


def from_blocks(data: np.ndarray, scheme: Scheme) -> QTensor:
    codes, scales, offsets = ggml_type_of(scheme.format).unpack(data)
    return QTensor(codes, scales, None, scheme, (1, scheme.block_size), offsets)
