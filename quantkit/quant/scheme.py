"""A quantization scheme: number format, granularity and symmetry."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from quantkit.base.errors import InputError, brief, check_choice, check_count
from quantkit.quant.arrays import Shape
from quantkit.quant.ggml_layout import own_layout
from quantkit.quant.number_formats import NUMBER_FORMATS, NumberFormat

GRANULARITIES = ("tensor", "channel", "block", "tile")
MIN_BLOCKED_CHANNELS = 32
INTEGERS = "int"


@dataclass(frozen=True)
class Scheme:
    """How a weight is quantized: one scale per tensor, per output channel, or per block of `block_size` inputs.

    A block is what vLLM calls a group, and a tile is a square of `block_size` outputs and inputs. `affine` is
    asymmetric quantization, with zero points. `number_format` is "int" for integers of `bits`, or a name in
    `NUMBER_FORMATS`, which then sets `bits`, and the block size if it has only one.
    """

    granularity: str = "block"
    block_size: int = 32
    bits: int = 8
    affine: bool = False
    scale_dtype: str = "f32"
    number_format: str = INTEGERS

    def __post_init__(self) -> None:
        check_choice("granularity", self.granularity, GRANULARITIES)
        object.__setattr__(self, "block_size", check_count("block_size", self.block_size))
        check_choice("number_format", self.number_format, (INTEGERS, *NUMBER_FORMATS))
        if self.number_format == INTEGERS:
            check_choice("bits", self.bits, [each.bits for each in NUMBER_FORMATS.values() if each.is_integer])
        else:
            chosen = self.format
            if self.bits not in (Scheme.bits, chosen.bits):
                raise InputError(f"{chosen.name} has {chosen.bits} bits, not {brief(self.bits)}.")
            object.__setattr__(self, "bits", chosen.bits)
            if chosen.fixed_block:
                object.__setattr__(self, "granularity", "block")
                object.__setattr__(self, "block_size", chosen.fixed_block)
            if own_layout(chosen):  # in memory, that is
                object.__setattr__(self, "scale_dtype", "f32")
            object.__setattr__(self, "number_format", INTEGERS if chosen.is_integer else chosen.name)
        check_choice("affine", self.affine, (False, True))
        check_choice("scale_dtype", self.scale_dtype, ("f16", "f32"))
        if self.affine and not self.format.is_integer:
            raise InputError(f"{self.format.name} has no zero point, so it cannot be affine.")

    @property
    def format(self) -> NumberFormat:
        return NUMBER_FORMATS[f"int{self.bits}" if self.number_format == INTEGERS else self.number_format]

    @property
    def code_range(self) -> tuple[int, int]:
        return self.format.code_range(self.affine)

    def to_dict(self) -> dict[str, Any]:
        """The scheme as files store it. An integer scheme omits `number_format`, as the first release did."""
        return {key: value for key, value in asdict(self).items() if (key, value) != ("number_format", INTEGERS)}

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
        if self.granularity == "tile":
            return (*[self.block_size] * 2, *whole[2:])[: len(shape)]
        if len(shape) > 1:
            whole[-1 if input_axis == 0 else 0] = 1
        return tuple(whole)

    def for_convolution(self, shape: Shape) -> Scheme:
        """The scheme for a convolution weight [out, in / groups, ...]: per channel if it has too few inputs."""
        if self.format.fixed_block or self.granularity == "tile":
            raise InputError(f"{self} is for matrices. Give convolutions another scheme, in a recipe's rule.")
        if self.granularity == "block" and shape[1] < MIN_BLOCKED_CHANNELS:
            return replace(self, granularity="channel")
        return self

    def stored_bytes(self, shape: Shape, input_axis: int = -1) -> int:
        """The size on disk of a tensor's quantized values, scales and zero points."""
        if layout := own_layout(self.format):
            return math.prod(shape) // shape[input_axis] * layout.row_bytes(shape[input_axis])
        scales = math.prod(grid_shape(shape, self.block_shape(shape, input_axis)))
        per_scale = (2 if self.scale_dtype == "f16" else 4) + self.affine
        return math.prod(self.format.packed_shape(shape)) + scales * per_scale

    def __str__(self) -> str:
        if self.format.fixed_block:
            return self.format.name
        span = f"{self.granularity} {self.block_size}" if self.granularity in ("block", "tile") else self.granularity
        return f"{self.format.name} {span}" + (" affine" if self.affine else "")


def grid_shape(shape: Shape, block_shape: Shape) -> Shape:
    """The shape of the scales: the number of blocks along each axis."""
    return tuple(-(-size // block) for size, block in zip(shape, block_shape, strict=True))
