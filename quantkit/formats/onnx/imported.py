"""Exporting an imported graph: its layers become quantized operators, and its other nodes are copied unchanged."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.imported.layers import extract_layers
from quantkit.architectures.imported.onnx_graph import OnnxGraph
from quantkit.architectures.imported.program import Operator, Program
from quantkit.architectures.imported.recurrent import Direction, Recurrent
from quantkit.architectures.imported.steps import Convolution, Dense, Lookup, Step
from quantkit.backends import get_backend
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.onnx_file import onnx_package
from quantkit.formats.onnx import images
from quantkit.formats.onnx.builder import FLOAT, INT64, GraphBuilder
from quantkit.formats.onnx.matmul import Matmul, apply_matmul, matmul_for, tied_embedding
from quantkit.formats.onnx.storage import StoredWeight, transformed

_PREFIX = "quantkit/"  # keeps new names apart from the graph's own


def imported_graph_proto(
    graph: OnnxGraph, checkpoint: Checkpoint, store: Callable[[str, np.ndarray], None], advance: Callable[[float], None]
) -> Any:
    """The GraphProto without its initializers, which go to `store`. `graph` is at the exporter's opset or later."""
    program, onnx = Program(graph, checkpoint.tensors), onnx_package()
    extract_layers(program)
    lowering, nodes = _Lowering(GraphBuilder(store, _PREFIX), advance, program.steps), []
    for step in program.steps:
        if isinstance(step, Operator):
            nodes.append(step.proto)
        else:
            nodes += lowering.g.flush(dict(zip(step.outputs, lowering(step), strict=True)))
    for name, load in program.constants.items():
        if program.uses[name]:
            store(name, load())
    return onnx.helper.make_graph(nodes, graph.model.graph.name or "model", graph.inputs, graph.model.graph.output)


class _Lowering:
    def __init__(self, g: GraphBuilder, advance: Callable[[float], None], steps: Sequence[Step]) -> None:
        self.g, self._advance = g, advance
        matrices = (step.layer for step in steps if isinstance(step, Dense))
        self._heads = {layer.path: layer for layer in matrices if layer.input_axis == 1 and layer.gain is None}
        self._stored: dict[tuple[Any, ...], Any] = {}  # so that a weight that several layers share is written once

    def __call__(self, step: Step) -> list[str]:
        if isinstance(step, Recurrent):
            return self._recurrent(step)
        (x,) = step.inputs
        if isinstance(step, Convolution):
            return [self._convolution(step.layer, x)]
        if isinstance(step, Dense):
            return [self._linear(step.layer, x) if step.is_matrix else self._over_last_axis(step.layer, x)]
        assert isinstance(step, Lookup)
        return [self._lookup(step.layer, x)]

    def _once(self, layer: nn.Weighted, store: Callable[[Any], Any], *settings: Any) -> Any:
        """What `store` makes of the layer's spec, for the first layer with this weight and these settings."""
        gain = getattr(layer, "gain", None)
        key = (layer.path, type(layer), layer.input_axis, None if gain is None else gain.tobytes(), *settings)
        if key not in self._stored:
            self._stored[key] = store(layer.pack(get_backend("reference", 1)))  # which packs to the spec itself
            self._advance(int(np.prod(layer.source.shape)))
        return self._stored[key]

    def _bias(self, layer: nn.Weighted) -> str:
        return "" if layer.bias is None else self.g.weight(f"{layer.path.removesuffix('.weight')}.bias", layer.bias)

    def _matmul(self, layer: nn.Linear) -> Matmul:
        return self._once(layer, lambda spec: matmul_for(self.g, layer.path, spec.weight, spec.plan))

    def _linear(self, layer: nn.Linear, x: str) -> str:
        return apply_matmul(self.g, self._matmul(layer), x, layer.plan, self._bias(layer))

    def _over_last_axis(self, layer: nn.Linear, x: str) -> str:
        g = self.g
        y = self._linear(layer, g("Reshape", x, [-1, layer.inputs]))
        return g("Reshape", y, g("Concat", g("Shape", x, end=-1), [layer.outputs], axis=0), allowzero=1)

    def _lookup(self, layer: nn.Embedding, ids: str) -> str:
        g = self.g
        head = self._heads.get(layer.path)
        table = head and tied_embedding(g, self._matmul(head), layer.source)
        table = table or self._once(layer, lambda spec: StoredWeight.of(g, layer.path, spec.weight))
        rows = transformed(g, table.floats(g, g("Reshape", ids, [-1])), layer.plan, undo=True)
        return g("Reshape", rows, g("Concat", g("Shape", ids), [layer.source.shape[1]], axis=0), allowzero=1)

    def _convolution(self, layer: nn.Conv2d, x: str) -> str:
        g, signal = self.g, layer.axes == 1
        stored = self._once(layer, lambda spec: images.Convolution.of(g, spec, "", False), layer.window(), layer.groups)
        y = replace(stored, bias=self._bias(layer))(
            g, g("Transpose", g("Unsqueeze", x, [2]) if signal else x, perm=images.TO_NHWC)
        )
        y = g("Transpose", y, perm=images.TO_NCHW)
        return g("Squeeze", y, [2]) if signal else y

    def _recurrent(self, step: Recurrent) -> list[str]:
        g, x, given = self.g, step.inputs[0], dict(zip(step.given, step.inputs[1:], strict=True))
        size = step.directions[0].of_hidden.rows.shape[1]
        zeros = g("Expand", 0.0, g("Concat", g("Shape", x, start=1, end=2), [size], axis=0))
        active = []
        if "lengths" in given:
            times = g("Unsqueeze", g("Range", 0, g("Gather", g("Shape", x), 0), 1), [1, 2])
            active = [g("Cast", g("Less", times, g("Unsqueeze", g("Cast", given["lengths"], to=INT64), [1])), to=FLOAT)]
        runs = []
        for index, direction in enumerate(step.directions):
            initial = [g("Gather", given[name], index) if name in given else zeros for name in step.state_names]
            sequences = [self._over_last_axis(direction.of_input.layer, x), *active]
            body = functools.partial(self._time_step, step, direction)
            *states, outputs = g.scan(initial, sequences, body, direction.reverse)
            runs.append([outputs, *states])
        stacked = ((position, int(position == 0)) for position in step.made)
        return [g("Concat", *(g("Unsqueeze", run[at], [axis]) for run in runs), axis=axis) for at, axis in stacked]

    def _time_step(self, step: Recurrent, direction: Direction, state: Sequence[str], now: Sequence[str]) -> list[str]:
        """A Scan's body: the next states, and then the step's output. A sequence that has ended keeps its state."""
        g = self.g
        new = step.cell(g, direction, now[0], state, functools.partial(self._linear, direction.of_hidden.layer))
        if len(now) == 1:
            return [*new, g("Identity", new[0])]
        active = g("Greater", now[1], 0.0)
        return [*(g("Where", active, *pair) for pair in zip(new, state, strict=True)), g("Where", active, new[0], 0.0)]
