"""How a tensor's values are stored."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from quantkit.base.errors import InputError, check_choice, check_count

Shape = tuple[int, ...]

GRANULARITIES = ("tensor", "channel", "block")
FEWEST_BLOCKED_CHANNELS = 32


@dataclass(frozen=True)
class Scheme:
    """Which values share a scale, and how wide codes and scales are. `block_size` matters for blocks alone."""

    granularity: str = "block"
    block_size: int = 32
    bits: int = 8
    affine: bool = False
    scale_dtype: str = "f32"

    def __post_init__(self) -> None:
        check_choice("granularity", self.granularity, GRANULARITIES)
        object.__setattr__(self, "block_size", check_count("block_size", self.block_size))
        check_choice("bits", self.bits, (8, 4))
        check_choice("affine", self.affine, (False, True))
        check_choice("scale_dtype", self.scale_dtype, ("f16", "f32"))

    @property
    def code_range(self) -> tuple[int, int]:
        if self.bits == 4:
            return -8, 7
        return (-128 if self.affine else -127), 127

    def block_shape(self, shape: Shape, input_axis: int = -1) -> Shape:
        """The extent along each axis of the values that share one scale.

        Outputs run along the first axis, or along the last where the first holds the inputs.
        """
        whole = [max(size, 1) for size in shape]
        if not shape or self.granularity == "tensor":
            return tuple(whole)
        if not -len(shape) <= input_axis < len(shape):
            raise InputError(f"Input axis {input_axis} is outside a tensor of shape {list(shape)}.")
        input_axis %= len(shape)
        if self.granularity == "block":
            return tuple(self.block_size if axis == input_axis else 1 for axis in range(len(shape)))
        if len(shape) > 1:
            whole[-1 if input_axis == 0 else 0] = 1
        return tuple(whole)

    def for_convolution(self, shape: Shape) -> Scheme:
        """The scheme that a kernel [out, channels a group, ...] gets: too few channels make no block."""
        if self.granularity == "block" and shape[1] < FEWEST_BLOCKED_CHANNELS:
            return replace(self, granularity="channel")
        return self

    def stored_bytes(self, shape: Shape, input_axis: int = -1) -> int:
        """The size on disk of a tensor's codes, scales and zero points."""
        scales = math.prod(grid_shape(shape, self.block_shape(shape, input_axis)))
        per_scale = (2 if self.scale_dtype == "f16" else 4) + self.affine
        return math.prod(packed_shape(shape, self.bits)) + scales * per_scale

    def __str__(self) -> str:
        span = f"block {self.block_size}" if self.granularity == "block" else self.granularity
        return f"int{self.bits} {span}" + (" affine" if self.affine else "")


def grid_shape(shape: Shape, block_shape: Shape) -> Shape:
    """How many blocks lie along each axis: the shape of the scales."""
    return tuple(-(-size // block) for size, block in zip(shape, block_shape, strict=True))


def packed_shape(shape: Shape, bits: int) -> Shape:
    """The shape of the bytes that hold the codes. Int4 neighbours along the last axis share a byte."""
    return (*shape[:-1], (shape[-1] + 1) // 2) if bits == 4 and shape else shape
