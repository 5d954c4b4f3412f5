"""A backend that computes nothing: each operation adds its ONNX nodes to a graph, so any architecture can be exported.

A tensor's first axis is free. Its other sizes are those of the example that is recorded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from quantkit.backends import Sequences
from quantkit.backends.specs import AttentionSpec, ConvSpec, LinearSpec, NormSpec, PoolSpec, TableSpec
from quantkit.base.errors import InputError
from quantkit.export.onnx import images, norms, tokens
from quantkit.export.onnx.graph import Graph
from quantkit.export.onnx.products import ChannelProduct, Product, product_for, round_inputs
from quantkit.export.onnx.storage import StoredWeight, transformed
from quantkit.quant import InputPlan
from quantkit.quant.scheme import Shape


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class FreeSequences(Sequences):
    """Sequences whose lengths are known only when the graph runs."""

    grid: tokens.Grid


@dataclass(frozen=True)
class _Linear:
    product: Product
    bias: str
    plan: InputPlan
    outputs: int
    gated: bool


class Recorder:
    """Packing a layer writes its weights to the file, and keeps their names alone. `advance` hears of each layer.

    `lone` says that the graph will get one image at a time.
    """

    name, kernels, threads, device = "onnx", "", 1, "cpu"

    def __init__(self, graph: Graph, advance: Callable[[float], None], lone: bool = False) -> None:
        self.g, self._advance, self.lone = graph, advance, lone

    def __getattr__(self, operation: str) -> NoReturn:
        raise InputError(f"This model uses the backend's {operation}, which an ONNX graph cannot hold.")

    def upload(self, array: np.ndarray) -> Value:
        return Value(self.g.constant(array.astype(np.int64 if array.dtype.kind in "iub" else np.float32)), array.shape)

    def _bias(self, path: str, bias: np.ndarray | None) -> str:
        return "" if bias is None else self.g.weight(f"{path.removesuffix('.weight')}.bias", bias)

    def _finish(self, y: str, shape: Shape, activation: str | None, residual: Value | None) -> Value:
        y = y if residual is None else self.g("Add", y, residual.name)
        return Value(norms.activate(self.g, y, activation), shape)

    def pack_linear(self, spec: LinearSpec) -> _Linear:
        path = next(filter(None, spec.paths), "linear")
        product = product_for(self.g, path, spec.weight, spec.plan)
        self._advance(math.prod(spec.weight.shape))
        return _Linear(product, self._bias(path, spec.bias), spec.plan, spec.weight.shape[0], spec.gated)

    def linear(self, x: Value, layer: _Linear, activation: str | None = None, residual: Value | None = None) -> Value:
        g, product = self.g, layer.product
        inputs = transformed(g, x.name, layer.plan)
        if isinstance(product, ChannelProduct):
            y = product(g, round_inputs(g, inputs, layer.plan, [-1]), layer.bias)
        else:
            y = product(g, inputs, layer.bias)
        if not layer.gated:
            return self._finish(y, (x.shape[0], layer.outputs), activation, residual)
        half = layer.outputs // 2
        gate, rest = (g("Slice", y, [start], [start + half], [1]) for start in (0, half))
        return Value(g("Mul", norms.activate(g, gate, activation), rest), (x.shape[0], half))

    def pack_table(self, spec: TableSpec) -> tuple[StoredWeight, InputPlan]:
        self._advance(math.prod(spec.weight.shape))
        return StoredWeight.of(self.g, spec.path or "table", spec.weight), spec.plan

    def embed(self, ids: Value, table: tuple[StoredWeight, InputPlan]) -> Value:
        weight, plan = table
        rows = transformed(self.g, weight.floats(self.g, ids.name), plan, undo=True)
        return Value(rows, (ids.shape[0], weight.shape[1]))

    def pack_conv(self, spec: ConvSpec) -> images.Convolution:
        self._advance(math.prod(spec.weight.shape))
        return images.Convolution.of(self.g, spec, self._bias(spec.path or "conv", spec.bias), self.lone)

    def conv(
        self,
        x: Value,
        layer: images.Convolution,
        activation: str | None = None,
        residual: Value | None = None,
        spend: bool = False,
    ) -> Value:
        return self._finish(layer(self.g, x.name), layer.spec.output_shape(x.shape), activation, residual)

    def pack_norm(self, spec: NormSpec) -> NormSpec:
        return spec

    def norm(self, x: Value, layer: NormSpec) -> Value:
        return Value(norms.norm(self.g, x.name, layer, x.shape[-1]), x.shape)

    def pack_attention(self, spec: AttentionSpec) -> AttentionSpec:
        return spec

    def attention(self, qkv: Value, layer: AttentionSpec, sequences: Sequences, cache: None = None) -> Value:
        mixed = tokens.attention(_grid(sequences), qkv.name, layer)
        return Value(mixed, (qkv.shape[0], layer.heads * layer.head_dim))

    def pool_tokens(self, x: Value, sequences: Sequences, mode: str) -> Value:
        return Value(tokens.pool_tokens(_grid(sequences), x.name, mode), (sequences.count, x.shape[1]))

    def pool_pixels(self, x: Value, spec: PoolSpec) -> Value:
        return Value(images.pool_pixels(self.g, x.name, spec), spec.output_shape(x.shape))

    def activate(self, x: Value, activation: str) -> Value:
        return self._finish(x.name, x.shape, activation, None)

    def add(self, a: Value, b: Value) -> Value:
        return self._finish(a.name, a.shape, None, b)

    def multiply(self, a: Value, b: Value) -> Value:
        return Value(self.g("Mul", a.name, b.name), a.shape)

    def concat(self, parts: Sequence[Value]) -> Value:
        shape = parts[0].shape[0], sum(part.shape[1] for part in parts)
        return Value(self.g("Concat", *(part.name for part in parts), axis=1), shape)

    def take_rows(self, x: Value, rows: Value) -> Value:
        return Value(self.g("Gather", x.name, rows.name), (rows.shape[0], *x.shape[1:]))

    def prepend_row(self, x: Value, row: Value) -> Value:
        g, width = self.g, x.shape[-1]
        firsts = g("Expand", row.name, g("Concat", g("Shape", x.name, end=1), [1, width], axis=0))
        samples = g("Concat", firsts, g("Reshape", x.name, [0, -1, width]), axis=1)
        return Value(g("Reshape", samples, [-1, width]), (math.prod(x.shape[:-1]) + x.shape[0], width))

    def reshape(self, x: Value, shape: Shape) -> Value:
        try:
            sizes = np.broadcast_to(0, x.shape).reshape(shape).shape
        except ValueError:
            raise InputError(f"Shape {list(x.shape)} cannot become {list(shape)}.") from None
        return Value(self.g("Reshape", x.name, [-1, *sizes[1:]]), sizes)

    def _transposed(self, x: Value, order: Shape) -> Value:
        return Value(self.g("Transpose", x.name, perm=order), tuple(x.shape[axis] for axis in order))

    def to_nhwc(self, x: Value) -> Value:
        return self._transposed(x, images.TO_NHWC)

    def to_nchw(self, x: Value) -> Value:
        return self._transposed(x, images.TO_NCHW)


def _grid(sequences: Sequences) -> tokens.Grid:
    if not isinstance(sequences, FreeSequences):
        raise InputError("This model makes its sequences as it runs. For ONNX, make them in its `prepare`.")
    return sequences.grid
