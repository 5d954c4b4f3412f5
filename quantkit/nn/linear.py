"""Linear layers and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.backends import Backend, Packed, Tensor
from quantkit.backends.specs import LinearSpec, TableSpec
from quantkit.base.errors import InputError
from quantkit.graph.gradients.tape import recorded
from quantkit.graph.observers import notify_observers
from quantkit.graph.tracer import Tracer
from quantkit.nn.module import Layer
from quantkit.nn.weighted import Weighted
from quantkit.quant.matrices import Weight, scale_outputs, stack_outputs


class Linear(Weighted, Layer):
    """x @ weight.T + bias, over the last axis. `weight` is [out, in], or [in, out] with `input_axis=0`."""

    gated = False
    gain: np.ndarray | None = None  # multiplies each output before the bias: the batch norm of an imported graph
    softcap: float | None = None  # turns each output y into softcap * tanh(y / softcap), as Gemma's head does

    def __init__(self, weight: Any, bias: Any = None, *, input_axis: int = 1, path: str = "") -> None:
        super().__init__(weight, bias, 2, path, input_axis)

    @property
    def inputs(self) -> int:
        return self.source.shape[self.input_axis]

    @property
    def input_block(self) -> int | None:
        return self.source.scheme.format.input_block if self.source.scheme else None

    def output_shape(self, shape: Any) -> Any:
        return (*shape[:-1], self.outputs)

    def matrix(self) -> Weight:
        weight = self.load_weight()
        weight = weight.transpose() if self.input_axis == 0 else weight
        return weight if self.gain is None else scale_outputs(weight, self.gain)

    def pack(self, ops: Backend) -> Packed:
        return ops.pack_linear(LinearSpec(self.matrix(), self.bias, self.plan, False, (self.path,), self.input_block))

    def forward(self, ops: Backend, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        notify_observers(ops, (self,), x)
        y = self._matmul(ops, self.rounded(ops, x), activation, residual)
        return ops.scale(ops.activate(ops.scale(y, 1 / self.softcap), "tanh"), self.softcap) if self.softcap else y

    def rounded(self, ops: Backend, x: Tensor) -> Tensor:
        """The input as the weight's own runtime would round it, if the weight runs dequantized."""
        if (fake_quantize := self.fake_quantize) is None:
            return x
        if isinstance(ops, Tracer):
            return ops.add_node("python", [x.shape], {"function": self.rounded, "x": x})[0]
        return recorded(fake_quantize(x), [x], lambda dy: [dy])

    def _matmul(self, ops: Backend, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        if len(x.shape) == 2:
            return ops.linear(x, self.packed(ops), activation, residual)
        inputs = self.inputs
        if x.shape[-1:] != (inputs,):
            raise InputError(f"This layer takes rows of {inputs} values, not shape {list(x.shape)}.")
        rest = None if residual is None else ops.reshape(residual, (-1, self.outputs))
        y = ops.linear(ops.reshape(x, (-1, inputs)), self.packed(ops), activation, rest)
        return ops.reshape(y, (*x.shape[:-1], self.outputs))


class Fused(Layer):
    """Linear layers that share a [rows, in] input: concatenated as in QKV or, if `gated`, activation(gate) * up.

    They run as one matmul if their schemes and input plans match. One layer may hold both the gate and up.
    """

    def __init__(self, layers: Sequence[Linear], gated: bool = False) -> None:
        if gated and len(layers) not in (1, 2):
            raise InputError("A gated Fused takes two layers, or one that holds both.")
        self.layers = tuple(layers)
        self.gated = gated

    @property
    def outputs(self) -> int:
        return sum(layer.outputs for layer in self.layers) // (2 if self.gated else 1)

    @property
    def is_stacked(self) -> bool:
        """Whether the layers run as one matmul. Their scale dtypes may differ, as stacking promotes them."""
        schemes = (layer.source.scheme for layer in self.layers)
        formats = {scheme and replace(scheme, scale_dtype="f32") for scheme in schemes}
        return len(formats) == len({(layer.plan, layer.fake_quantize) for layer in self.layers}) == 1

    def output_shape(self, shape: Any) -> Any:
        return (shape[0], self.outputs)

    def pack(self, ops: Backend) -> Packed:
        layers = self.layers
        weight = stack_outputs([layer.matrix() for layer in layers])
        biases = [np.zeros(layer.outputs, np.float32) if layer.bias is None else layer.bias for layer in layers]
        bias = np.concatenate(biases) if any(layer.bias is not None for layer in layers) else None
        paths = tuple(layer.path for layer in layers)
        return ops.pack_linear(LinearSpec(weight, bias, layers[0].plan, self.gated, paths, layers[0].input_block))

    def forward(self, ops: Backend, x: Tensor, activation: str | None = None) -> Tensor:
        notify_observers(ops, self.layers, x)
        if self.is_stacked:
            return ops.linear(self.layers[0].rounded(ops, x), self.packed(ops), activation)
        parts = [(layer.rounded(ops, x), layer.packed(ops)) for layer in self.layers]
        if self.gated:
            return ops.multiply(ops.linear(*parts[0], activation), ops.linear(*parts[1]))
        return ops.concat([ops.linear(*part, activation) for part in parts])


class Embedding(Weighted, Layer):
    """Looks up the rows of a [count, width] weight by id."""

    def __init__(self, weight: Any, *, path: str = "") -> None:
        super().__init__(weight, None, 2, path)

    def output_shape(self, shape: Any) -> Any:
        return (*shape, self.source.shape[1])

    def pack(self, ops: Backend) -> Packed:
        return ops.pack_table(TableSpec(self.load_weight(mapped=True), self.plan, self.path))

    def forward(self, ops: Backend, ids: Tensor) -> Tensor:
        return ops.embed(ids, self.packed(ops))

    def apply(self, ops: Backend, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind not in "iu":
            raise InputError(f"An embedding takes integer ids, not {x.dtype}.")
        return ops.download(self.forward(ops, ops.upload(x.ravel()))).reshape(*x.shape, self.source.shape[1])
