"""The steps of an imported graph. Each reads and makes values by their ONNX names.

A float32 value is a tensor of the backend. Any other stays on the host, in its own type.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.imported.runtime import Subgraph
from quantkit.backends import Backend, Packed, Tensor, on_backend, on_host
from quantkit.backends.checks import check_indices
from quantkit.backends.specs import PoolSpec
from quantkit.base.errors import InputError, as_input_error, brief
from quantkit.graph import primitives
from quantkit.graph.ir import Node, Parameter, Value

Loader = Callable[[], np.ndarray]


class Step(nn.Module):
    """A subclass defines `forward(ops, *inputs)`, which returns its one output or a tuple of several."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Whether the inputs and the outputs are images with their channels last. None takes either, and keeps it.
    channels_last: tuple[bool, bool] | None = (False, False)
    image_rank = 4  # in the ONNX graph; with channels last, a signal is an image one row high

    def at(self, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
        """A copy that reads and makes these values."""
        return self.copy_with(inputs=tuple(inputs), outputs=tuple(outputs))

    def node(self, inputs: Sequence[Value], outputs: tuple[Value, ...]) -> Node:
        """The step in quantkit's graph."""
        return Node("python", {"function": self.forward} | {str(n): value for n, value in enumerate(inputs)}, outputs)


@dataclass(frozen=True, eq=False)
class RegionCode:
    subgraph: Subgraph
    input_names: tuple[str, ...]
    constants: Mapping[str, Loader]
    where: object


class Region(Step):
    """Nodes that ONNX Runtime runs in float, as they are."""

    def __init__(self, code: RegionCode) -> None:
        self.code, self.inputs, self.outputs = code, code.input_names, code.subgraph.outputs

    def pack(self, ops: Backend) -> Packed:
        return {}  # the session, once the first inputs have shown their types

    def forward(self, ops: Backend, *inputs: Any) -> Any:
        code, held = self.code, self.packed(ops)
        feed = {name: on_host(ops, value) for name, value in zip(code.input_names, inputs, strict=True)}
        with as_input_error(code.where, "ONNX Runtime cannot run its graph on these inputs"):
            if "session" not in held:
                held["session"] = code.subgraph.session(feed, {name: load() for name, load in code.constants.items()})
            results = tuple(on_backend(ops, value) for value in held["session"].run(code.subgraph.outputs, feed))
        return results[0] if len(results) == 1 else results


class ShapeRegion(Region):
    """A region that reads only its inputs' shapes, as before a Reshape. It runs again only when those change."""

    def forward(self, ops: Backend, *inputs: Any) -> Any:
        held, shapes = self.packed(ops), [value.shape for value in inputs]
        if (last := held.get("last")) is None or last[0] != shapes:
            last = held["last"] = shapes, super().forward(ops, *inputs)
        return last[1]


class Constant(Step):
    def __init__(self, name: str, load: Loader) -> None:
        self.load, self.inputs, self.outputs = load, (), (name,)

    def pack(self, ops: Backend) -> Packed:
        return on_backend(ops, self.load())

    def forward(self, ops: Backend) -> Any:
        return self.packed(ops)


def check_rows(layer: nn.Linear, x: Tensor) -> None:
    if x.shape[-1:] != (layer.inputs,):
        raise InputError(f"{brief(layer.path)} takes rows of {layer.inputs} values, not shape {list(x.shape)}.")


class Dense(Step):
    """A matmul over the last axis. A second input is a residual, which is added before the activation function."""

    def __init__(self, layer: nn.Linear, is_matrix: bool = False) -> None:
        self.layer, self.is_matrix = layer, is_matrix  # whether its input is known to have two axes
        self.activation: str | None = None

    def forward(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        layer = self.layer
        check_rows(layer, x)
        shape = (*x.shape[:-1], layer.outputs)
        if 0 in shape:  # as when a detector proposes no box
            y = ops.upload(np.zeros(shape, np.float32))
        elif residual is None or residual.shape == shape:
            return layer.forward(ops, x, self.activation, residual)
        else:
            y = layer.forward(ops, x)
        y = y if residual is None else primitives.add(ops, y, residual)
        return y if self.activation is None or 0 in y.shape else ops.activate(y, self.activation)


class Convolution(Step):
    """A second input is a residual of the output's shape, which is added before the activation function."""

    channels_last = (True, True)

    def __init__(self, layer: nn.Conv2d) -> None:
        self.layer, self.image_rank = layer, 2 + layer.axes
        self.activation: str | None = None

    def node(self, inputs: Sequence[Value], outputs: tuple[Value, ...]) -> Node:
        x, residual = (*inputs, None)[:2]
        arguments = {"x": x, "layer": Parameter(self.layer), "activation": self.activation, "residual": residual}
        return Node("conv", arguments, outputs, (self.layer,))


class Lookup(Step):
    """Gather on the rows of an embedding. A negative id counts from the end."""

    def __init__(self, layer: nn.Embedding) -> None:
        self.layer = layer

    def forward(self, ops: Backend, ids: Any) -> Tensor:
        ids, (count, width) = on_host(ops, ids), self.layer.source.shape
        rows = np.where((ids < 0) & (ids >= -count), ids + count, ids).ravel()
        check_indices(rows, count, f"{brief(self.layer.path)}: the id")
        y = self.layer.forward(ops, ops.upload(rows)) if rows.size else ops.upload(np.zeros((0, width), np.float32))
        return ops.reshape(y, (*ids.shape, width))


class Norm(Step):
    """LayerNorm over the last axis."""

    def __init__(self, layer: nn.LayerNorm) -> None:
        self.layer = layer

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return x if 0 in x.shape else ops.reshape(self.layer.forward(ops, ops.reshape(x, (-1, x.shape[-1]))), x.shape)


class Pool(Step):
    channels_last = (True, True)

    def __init__(self, spec: PoolSpec) -> None:
        self.spec = spec

    def node(self, inputs: Sequence[Value], outputs: tuple[Value, ...]) -> Node:
        return Node("pool_pixels", {"x": inputs[0], "spec": self.spec}, outputs)


class GroupNorm(Step):
    channels_last = (True, True)

    def __init__(self, layer: nn.GroupNorm) -> None:
        self.layer = layer

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return self.layer.forward(ops, x)


class Activate(Step):
    channels_last = None

    def __init__(self, activation: str) -> None:
        self.activation = activation

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return x if 0 in x.shape else ops.reshape(ops.activate(ops.reshape(x, (-1,)), self.activation), x.shape)


class Elementwise(Step):
    """The backend's `add` or `multiply`, or where the operands broadcast, the primitive of that name."""

    channels_last = None

    def __init__(self, operation: str) -> None:
        self.operation = operation

    def forward(self, ops: Backend, a: Tensor, b: Tensor) -> Tensor:
        if a.shape == b.shape and a.shape and 0 not in a.shape:
            return getattr(ops, self.operation)(a, b)
        return getattr(primitives, self.operation)(ops, a, b)


class Reshape(Step):
    def __init__(self, zero_copies: bool) -> None:
        self.zero_copies = zero_copies  # whether a size of 0 stands for the input's

    def forward(self, ops: Backend, x: Tensor, shape: Any) -> Tensor:
        sizes = on_host(ops, shape).ravel().tolist()
        copied = (
            x.shape[axis] if self.zero_copies and not size and axis < len(x.shape) else size
            for axis, size in enumerate(sizes)
        )
        return ops.reshape(x, tuple(copied))


class Relabel(Step):
    """A Transpose between NCHW and NHWC. It moves nothing, as it only changes which of the two a tensor stands for."""

    def __init__(self, to_nhwc: bool) -> None:
        self.channels_last = (to_nhwc, not to_nhwc)

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return x


class ChangeLayout(Step):
    """Moves the channels of an image or a signal, whose `image_rank` is 3, to the last axis or back."""

    def __init__(self, to_channels_last: bool, image_rank: int) -> None:
        self.to_channels_last, self.image_rank = to_channels_last, image_rank

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        signal = self.image_rank == 3
        if not self.to_channels_last:
            y = ops.to_nchw(x)
            return ops.reshape(y, (*y.shape[:2], y.shape[3])) if signal else y
        if len(x.shape) != self.image_rank:
            raise InputError(f"{brief(self.inputs[0])} must have {self.image_rank} axes, not shape {list(x.shape)}.")
        return ops.to_nhwc(ops.reshape(x, (*x.shape[:2], 1, x.shape[2])) if signal else x)
