"""Lowering: the ONNX nodes that stand for each node of a traced graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.backends import get_backend
from quantkit.backends.specs import AttentionSpec, ConvSpec, LinearSpec, NormSpec, PoolSpec, TableSpec
from quantkit.formats.onnx import images, norms, tokens
from quantkit.formats.onnx.builder import GraphBuilder
from quantkit.formats.onnx.matmul import Matmul, apply_matmul, matmul_for
from quantkit.formats.onnx.storage import StoredWeight, transformed
from quantkit.graph import ir
from quantkit.graph.primitives import PRIMITIVES
from quantkit.graph.sizes import is_static
from quantkit.graph.tracer import UntraceableError
from quantkit.quant import InputPlan

BATCH_DEPENDENT = "This model does other work for another batch, which an ONNX graph cannot hold."


@dataclass(frozen=True)
class _Linear:
    matmul: Matmul
    bias: str
    plan: InputPlan
    gated: bool


class Lowering:
    """Lowers a graph. Each backend operation has a method, which takes the node and its arguments as ONNX names.

    A layer's weights go to the file when its first node is lowered, and `advance` is told their number.
    `per_sample` says that the graph will get one image at a time.
    """

    def __init__(self, g: GraphBuilder, advance: Callable[[float], None], per_sample: bool = False) -> None:
        self.g, self._advance, self.per_sample = g, advance, per_sample
        self._layers: dict[ir.Packable, Any] = {}

    def __call__(self, graph: ir.Graph, inputs: Mapping[str, Any]) -> Any:
        """The name of the graph's result. `inputs` are names too, but "sequences" is a `PaddedSequences`."""
        names = {value: inputs[name] for name, value in graph.inputs.items() if name in inputs}
        for node in graph.nodes:
            arguments = [
                self._stored(argument.layer) if isinstance(argument, ir.Parameter) else ir.substituted(argument, names)
                for argument in node.arguments.values()
            ]
            if node.op not in PRIMITIVES:
                result = getattr(self, node.op)(node, *arguments)
            elif is_static(tuple(arguments)):
                result = PRIMITIVES[node.op].onnx(self.g, *arguments)
            else:
                raise UntraceableError(BATCH_DEPENDENT)
            names.update(zip(node.outputs, [result] if isinstance(result, str) else result, strict=True))
        return ir.substituted(graph.result, names)

    def _stored(self, layer: ir.Packable) -> Any:
        if layer not in self._layers:
            self._layers[layer] = self._store(layer.pack(get_backend("reference", 1)))  # which packs to the spec itself
        return self._layers[layer]

    def _store(self, spec: Any) -> Any:
        g = self.g
        if isinstance(spec, np.ndarray):
            return g.constant(spec.astype(np.int64) if spec.dtype == np.int32 else spec)
        if isinstance(spec, NormSpec | AttentionSpec):
            return spec
        self._advance(math.prod(spec.weight.shape))
        if isinstance(spec, TableSpec):
            return StoredWeight.of(g, spec.path or "table", spec.weight), spec.plan
        if isinstance(spec, ConvSpec):
            return images.Convolution.of(g, spec, self._bias(spec.path or "conv", spec.bias), self.per_sample)
        assert isinstance(spec, LinearSpec)
        path = next(filter(None, spec.paths), "linear")
        return _Linear(matmul_for(g, path, spec.weight, spec.plan), self._bias(path, spec.bias), spec.plan, spec.gated)

    def _bias(self, path: str, bias: np.ndarray | None) -> str:
        return "" if bias is None else self.g.weight(f"{path.removesuffix('.weight')}.bias", bias)

    def _epilogue(self, y: str, activation: str | None, residual: str | None) -> str:
        return norms.activate(self.g, y if residual is None else self.g("Add", y, residual), activation)

    def constant(self, node: ir.Node, name: str) -> str:
        return name

    def linear(self, node: ir.Node, x: str, layer: _Linear, activation: str | None, residual: str | None) -> str:
        g = self.g
        y = apply_matmul(g, layer.matmul, x, layer.plan, layer.bias)
        if not layer.gated:
            return self._epilogue(y, activation, residual)
        (half,) = _static(node.output.shape[1:])
        gate, rest = (g("Slice", y, [start], [start + half], [1]) for start in (0, half))
        return g("Mul", norms.activate(g, gate, activation), rest)

    def embed(self, node: ir.Node, ids: str, embedding: tuple[StoredWeight, InputPlan]) -> str:
        weight, plan = embedding
        return transformed(self.g, weight.floats(self.g, ids), plan, undo=True)

    def conv(
        self, node: ir.Node, x: str, layer: images.Convolution, activation: str | None, residual: str | None
    ) -> str:
        return self._epilogue(layer(self.g, x), activation, residual)

    def norm(self, node: ir.Node, x: str, spec: NormSpec) -> str:
        return norms.norm(self.g, x, spec, *_static(node.output.shape[-1:]))

    def attention(
        self, node: ir.Node, qkv: str, spec: AttentionSpec, sequences: tokens.PaddedSequences, cache: None
    ) -> str:
        return tokens.attention(sequences, qkv, spec)

    def pool_tokens(self, node: ir.Node, x: str, sequences: tokens.PaddedSequences, mode: str) -> str:
        return tokens.pool_tokens(sequences, x, mode)

    def pool_pixels(self, node: ir.Node, x: str, spec: PoolSpec) -> str:
        return images.pool_pixels(self.g, x, spec)

    def activate(self, node: ir.Node, x: str, activation: str) -> str:
        return norms.activate(self.g, x, activation)

    def add(self, node: ir.Node, a: str, b: str) -> str:
        return self.g("Add", a, b)

    def multiply(self, node: ir.Node, a: str, b: str) -> str:
        return self.g("Mul", a, b)

    def scale(self, node: ir.Node, x: str, factor: float) -> str:
        return self.g("Mul", x, float(factor))

    def concat(self, node: ir.Node, parts: tuple[str, ...]) -> str:
        return self.g("Concat", *parts, axis=1)

    def take_rows(self, node: ir.Node, x: str, rows: str) -> str:
        return self.g("Gather", x, rows)

    def prepend_row(self, node: ir.Node, x: str, row: str) -> str:
        g, (width,) = self.g, _static(node.output.shape[1:])
        firsts = g("Expand", row, g("Concat", g("Shape", x, end=1), [1, width], axis=0))
        return g("Reshape", g("Concat", firsts, g("Reshape", x, [0, -1, width]), axis=1), [-1, width])

    def reshape(self, node: ir.Node, x: str, shape: Any) -> str:
        return self.g("Reshape", x, [-1, *_static(node.output.shape[1:])])

    def to_nhwc(self, node: ir.Node, x: str) -> str:
        return self.g("Transpose", x, perm=images.TO_NHWC)

    def to_nchw(self, node: ir.Node, x: str) -> str:
        return self.g("Transpose", x, perm=images.TO_NCHW)

    def argmax(self, node: ir.Node, x: str) -> str:
        return self.g("ArgMax", x, axis=1, keepdims=0)


def _static(sizes: Any) -> list[int]:
    if not is_static(sizes):
        raise UntraceableError(BATCH_DEPENDENT)
    return list(sizes)
