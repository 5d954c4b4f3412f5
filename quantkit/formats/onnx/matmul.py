"""Quantized matmuls as the operators that ONNX Runtime runs in int8."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from quantkit.formats.constraints import ONNX_BLOCKS
from quantkit.formats.onnx.builder import FLOAT, INT32, SIGNED_BYTE, UINT8, GraphBuilder, Operand
from quantkit.formats.onnx.storage import StoredWeight, transformed
from quantkit.quant import InputPlan, QTensor
from quantkit.quant.headroom import has_headroom
from quantkit.quant.matrices import Weight
from quantkit.quant.number_formats import INT8
from quantkit.quant.number_formats.integer import Integer
from quantkit.quant.sources import WeightSource

_TINY = float(np.finfo(np.float32).tiny)
_MIDDLE = np.uint8(128)
_FLOAT_INPUTS, _INT8_INPUTS = 1, 4  # MatMulNBits' accuracy levels


class QuantizedInputs(NamedTuple):
    """Activations quantized to uint8. Each dequantizes to (value - zero_point + offset) * scale."""

    codes: str
    zero_point: Operand
    scale: Operand
    shared: bool = True  # one scale for the tensor, and not one for each token or image
    offset: str | None = None


def quantize_inputs(g: GraphBuilder, x: str, plan: InputPlan, axes: list[int] | None) -> QuantizedInputs:
    """Quantize activations as the reference backend does. A dynamic scale is over `axes`, or with None, over all."""
    if plan.scale is not None:
        zero = np.uint8(plan.zero_point + 128)
        codes = g("QuantizeLinear", x, max(plan.scale, _TINY), zero)
        return QuantizedInputs(codes if plan.affine else g("Clip", codes, np.uint8(1)), zero, plan.scale)
    if plan.affine and axes is None:
        codes, scale, point = g.several("DynamicQuantizeLinear", x)
        return QuantizedInputs(codes, point, scale)
    low, high = (g(op, x, axes) if axes else g(op, x, keepdims=0) for op in ("ReduceMin", "ReduceMax"))
    if not plan.affine:
        scale = g("Max", g("Div", g("Max", g("Neg", low), high), 127.0), _TINY)
        if axes is None:
            return QuantizedInputs(g("QuantizeLinear", x, scale, _MIDDLE), _MIDDLE, scale)
        each = g("Reshape", scale, [-1])
        codes = g("QuantizeLinear", x, each, g("Expand", _MIDDLE, g("Shape", each)), axis=0)
        return QuantizedInputs(codes, _MIDDLE, scale, shared=False)
    low = g("Min", low, 0.0)
    scale = g("Max", g("Div", g("Sub", g("Max", high, 0.0), low), 255.0), _TINY)
    inverse, zero = g("Reciprocal", scale), np.uint8(0)
    offset = g("Round", g("Mul", low, inverse))
    # Rounding comes first, since an odd offset would send ties the other way. Pixels scaled to [-1, 1] are all ties.
    codes = g("QuantizeLinear", g("Sub", g("Round", g("Mul", x, inverse)), offset), 1.0, zero)
    return QuantizedInputs(codes, zero, scale, False, offset)


def sums_are_exact(g: GraphBuilder) -> str:
    """Whether this CPU multiplies uint8 by int8 without saturating, which x86 without VNNI does not.

    It is a constant, so ONNX Runtime finds it once, as it loads, and keeps one branch of each If on it.
    """
    size = 16
    sums = g("MatMulInteger", np.full((size, size), 255, np.uint8), np.full((size, size), 127, np.int8))
    return g("Equal", g("ReduceMin", sums, keepdims=0), np.int32(size * 255 * 127))


def with_bias(g: GraphBuilder, y: str, bias: str) -> str:
    return g("Add", y, bias) if bias else y


@dataclass(frozen=True)
class PerChannelMatmul:
    """A matmul of quantized activations and per-channel quantized weights."""

    matrix: StoredWeight  # as [in, out]
    totals: str  # each output's sum of weights, which an offset of the inputs multiplies
    may_saturate: bool

    @classmethod
    def of(
        cls, g: GraphBuilder, path: str, weight: QTensor, plan: InputPlan, per_sample: bool = False
    ) -> PerChannelMatmul:
        totals = ""
        if plan.affine and plan.scale is None and not per_sample:
            sums = weight.codes.sum(axis=1, keepdims=True, dtype=np.int64)
            if weight.zero_points is not None:
                sums -= weight.zero_points.astype(np.int64) * weight.shape[1]
            totals = g.weight(f"{path}.totals", (sums.astype(np.float32) * weight.scales).ravel())
        return cls(StoredWeight.of(g, path, weight.transpose()), totals, not has_headroom(weight.codes))

    def __call__(self, g: GraphBuilder, x: QuantizedInputs, bias: str) -> str:
        codes = self.matrix.int8(g)
        scales = g("Reshape", g("Cast", self.matrix.scales, to=FLOAT), [-1])
        points = g("Reshape", self.matrix.zero_points, [-1]) if self.matrix.zero_points else np.int8(0)

        def matmul(retyped: Callable[[Operand], Operand]) -> str:
            scale, added = (x.scale, bias) if x.shared else (1.0, "")
            operands = (x.codes, retyped(codes), scale, scales, x.zero_point, retyped(points), added)
            return g("MatMulIntegerToFloat", *operands)

        def unsigned(signed: Operand) -> str:
            return g("Cast", g("Add", g("Cast", signed, to=INT32), np.int32(128)), to=UINT8)

        # Signed weights are the fast ones, and unsigned ones are exact everywhere.
        fast = partial(matmul, lambda signed: signed)
        y = g.if_else(sums_are_exact(g), fast, partial(matmul, unsigned)) if self.may_saturate else fast()
        if x.shared:
            return y
        if x.offset is not None:
            y = g("Add", y, g("Mul", x.offset, self.totals))
        return with_bias(g, g("Mul", y, x.scale), bias)


@dataclass(frozen=True)
class BlockwiseMatmul:
    """A matmul with blockwise weights. It takes float activations, which MatMulNBits quantizes itself."""

    operands: tuple[str, str, str]
    attributes: dict[str, int]

    @classmethod
    def of(cls, g: GraphBuilder, path: str, weight: QTensor, plan: InputPlan) -> BlockwiseMatmul:
        (outputs, inputs), bits, size = weight.shape, weight.scheme.bits, weight.scheme.block_size
        codes = Integer(bits).pack_unsigned(np.pad(weight.codes, ((0, 0), (0, -inputs % size))))
        points = weight.zero_points
        operands = (
            g.weight(f"{path}.codes", codes.reshape(outputs, -1, size * bits // 8)),
            g.weight(f"{path}.scales", weight.scales),
            "" if points is None else g.weight(f"{path}.zero_points", Integer(bits).pack_unsigned(points)),
        )
        level = _FLOAT_INPUTS if plan.activations == "float" else _INT8_INPUTS
        return cls(operands, {"K": inputs, "N": outputs, "bits": bits, "block_size": size, "accuracy_level": level})

    def __call__(self, g: GraphBuilder, x: str, bias: str) -> str:
        codes, scales, points = self.operands
        return with_bias(g, g("MatMulNBits", x, codes, g("Cast", scales, to=FLOAT), points, **self.attributes), bias)


@dataclass(frozen=True)
class FloatMatmul:
    matrix: StoredWeight  # as [in, out]

    def __call__(self, g: GraphBuilder, x: str, bias: str) -> str:
        return with_bias(g, g("MatMul", x, self.matrix.floats(g)), bias)


Matmul = PerChannelMatmul | BlockwiseMatmul | FloatMatmul


def matmul_for(g: GraphBuilder, path: str, weight: Weight, plan: InputPlan) -> Matmul:
    """The matmul for a weight of shape [out, in]."""
    if isinstance(weight, QTensor):
        scheme = weight.scheme
        if scheme.granularity == "block" and scheme.block_size in ONNX_BLOCKS:
            return BlockwiseMatmul.of(g, path, weight, plan)
        if plan.activations != "float":
            return PerChannelMatmul.of(g, path, weight, plan)
    return FloatMatmul(StoredWeight.of(g, path, weight.transpose()))


def apply_matmul(g: GraphBuilder, matmul: Matmul, x: str, plan: InputPlan, bias: str) -> str:
    """A linear layer on rows `x`, with its input transformed and quantized as `plan` says."""
    inputs = transformed(g, x, plan)
    if isinstance(matmul, PerChannelMatmul):
        return matmul(g, quantize_inputs(g, inputs, plan, [-1]), bias)
    return matmul(g, inputs, bias)


def tied_embedding(g: GraphBuilder, head: Matmul, source: WeightSource) -> StoredWeight | None:
    """An embedding from the initializers of the LM head that it is tied to. None unless those are symmetric int8."""
    scheme, (rows, width) = source.scheme, source.shape
    if scheme is None or scheme.format is not INT8 or scheme.affine:
        return None
    if isinstance(head, BlockwiseMatmul):
        unsigned = g("Slice", g("Reshape", head.operands[0], [rows, -1]), [0], [width], [1])
        codes = g("Cast", g("Sub", g("Cast", unsigned, to=INT32), np.int32(128)), to=SIGNED_BYTE)
        return StoredWeight(codes, source.shape, head.operands[1], block_shape=(1, scheme.block_size))
    matrix = head.matrix
    return StoredWeight(
        g("Transpose", matrix.codes), source.shape, g("Transpose", matrix.scales), "", matrix.block_shape[::-1]
    )
