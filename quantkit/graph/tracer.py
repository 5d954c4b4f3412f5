"""Tracing: a forward pass runs on a stand-in for the backend, which adds a node for each operation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from quantkit.backends import Backend, Packed, Sequences
from quantkit.backends.specs import AttentionSpec, ConvSpec, LinearSpec, NormSpec, PoolSpec, TableSpec, output_size
from quantkit.base.errors import InputError
from quantkit.graph.ir import Graph, Node, Parameter, Stage, Value
from quantkit.graph.sizes import Shape, Size, element_count


class UntraceableError(InputError):
    """A forward pass does something that a graph cannot hold."""


@dataclass(frozen=True, eq=False)
class SpecLayer:
    """A constant or weight that a forward pass uploads or packs itself, by the backend's `method`, such as `upload`."""

    method: str
    spec: Any
    _packed: dict[Backend, Packed] = field(default_factory=dict)
    int8_input = None  # as in `nn.Conv2d`

    def pack(self, ops: Backend) -> Packed:
        return getattr(ops, self.method)(self.spec)

    def packed(self, ops: Backend) -> Packed:
        if isinstance(ops, Tracer):
            return self.pack(ops)
        if ops not in self._packed:
            self._packed[ops] = self.pack(ops)
        return self._packed[ops]

    def output_shape(self, shape: Any) -> Shape:
        return self.spec.output_shape(shape)

    @property
    def gated(self) -> bool:
        return bool(self.spec.gated)


class Tracer:
    """A stand-in for the backend, whose operations add nodes. It reads no weights and checks no shapes."""

    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._stages: list[Stage] = []
        self._nodes: list[Node] = []
        self._observed: dict[Value, tuple[Any, ...]] = {}

    def __getattr__(self, operation: str) -> NoReturn:
        raise UntraceableError(f"This model uses the backend's {operation}, which a graph cannot hold.")

    def add_input(self, name: str, shape: Shape = ()) -> Value:
        return self._inputs.setdefault(name, Value(shape))

    def add_node(self, op: str, shapes: Sequence[Shape], arguments: Mapping[str, Any]) -> tuple[Value, ...]:
        first = next(iter(arguments.values()))
        observed = self._observed.pop(first, ()) if isinstance(first, Value) else ()
        self._nodes.append(Node(op, arguments, tuple(Value(tuple(shape)) for shape in shapes), observed))
        return self._nodes[-1].outputs

    def observe_next(self, layers: tuple[Any, ...], x: Value) -> None:
        """Mark the next node whose first argument is `x`, so that observers get `x` as the input of `layers`."""
        self._observed[x] = layers

    def end_stage(self, result: Any) -> None:
        self._stages.append(Stage(tuple(self._nodes), result))
        self._nodes = []

    def graph(self) -> Graph:
        return Graph(self._inputs, tuple(self._stages))

    def _add(self, op: str, output_shape: Shape, /, **arguments: Any) -> Value:
        return self.add_node(op, [output_shape], arguments)[0]

    def _sequences(self, sequences: Sequences) -> Value:
        name = next((name for name, value in self._inputs.items() if value is sequences.offsets), "")
        if not name.endswith("sequences.offsets"):
            raise UntraceableError("This model makes its sequences as it runs. Make them in its `prepare`.")
        return self._inputs[name.removesuffix(".offsets")]

    def upload(self, array: np.ndarray) -> Value:
        array = np.asarray(array)
        if array.dtype == object:
            raise UntraceableError("This model uploads values that depend on its inputs.")
        return self._add("constant", array.shape, layer=Parameter(SpecLayer("upload", array)))

    def pack_linear(self, spec: LinearSpec) -> Parameter:
        return Parameter(SpecLayer("pack_linear", spec))

    def pack_table(self, spec: TableSpec) -> Parameter:
        return Parameter(SpecLayer("pack_table", spec))

    def pack_conv(self, spec: ConvSpec) -> Parameter:
        return Parameter(SpecLayer("pack_conv", spec))

    def pack_norm(self, spec: NormSpec) -> Parameter:
        return Parameter(SpecLayer("pack_norm", spec))

    def pack_attention(self, spec: AttentionSpec) -> Parameter:
        return Parameter(SpecLayer("pack_attention", spec))

    def linear(self, x: Value, layer: Parameter, activation: str | None = None, residual: Value | None = None) -> Value:
        shape = layer.layer.output_shape(x.shape)
        return self._add("linear", shape, x=x, layer=layer, activation=activation, residual=residual)

    def embed(self, ids: Value, table: Parameter) -> Value:
        return self._add("embed", table.layer.output_shape(ids.shape), ids=ids, layer=table)

    def conv(
        self,
        x: Value,
        layer: Parameter,
        activation: str | None = None,
        residual: Value | None = None,
        spend: bool = False,  # `passes.reuse_buffers` decides this
    ) -> Value:
        shape = layer.layer.output_shape(x.shape)
        return self._add("conv", shape, x=x, layer=layer, activation=activation, residual=residual)

    def norm(self, x: Value, layer: Parameter) -> Value:
        return self._add("norm", x.shape, x=x, layer=layer)

    def attention(self, qkv: Value, layer: Parameter, sequences: Sequences, cache: Value | None = None) -> Value:
        shape = layer.layer.output_shape(qkv.shape)
        return self._add("attention", shape, qkv=qkv, layer=layer, sequences=self._sequences(sequences), cache=cache)

    def delta_net(
        self, x: Value, gates: Value, layer: Parameter, sequences: Sequences, state: Value | None = None
    ) -> Value:
        shape, spans = layer.layer.output_shape(x.shape), self._sequences(sequences)
        return self._add("delta_net", shape, x=x, gates=gates, layer=layer, sequences=spans, state=state)

    def pool_tokens(self, x: Value, sequences: Sequences, mode: str) -> Value:
        shape = (sequences.count, *x.shape[1:])
        return self._add("pool_tokens", shape, x=x, sequences=self._sequences(sequences), mode=mode)

    def pool_pixels(self, x: Value, spec: PoolSpec) -> Value:
        rows, columns = spec.padding
        size = output_size(x.shape, spec.kernel, spec.stride, (rows, rows, columns, columns)) if spec.kernel else (1, 1)
        return self._add("pool_pixels", (x.shape[0], *size, x.shape[3]), x=x, spec=spec)

    def activate(self, x: Value, activation: str) -> Value:
        return self._add("activate", x.shape, x=x, activation=activation)

    def add(self, a: Value, b: Value) -> Value:
        return self._add("add", a.shape, a=a, b=b)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._add("multiply", a.shape, a=a, b=b)

    def scale(self, x: Value, factor: float) -> Value:
        return self._add("scale", x.shape, x=x, factor=factor)

    def concat(self, parts: Sequence[Value]) -> Value:
        return self._add("concat", (parts[0].shape[0], sum(part.shape[1] for part in parts)), parts=tuple(parts))

    def take_rows(self, x: Value, rows: Value) -> Value:
        return self._add("take_rows", (*rows.shape, *x.shape[1:]), x=x, rows=rows)

    def prepend_row(self, x: Value, row: Value) -> Value:
        rows = x.shape[0] * (1 + element_count(x.shape[1:-1]))
        return self._add("prepend_row", (rows, x.shape[-1]), x=x, row=row)

    def reshape(self, x: Value, shape: Shape) -> Value:
        given = [size for size in shape if isinstance(size, Size) or size != -1]
        rest = element_count(x.shape) // element_count(tuple(given))
        sizes = tuple(size if isinstance(size, Size) or size != -1 else rest for size in shape)
        return self._add("reshape", sizes, x=x, shape=tuple(shape))

    def to_nhwc(self, x: Value) -> Value:
        batch, channels, height, width = x.shape
        return self._add("to_nhwc", (batch, height, width, channels), x=x)

    def to_nchw(self, x: Value) -> Value:
        batch, height, width, channels = x.shape
        return self._add("to_nchw", (batch, channels, height, width), x=x)

    def argmax(self, x: Value) -> Value:
        return self._add("argmax", x.shape[:1], x=x)
