"""Hadamard rotation, as in QuaRot (arXiv:2404.00456), in its online, block-diagonal form.

A layer's inputs and its weight's columns are multiplied by the same orthonormal matrix. The output stays the same, and
an outlier is spread over its neighbours.
"""

from __future__ import annotations

from dataclasses import replace

from quantkit.algorithms.base import Algorithm
from quantkit.quant import InputPlan, Rotate
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

_MIN_SIZE = 8  # a smaller matrix spreads an outlier too little to pay for its time


class HadamardRotation(Algorithm):
    name, title = "hadamard", "Hadamard rotation"
    quantizes_while_writing = True

    def applies_to(self, tensor: TensorInfo, settings: Settings) -> bool:
        # Inputs of one sign have a large mean, which the rotation would gather into an outlier.
        if tensor.role == "other" or tensor.groups > 1 or tensor.after_relu:
            return False
        return _size(tensor, settings) >= min(_MIN_SIZE, settings.rotation_size)

    def initial_plan(self, plan: InputPlan, tensor: TensorInfo, settings: Settings) -> InputPlan:
        return replace(plan, transforms=(*plan.transforms, Rotate(_size(tensor, settings))))


def _size(tensor: TensorInfo, settings: Settings) -> int:
    """The largest power of two that divides the input channels and the block size."""
    scheme = settings.scheme_for(tensor)
    block = scheme.format.input_block or scheme.block_size
    spans = [
        tensor.shape[tensor.input_axis],
        *([block] if scheme.granularity in ("block", "tile") else []),
    ]
    return min(settings.rotation_size, *(span & -span for span in spans))
