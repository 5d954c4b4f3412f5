"""Rounding a layer's inputs as another runtime does, for a weight that runs dequantized."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantkit.quant.arrays import Array, namespace
from quantkit.quant.inputs import InputPlan
from quantkit.quant.number_formats import FP8, INT8, NumberFormat
from quantkit.quant.quantization import divisors
from quantkit.quant.scheme import Scheme


@dataclass(frozen=True)
class FakeQuantize:
    """Quantizes each `block` of a token's activations under `plan`, and dequantizes it. None is the whole token.

    The plan's transforms are undone again, as a dequantized weight takes the raw inputs.
    """

    plan: InputPlan
    block: int | None
    format: NumberFormat = INT8
    global_scale: float | None = None  # NVFP4's: each block's scale times this is an E4M3

    @classmethod
    def of(cls, scheme: Scheme | None, plan: InputPlan) -> FakeQuantize | None:
        """What the runtime of this scheme does, or None if our kernels do that or the inputs stay float."""
        if scheme is None or scheme.format.has_kernel or not scheme.format.input_format or plan.activations == "float":
            return None
        own = scheme.block_size if scheme.granularity in ("block", "tile") else None
        return cls(plan, scheme.format.input_block or own, scheme.format.input_format)

    @np.errstate(all="ignore")
    def __call__(self, x: Array) -> Array:
        xp, width = namespace(x), x.shape[-1]
        rows, block = self.plan.on_inputs(x.reshape(-1, width)), self.block or width
        padded = xp.pad(rows, ((0, 0), (0, -width % block))) if width % block else rows
        rows = xp.ascontiguousarray(self._rounded(padded.reshape(-1, block)).reshape(padded.shape)[:, :width])
        for transform in reversed(self.plan.transforms):
            rows = transform.on_weights(rows)
        return xp.ascontiguousarray(rows).reshape(x.shape)

    def _rounded(self, blocks: Array) -> Array:
        xp, plan = namespace(blocks), self.plan
        low, high = xp.minimum(blocks.min(axis=1, keepdims=True), 0), xp.maximum(blocks.max(axis=1, keepdims=True), 0)
        if plan.scale is not None:
            scales = xp.full_like(low, plan.scale)
        elif self.global_scale is not None:
            exact = xp.maximum(-low, high) / np.float32(self.format.largest)
            scales = FP8.rounded(exact * np.float32(self.global_scale)) / np.float32(self.global_scale)
        else:
            scales = self.format.scales(low, high, plan.affine, True)
        zero_points = None
        if plan.affine:
            zero_points = xp.full_like(low, plan.zero_point) if plan.scale else -128 - xp.rint(low / divisors(scales))
        rounded = blocks / divisors(scales)
        self.format.nearest(zero_points, plan.affine)(rounded, rounded)
        rounded *= scales + (high - low) * 0  # a block with an infinity becomes NaN, as in the kernels
        return rounded
