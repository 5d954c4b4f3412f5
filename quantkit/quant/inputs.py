"""A layer's input transforms (SmoothQuant scales, Hadamard rotation) and its activation quantization."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quantkit.base.errors import InputError, check_choice, check_count
from quantkit.quant.arrays import Array, namespace

ACTIVATIONS = ("dynamic", "static", "float")
ROTATION_SIZES = tuple(2**power for power in range(1, 9))


@dataclass(frozen=True, eq=False)
class Smooth:
    """SmoothQuant scales: input channel j is multiplied by `multipliers[j]`, and weight column j is divided by it."""

    multipliers: np.ndarray

    def __post_init__(self) -> None:
        values = self.multipliers
        if values.ndim != 1 or values.dtype != np.float32 or not (np.isfinite(values) & (values > 0)).all():
            raise InputError("SmoothQuant multipliers must be a float32 vector of positive, finite numbers.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Smooth) and np.array_equal(self.multipliers, other.multipliers)

    def __hash__(self) -> int:
        return hash(self.multipliers.tobytes())

    def fits(self, width: int) -> bool:
        return len(self.multipliers) == width

    def on_inputs(self, x: Array) -> Array:
        return x * namespace(x).asarray(self.multipliers)

    def on_weights(self, w: Array) -> Array:
        return w / namespace(w).asarray(self.multipliers)


@dataclass(frozen=True)
class Rotate:
    """A block-diagonal Hadamard rotation, as in QuaRot, of each `size` input channels and weight columns."""

    size: int

    def __post_init__(self) -> None:
        check_choice("A Hadamard rotation's size", self.size, ROTATION_SIZES)

    def fits(self, width: int) -> bool:
        return width % self.size == 0

    def on_inputs(self, x: Array) -> Array:
        """The fast Walsh-Hadamard transform, normalized last. The kernels match its order of operations bit for bit."""
        # With a block's elements on the first axis, each butterfly is a few long vector operations.
        blocks = x.reshape(-1, self.size).T.copy()
        stride = 1
        while stride < self.size:
            pairs = blocks.reshape(self.size // (2 * stride), 2, stride * blocks.shape[1])
            difference = pairs[:, 0] - pairs[:, 1]
            pairs[:, 0] += pairs[:, 1]
            pairs[:, 1] = difference
            stride *= 2
        blocks *= np.float32(1 / math.sqrt(self.size))
        return blocks.T.reshape(x.shape)

    on_weights = on_inputs


Transform = Smooth | Rotate


@dataclass(frozen=True)
class InputPlan:
    """How a layer prepares its input for the matmul: it applies `transforms` in order, and then quantizes it.

    `activations` is "dynamic" for scales computed at run time, "static" for the calibrated `scale` and `zero_point`, or
    "float" for weight-only quantization. `affine` (asymmetric) activations use all of [-128, 127] around a zero point,
    which gains a bit after a ReLU. With `int8_residual`, a residual connection that starts at this input carries its
    quantized values too. All methods take float32 arrays with the input channels on the last axis.
    """

    activations: str = "float"
    transforms: tuple[Transform, ...] = ()
    affine: bool = False
    scale: float | None = None
    zero_point: int = 0
    int8_residual: bool = False

    def __post_init__(self) -> None:
        check_choice("activations", self.activations, ACTIVATIONS)
        check_choice("affine", self.affine, (False, True))
        if (self.scale is None) == (self.activations == "static"):
            raise InputError("Static activations, and no others, have a scale. Calibration on data finds it.")
        if self.scale is not None and not (isinstance(self.scale, float) and 0 <= self.scale < 3e38):
            raise InputError(f"A static scale must be a finite float that is not negative, not {self.scale!r}.")
        bounds = (-128, 127) if self.affine and self.activations == "static" else (0, 0)
        check_count("This input's zero point", self.zero_point, *bounds)
        check_choice("int8_residual", self.int8_residual, (False, True))
        if self.int8_residual and (self.scale is None or self.transforms):
            raise InputError("An int8 residual needs static activations with no input transform.")

    def check_width(self, width: int) -> None:
        if not all(transform.fits(width) for transform in self.transforms):
            raise InputError(f"An input transform does not fit a layer of {width} inputs.")

    def on_inputs(self, x: Array) -> Array:
        for transform in self.transforms:
            x = transform.on_inputs(x)
        return x

    def on_weights(self, w: Array) -> Array:
        for transform in self.transforms:
            w = transform.on_weights(w)
        return w

    def undo_on_weights(self, w: Array) -> Array:
        """Invert `on_weights`. For both kinds of transform, the inverse is what the transform does to inputs."""
        for transform in reversed(self.transforms):
            w = transform.on_inputs(w)
        return w
