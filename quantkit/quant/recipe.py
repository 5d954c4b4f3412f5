"""Which scheme each tensor gets."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from quantkit.base.errors import InputError, brief, check_choice, suggestion
from quantkit.quant.inputs import ACTIVATIONS
from quantkit.quant.roles import TensorInfo
from quantkit.quant.scheme import Scheme


@dataclass(frozen=True)
class Settings:
    """All that is chosen for one tensor."""

    granularity: str = "block"
    block_size: int = 32
    bits: int = 8
    affine: bool = False
    scale_dtype: str = "f16"
    activations: str = "dynamic"
    calibration: str = "minmax"

    def __post_init__(self) -> None:
        check_choice("activations", self.activations, ACTIVATIONS)
        check_choice("calibration", self.calibration, ("minmax",))
        Scheme(self.granularity, self.block_size, self.bits, self.affine, self.scale_dtype)

    def scheme_for(self, tensor: TensorInfo) -> Scheme:
        scheme = Scheme(self.granularity, self.block_size, self.bits, self.affine, self.scale_dtype)
        return scheme.for_convolution(tensor.shape) if tensor.role == "conv" else scheme


@dataclass(frozen=True)
class Recipe:
    defaults: Settings = field(default_factory=Settings)
    exclude: tuple[str, ...] = ()

    def settings_for(self, tensor: TensorInfo) -> Settings | None:
        """None where the tensor stays float."""
        return None if any(tensor.matches(pattern) for pattern in self.exclude) else self.defaults

    def check_against(self, tensors: Collection[TensorInfo]) -> None:
        for pattern in self.exclude:
            if not any(tensor.matches(pattern) for tensor in tensors):
                names = [name for tensor in tensors for name in (tensor.name, *tensor.aliases)]
                known = {*names, *(part for name in names for part in name.split("."))}
                raise InputError(f"{brief(pattern)} matches no tensor to quantize.{suggestion(pattern, sorted(known))}")
        if not any(self.settings_for(tensor) for tensor in tensors):
            raise InputError("Every tensor is excluded, so there is nothing to quantize.")

    def to_dict(self) -> dict[str, Any]:
        return {"preset": "plain", **asdict(self.defaults), "exclude": list(self.exclude)}
