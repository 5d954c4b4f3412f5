"""Converting layer specs to the C++ extension's objects."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from quantkit.backends import specs
from quantkit.base.errors import check_choice
from quantkit.quant import InputPlan, QTensor, Smooth
from quantkit.quant.arrays import BFLOAT16
from quantkit.quant.matrices import Weight

extension: Any = importlib.import_module("quantkit._native")

_ACTIVATIONS = {None: extension.Activation.none} | {
    name: extension.Activation[name] for name in specs.ACTIVATION_FUNCTIONS
}


def activation(name: str | None) -> Any:
    if name not in _ACTIVATIONS:
        check_choice("An activation", name, specs.ACTIVATION_FUNCTIONS)
    return _ACTIVATIONS[name]


def contiguous(array: np.ndarray | None) -> np.ndarray | None:
    """The array as the extension takes it: contiguous and aligned, with bf16 as uint16. It copies only if needed."""
    if array is None:
        return None
    return np.require(array.view(np.uint16) if array.dtype == BFLOAT16 else array, requirements=("C", "A"))


def weights(matrix: Weight) -> Any:
    if not isinstance(matrix, QTensor):
        return extension.Weights(contiguous(matrix))
    arrays = map(contiguous, (matrix.codes, matrix.scales, matrix.zero_points))
    if matrix.offsets is None:
        return extension.Weights(*arrays, matrix.block_shape[1], matrix.scheme.bits)
    offsets = matrix.offsets + matrix.scales * matrix.scheme.format.decode(np.zeros((), np.int8))  # the value of code 0
    return extension.Weights(*arrays, matrix.block_shape[1], 4 if matrix.scheme.bits <= 4 else 8, contiguous(offsets))


def transforms(plan: InputPlan) -> list[Any]:
    return [
        extension.Transform(contiguous(step.multipliers), 0)
        if isinstance(step, Smooth)
        else extension.Transform(None, step.size)
        for step in plan.transforms
    ]


def input_plan(plan: InputPlan, shared_blocks: int = 1) -> Any:
    quantized = plan.activations != "float"
    return extension.InputPlan(transforms(plan), quantized, plan.affine, plan.scale, plan.zero_point, shared_blocks)


def row_norm(spec: specs.NormSpec | None) -> Any:
    return spec and extension.Norm(
        extension.NormKind[spec.kind], contiguous(spec.weight), contiguous(spec.bias), spec.eps
    )


def attention(spec: specs.AttentionSpec) -> Any:
    bias = spec.relative_bias
    return extension.Attention(
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        scale=float(spec.scale),
        causal=bool(spec.causal),
        window=spec.window,
        frequencies=contiguous(spec.rotary.frequencies) if spec.rotary else None,
        rotary_gain=float(spec.rotary.gain) if spec.rotary else 1.0,
        query_norm=row_norm(spec.query_norm),
        key_norm=row_norm(spec.key_norm),
        relative_bias=None if bias is None else contiguous(bias.astype(np.float32, copy=False)),
        lookahead=spec.lookahead,
        softcap=float(spec.softcap or 0),
        sinks=contiguous(spec.sinks),
    )
