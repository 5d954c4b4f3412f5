"""Lazily loaded weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from quantkit.quant.arrays import Shape
from quantkit.quant.inputs import InputPlan
from quantkit.quant.matrices import Weight
from quantkit.quant.qtensor import QTensor
from quantkit.quant.scheme import Scheme


@runtime_checkable
class WeightSource(Protocol):
    """A weight whose shape and scheme are known before its values are loaded."""

    @property
    def shape(self) -> Shape: ...

    @property
    def scheme(self) -> Scheme | None:
        """The quantization scheme, or None for a float tensor."""

    @property
    def plan(self) -> InputPlan:
        """The input transforms and activation quantization that the weight expects."""

    @property
    def nbytes(self) -> int:
        """The size on disk."""

    def load(self, mapped: bool = False) -> Weight:
        """Read the values. With `mapped`, the result may be a read-only memory map, which suits embedding lookups."""


@dataclass(frozen=True, eq=False)
class InMemoryWeight:
    """A `WeightSource` for a weight that is already loaded."""

    weight: Weight
    plan: InputPlan = field(default_factory=InputPlan)

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    @property
    def scheme(self) -> Scheme | None:
        return self.weight.scheme if isinstance(self.weight, QTensor) else None

    @property
    def nbytes(self) -> int:
        weight = self.weight
        if not isinstance(weight, QTensor):
            return weight.nbytes
        return (
            weight.codes.size * weight.scheme.bits // 8
            + weight.scales.nbytes
            + weight.scales.size * weight.scheme.affine
        )

    def load(self, mapped: bool = False) -> Weight:
        return self.weight
