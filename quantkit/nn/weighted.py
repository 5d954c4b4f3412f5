"""The base class of layers with a quantizable weight, and `quantize` for a tree of them."""

from __future__ import annotations

from typing import Any, Self, TypeVar

import numpy as np

from quantkit.base.errors import InputError, brief, check_choice, check_count
from quantkit.nn.module import Module, float_vector, real_array
from quantkit.quant import InputPlan, QTensor, Scheme
from quantkit.quant.arrays import WEIGHT_DTYPES
from quantkit.quant.fake_quantize import FakeQuantize
from quantkit.quant.matrices import Weight, effective_weight, for_kernels
from quantkit.quant.sources import InMemoryWeight, WeightSource

Tree = TypeVar("Tree", bound=Module)


def _as_source(weight: Any) -> WeightSource:
    if isinstance(weight, QTensor):
        return InMemoryWeight(weight)
    if hasattr(weight, "load") and isinstance(weight, WeightSource):
        return weight
    array = real_array(weight)
    return InMemoryWeight(array if array.dtype in WEIGHT_DTYPES else array.astype(np.float32))


class Weighted(Module):
    """A layer whose `weight` is an array, a QTensor, or a `WeightSource` that is loaded when the layer is packed.

    `path` is the weight's name in a checkpoint. A bare QTensor runs weight-only; `nn.quantize` can quantize the
    activations too.
    """

    def __init__(self, weight: Any, bias: Any, rank: int, path: str, input_axis: int = 1) -> None:
        self.source = _as_source(weight)
        self.bias = float_vector(bias)
        self.path = path
        self.input_axis = check_count("input_axis", input_axis, 0, 1)
        shape = self.source.shape
        if len(shape) != rank or 0 in shape:
            raise InputError(f"{type(self).__name__} needs a weight with {rank} axes, none empty, not {list(shape)}.")
        if self.bias is not None and self.bias.shape != (self.outputs,):
            raise InputError(f"A layer of {self.outputs} outputs cannot take a bias of shape {list(self.bias.shape)}.")

    @property
    def weight(self) -> Any:
        """The weight as it is stored, an array or a QTensor, with its source's transforms applied."""
        return self.source.load()

    @property
    def plan(self) -> InputPlan:
        """How the layer's input is transformed and quantized. A weight that runs dequantized takes it as it is."""
        return InputPlan() if self.runs_dequantized else self.source.plan

    @property
    def runs_dequantized(self) -> bool:
        """Whether the weight is quantized in a way that no kernel takes."""
        if (scheme := self.source.scheme) is None:
            return False
        return not scheme.format.has_kernel or (scheme.format.has_offsets and self.source.plan.activations == "float")

    @property
    def fake_quantize(self) -> FakeQuantize | None:
        """How the input of a weight that runs dequantized is rounded. Another tool's weight may say so itself."""
        return getattr(self.source, "fake_quantize", None) or FakeQuantize.of(self.source.scheme, self.source.plan)

    @property
    def outputs(self) -> int:
        return self.source.shape[1 - self.input_axis]

    def with_source(self, source: WeightSource) -> Self:
        if source.shape != self.source.shape:
            raise InputError(f"{self.path}: a weight of shape {list(source.shape)} does not fit this layer.")
        return self.copy_with(source=source)

    def scheme_for(self, scheme: Scheme) -> Scheme:
        """The scheme that this kind of layer uses when `scheme` is asked for."""
        return scheme

    def load_weight(self, mapped: bool = False) -> Weight:
        """The weight in a type that backends take. A number format with no kernel is dequantized."""
        weight = self.source.load(mapped)
        if isinstance(weight, QTensor):
            return (
                effective_weight(weight, self.source.plan, self.input_axis)
                if self.runs_dequantized
                else for_kernels(weight)
            )
        return weight if weight.dtype in WEIGHT_DTYPES else weight.astype(np.float32)


def quantize(module: Tree, scheme: Scheme | None = None, activations: str = "dynamic") -> Tree:
    """A copy of the module with its linear, convolution and embedding weights quantized by RTN with MinMax scales."""
    if not isinstance(module, Module):
        raise InputError(f"nn.quantize takes a module, not a {type(module).__name__}. QTensor.quantize takes arrays.")
    if not isinstance(scheme, Scheme | None):
        raise InputError(f"The scheme must be a Scheme, such as Scheme('channel'), not {brief(scheme)}.")
    check_choice("activations", activations, ("dynamic", "float"))
    quantized: dict[tuple[int, int, Scheme], InMemoryWeight] = {}  # so that tied layers still share one weight

    def change(layer: Module) -> Module:
        if not isinstance(layer, Weighted):
            return layer
        if layer.source.scheme is not None:
            raise InputError(
                "This module is already quantized. Give the float one, so that nothing is quantized twice."
            )
        weight, fitted = layer.weight, layer.scheme_for(scheme or Scheme())
        key = (id(weight if isinstance(layer.source, InMemoryWeight) else layer.source), layer.input_axis, fitted)
        if key not in quantized:
            qtensor = QTensor.quantize(weight, fitted, input_axis=layer.input_axis)
            quantized[key] = InMemoryWeight(qtensor, InputPlan(activations if fitted.format.has_kernel else "float"))
        return layer.with_source(quantized[key])

    return module.replace(change)
