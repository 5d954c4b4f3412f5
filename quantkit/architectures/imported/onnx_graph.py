"""A checkpoint's ONNX graph: its checks, its constants, and what shape inference knows of its values."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from quantkit.architectures.imported.runtime import new_session
from quantkit.base import limits
from quantkit.base.documents import parse_json
from quantkit.base.errors import InputError, as_input_error, brief, import_extra
from quantkit.checkpoint.onnx_file import (
    FLOAT_TYPES,
    WEIGHTS_KEY,
    constants_to_initializers,
    graphs_in,
    onnx_package,
    subgraphs,
    tensors_in,
)

FLOAT = 1
PROBE_BATCH = 3
Dims = tuple[int | None, ...]

DEFAULT_DOMAINS = ("", "ai.onnx")
_DOMAINS = (*DEFAULT_DOMAINS, "ai.onnx.ml", "com.microsoft")  # those that ONNX Runtime has built in
_PROBE_SIZE, _PROBE_STEP = 224, 32  # sizes that any stride of an image model divides


class OnnxGraph:
    """`model` is a ModelProto as `checkpoint.onnx_file` describes it. Nothing changes it once this holds it."""

    def __init__(self, model: Any, where: object) -> None:
        self.model, self.where = model, where
        recorded = next((entry.value for entry in model.metadata_props if entry.key == WEIGHTS_KEY), "{}")
        self.tensor_names: dict[str, str] = parse_json(recorded, where)  # by the name of the weight's input
        graph = model.graph
        self.weights = {each.name: dims_of(each.type) for each in graph.input if each.name in self.tensor_names}
        self.inputs = [each for each in graph.input if each.name not in self.tensor_names]
        self.outputs = [each.name for each in graph.output]
        self.initializers = {each.name: each for each in graph.initializer}
        self.opset = max((each.version for each in model.opset_import if each.domain in DEFAULT_DOMAINS), default=0)

    def at_opset(self, opset: int) -> OnnxGraph:
        """The same graph in that version of ONNX's operators, unless it has a later one."""
        if self.opset >= opset:
            return self
        converter = import_extra("onnx.version_converter", "onnx", "ONNX")
        with as_input_error(self.where, f"its graph cannot be converted from opset {self.opset} to {opset}"):
            model = converter.convert_version(self.model, opset)
        constants_to_initializers(model.graph)
        del model.graph.value_info[:]
        del model.graph.output[:]
        model.graph.output.extend(self.model.graph.output)  # with the names that it gave its free axes
        return OnnxGraph(model, self.where)

    def is_float(self, name: str) -> bool:
        return name in self._types and self._types[name].tensor_type.elem_type == FLOAT

    def is_tensor(self, name: str) -> bool:
        """False for a value that is known to be a sequence, a map or an optional."""
        return name not in self._types or self._types[name].WhichOneof("value") in ("tensor_type", None)

    def dims(self, name: str) -> Dims | None:
        """A value's sizes, with None for each that depends on the inputs. None if even its rank is unknown."""
        return dims_of(self._types[name]) if name in self._types else None

    def rank(self, name: str) -> int | None:
        return None if (dims := self.dims(name)) is None else len(dims)

    def example_dims(self, name: str) -> Dims | None:
        """A value's sizes for example inputs: `PROBE_BATCH` samples, and other free sizes that all differ."""
        return dims_of(self._example_types[name]) if name in self._example_types else None

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        return _inferred(self.model, self.where)

    @functools.cached_property
    def _example_types(self) -> dict[str, Any]:
        model = type(self.model)()
        model.CopyFrom(self.model)
        sizes = defaultdict(itertools.count(_PROBE_SIZE, _PROBE_STEP).__next__)  # type: ignore[var-annotated]
        for each in model.graph.input:
            for axis, dim in enumerate(each.type.tensor_type.shape.dim):
                if dim.dim_value <= 0:
                    key = dim.dim_param or (each.name, axis)
                    dim.dim_value = sizes[key] if axis else sizes.setdefault(key, PROBE_BATCH)
        return _inferred(model, self.where)


@functools.lru_cache(maxsize=2)  # a search builds many models from one graph
def parse_graph(raw: bytes, where: object) -> OnnxGraph:
    onnx = onnx_package()
    with as_input_error(where, "not a valid ONNX model"):
        model = onnx.ModelProto.FromString(raw)
        _check_nodes(model, where)
        _widen_to_float32(model, OnnxGraph(model, where).tensor_names)
        graph = OnnxGraph(model, where)
        for each in graph.inputs:
            if each.type.WhichOneof("value") != "tensor_type":
                raise InputError(f"{where}: its input {brief(each.name)} is not a tensor, which quantkit cannot feed.")
    if not graph.inputs:
        raise InputError(f"{where}: its graph has no input.")
    with as_input_error(where, "ONNX Runtime cannot load its graph"):
        new_session(model.SerializeToString(), optimized=False)
    for name in graph._types:
        if math.prod(size or 1 for size in graph.dims(name) or ()) > limits.GRAPH_VALUE_ELEMENTS:
            raise InputError(f"{where}: {brief(name)} is over the limit of {limits.GRAPH_VALUE_ELEMENTS:,} elements.")
    return graph


def dims_of(kind: Any) -> Dims | None:
    """The sizes in a TypeProto. Some exporters write a free one as -1."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.tensor_type.shape.dim)


def free_names(node: Any) -> Iterator[str]:
    """The values that a node reads: its inputs, and those that its subgraphs take from the graph around them."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = (*(name for inner in graph.node for name in free_names(inner)), *(each.name for each in graph.output))
        yield from (name for name in read if name not in own)


def _inferred(model: Any, where: object) -> dict[str, Any]:
    onnx, bare = onnx_package(), type(model)()
    bare.CopyFrom(model)
    for each in bare.graph.output:  # exporters declare sizes here that hold only for their example
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.ClearField("shape")
    with as_input_error(where, "not a valid ONNX model"):
        graph = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph
    known = {each.name: each.type for each in (*graph.value_info, *graph.output, *graph.input)}
    return known | {
        each.name: onnx.helper.make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer
    }


def _check_nodes(model: Any, where: object) -> None:
    if sum(len(graph.node) for graph in graphs_in(model.graph)) > limits.GRAPH_NODES:
        raise InputError(f"{where}: its graph has more than the limit of {limits.GRAPH_NODES:,} nodes.")
    level = [model.graph]
    for _ in range(limits.GRAPH_DEPTH + 1):
        for node in (node for graph in level for node in graph.node if node.domain not in _DOMAINS):
            raise InputError(
                f"{where}: its {brief(node.op_type)} node is of the domain {brief(node.domain)}, which ONNX Runtime "
                "does not know. Export the model with standard operators."
            )
        level = [inner for graph in level for node in graph.node for inner in subgraphs(node)]
    if level:
        raise InputError(f"{where}: its subgraphs are nested deeper than the limit of {limits.GRAPH_DEPTH}.")
    if model.graph.sparse_initializer:
        raise InputError(f"{where}: has sparse initializers, which quantkit does not read. Export it with dense ones.")
    defined = {each.name for each in (*model.graph.input, *model.graph.initializer)}
    for node in model.graph.node:
        if missing := next((name for name in free_names(node) if name not in defined), None):
            raise InputError(
                f"{where}: its {brief(node.op_type)} node reads {brief(missing)} before any node makes it."
            )
        defined.update(node.output)


def _widen_to_float32(model: Any, weights: Mapping[str, str]) -> None:
    """Make a graph whose matrices are of another float type compute in float32. Its inputs and outputs keep theirs."""
    onnx, graph = onnx_package(), model.graph
    matrices = (each.type for each in graph.input if each.name in weights and len(dims_of(each.type) or ()) > 1)
    if not (others := {kind.tensor_type.elem_type for kind in matrices} & FLOAT_TYPES.keys() - {FLOAT}):
        return
    ends = [each for each in (*graph.input, *graph.output) if each.name not in weights]
    kept = {each.name: each.type.tensor_type.elem_type for each in ends if each.type.tensor_type.elem_type in others}
    for tensor in tensors_in(graph):
        if tensor.data_type in others:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    for inner in graphs_in(graph):
        for each in (*inner.input, *inner.output, *inner.value_info):
            if each.type.tensor_type.elem_type in others and not (inner is graph and each.name in kept):
                each.type.tensor_type.elem_type = FLOAT
        for node in inner.node:
            for names in (node.input, node.output):
                names[:] = [f"{name}.float32" if name in kept else name for name in names]
            for attribute in node.attribute:
                if attribute.name in ("to", "dtype") and attribute.i in others:
                    attribute.i = FLOAT
    given = {each.name for each in graph.input}
    for name, kind in kept.items():
        if name in given:
            graph.node.insert(0, onnx.helper.make_node("Cast", [name], [f"{name}.float32"], to=FLOAT))
        else:
            graph.node.append(onnx.helper.make_node("Cast", [f"{name}.float32"], [name], to=kind))
