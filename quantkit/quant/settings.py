"""The quantization settings of one tensor."""

from __future__ import annotations

import builtins
from dataclasses import dataclass, field, fields
from functools import cached_property

from quantkit.base.errors import InputError, brief, check_choice
from quantkit.quant.ggml_layout import own_layout
from quantkit.quant.inputs import ACTIVATIONS, ROTATION_SIZES, InputPlan
from quantkit.quant.number_formats import INT8
from quantkit.quant.roles import TensorInfo
from quantkit.quant.scale_format import ScaleFormat
from quantkit.quant.scheme import INTEGERS, Scheme

CALIBRATIONS = ("minmax", "percentile", "mse")  # the range estimators of algorithms/ranges.py
# Each algorithm's name, and its recipe key.
ALGORITHM_KEYS = {
    "hadamard": "rotate", "smoothquant": "smooth", "gptq": "gptq",
    "qep": "sequential", "yaqa": "two_sided", "guidedquant": "token_weights",
}  # fmt: skip
_MAX_STEM_CHANNELS = 4


@dataclass(frozen=True)
class Settings:
    """Each field but the last is a recipe key, which docs/schemes.md explains. The defaults are the `plain` preset.

    An algorithm skips the tensors that it does not apply to, as SmoothQuant skips an embedding.
    """

    granularity: str = "block"
    block_size: int = 32
    bits: int = 8
    affine: bool = False
    scale_dtype: str = "f16"
    activations: str = "dynamic"
    affine_activations: bool = False
    calibration: str = "minmax"
    percentile: builtins.float = 99.99
    rotate: bool = False
    rotation_size: int = 64
    smooth: bool = False
    fold: bool = False
    gptq: bool = False
    headroom: bool = False
    float: bool = False
    number_format: str = INTEGERS
    algorithms: tuple[str, ...] = ()  # further algorithms, which have no key in ALGORITHM_KEYS
    sequential: bool = False
    two_sided: bool = False
    token_weights: bool = False
    float_pixels: bool = False
    int8_residuals: bool = False
    scale_format: ScaleFormat = field(default_factory=ScaleFormat)  # follows from the target and the float model

    def __post_init__(self) -> None:
        check_choice("activations", self.activations, ACTIVATIONS)
        check_choice("calibration", self.calibration, CALIBRATIONS)
        check_choice("rotation_size", self.rotation_size, ROTATION_SIZES)
        switches = ("affine_activations", "fold", "headroom", "float", "float_pixels", "int8_residuals")
        for name in (*switches, *ALGORITHM_KEYS.values()):
            check_choice(name, getattr(self, name), (False, True))
        if type(self.percentile) not in (int, float) or not 50 < self.percentile <= 100:
            raise InputError(f"percentile must be a number above 50 and at most 100, not {brief(self.percentile)}.")
        if not self.scheme.format.has_kernel and self.activations == "static":
            raise InputError(f"{self.scheme.format.name} has no integer kernel, so it cannot have static activations.")

    @cached_property
    def scheme(self) -> Scheme:
        return Scheme(self.granularity, self.block_size, self.bits, self.affine, self.scale_dtype, self.number_format)

    @property
    def algorithm_names(self) -> tuple[str, ...]:
        """All the algorithms that these settings turn on."""
        switched = (name for name, key in ALGORITHM_KEYS.items() if getattr(self, key))
        return (*switched, *["static"] * (self.activations == "static"), *self.algorithms)

    def scheme_for(self, tensor: TensorInfo) -> Scheme:
        return self.scheme.for_convolution(tensor.shape) if len(tensor.shape) > 2 else self.scheme

    def keeps_headroom(self, tensor: TensorInfo) -> bool:
        """Whether the tensor's int8 values are limited as `quant.headroom` describes."""
        scheme = self.scheme_for(tensor)
        channels = scheme.granularity == "channel" and scheme.format is INT8 and not scheme.affine
        return self.headroom and channels and self.activations != "float" and tensor.is_dense

    def has_minmax_scales(self, tensor: TensorInfo) -> bool:
        """Whether the scales are those of `QTensor.quantize`, with no scale search and no export constraint."""
        signed = self.scheme.format.signed_scales
        unconstrained = self.scale_format.dtype is None and not (self.scale_format.positive and signed)
        if own_layout(self.scheme.format):
            return False
        return self.calibration == "minmax" and unconstrained and not self.keeps_headroom(tensor)

    def plan_for(self, tensor: TensorInfo) -> InputPlan:
        """The tensor's activation quantization, before any algorithm adds a transform or a static scale."""
        scheme = self.scheme_for(tensor)
        # A tensor of the role "other" keeps this setting, as --config may later make it run as a layer.
        if (
            self.activations == "float"
            or tensor.role == "embedding"
            or not (scheme.format.has_kernel or (scheme.format.input_format and len(tensor.shape) == 2))
        ):
            return InputPlan("float")
        # Depthwise kernels accumulate in float, so int8 activations would gain nothing.
        if tensor.is_depthwise and self.activations == "dynamic":
            return InputPlan("float")
        if self.float_pixels and tensor.role == "conv" and tensor.shape[1] * tensor.groups <= _MAX_STEM_CHANNELS:
            return InputPlan("float")
        affine = self.affine_activations or tensor.after_relu  # a symmetric range would leave half the values unused
        return InputPlan(
            "dynamic", affine=affine and scheme.granularity in ("tensor", "channel") and scheme.format.has_kernel
        )


SETTING_KEYS = tuple(item.name for item in fields(Settings) if item.name != "scale_format")
