"""Reading a float ONNX file as a checkpoint: its weights as lazy tensors, and its graph with no weights in it.

In that graph each weight is one more input, and the metadata entry `WEIGHTS_KEY` maps those inputs to tensor names.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from quantkit.base import limits
from quantkit.base.documents import LFS_POINTER
from quantkit.base.errors import InputError, as_input_error, brief, import_extra
from quantkit.checkpoint.sidecars import inside
from quantkit.checkpoint.stored import StoredTensor, stamp_of, stored_bytes
from quantkit.quant.serial import parse_shape

WEIGHTS_KEY = "quantkit.weights"
FLOAT_TYPES = {1: "F32", 10: "F16", 11: "F64", 16: "BF16"}  # by ONNX's numbers

# The protocol buffer's fields that lead to a weight, and those of a TensorProto that hold little-endian values.
_ROUTES = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor"},
}
_DATA_FIELDS = (4, 9, 10)
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_SMALL_NODE_BYTES = 512
_MAX_INLINE_VECTOR = 8  # shape inference must read vectors such as Resize's scales
_ANONYMOUS = re.compile(r"onnx::\w+|\d+")  # what torch's exporter calls a weight that it has transposed or folded
_QUANTIZED_OPERATOR = re.compile(
    r"[Qq]uantize|Integer|^QLinear|^Q(Attention|Gemm|Ordered|MoE)|^MatMul(NBits|Bnb4|FpQ4)"
)


def onnx_package() -> ModuleType:
    return import_extra("onnx", "onnx", "ONNX")


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


@dataclass(frozen=True)
class OnnxFile:
    graph: bytes  # a ModelProto
    tensors: dict[str, StoredTensor]


def read_onnx(path: Path) -> OnnxFile:
    model = load_without_data(path)
    if found := quantized_operator(model):
        raise InputError(
            f"{path}: already quantized (it has a {found} node). Give the float model, "
            "or measure this one with `quantkit eval FILE --against FLOAT`."
        )
    with as_input_error(path, "not a valid ONNX model"):
        if model.functions:
            model = import_extra("onnx.inliner", "onnx", "ONNX").inline_local_functions(model)
        constants_to_initializers(model.graph)
        weights = {each.name: each for each in model.graph.initializer if _is_weight(each)}
        names = _readable_names(model.graph, weights)
        tensors = {names[name]: _stored(path, tensor) for name, tensor in weights.items()}
        weights_to_inputs(model, names)
        _read_remaining_data(path, model)
        return OnnxFile(serialized(model, path), tensors)


def load_without_data(path: Path) -> Any:
    """The ModelProto, in which the values of initializers and large constants are external data, with no location."""
    onnx, size = onnx_package(), path.stat().st_size
    if not 0 < size < 2**31:
        raise InputError(f"{path}: {'larger than the 2 GB that an ONNX file can be' if size else 'the file is empty'}.")
    with path.open("rb") as file, as_input_error(path, "not a whole ONNX model"):
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{path}: a Git LFS pointer, not the model. Run `git lfs pull`.")
        model = onnx.ModelProto.FromString(_Scanner(file, path).message("model", 0, size))
        _check_text(model)
    if not model.graph.output:
        raise InputError(f"{path}: not a whole ONNX model, as it has no graph with outputs.")
    return model


def _check_text(message: Any) -> None:
    """A protocol buffer gives a name that is not UTF-8 as bytes, which no later code expects."""
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            for item in [value] if isinstance(value, str | bytes) or hasattr(value, "ListFields") else value:
                if isinstance(item, bytes):
                    raise ValueError(f"{brief(item)} is not UTF-8")
                if not isinstance(item, str):
                    _check_text(item)


def quantized_operator(model: Any) -> str | None:
    nodes = (node for graph in (*graphs_in(model.graph), *model.functions) for node in graph.node)
    return next((node.op_type for node in nodes if _QUANTIZED_OPERATOR.search(node.op_type)), None)


def graphs_in(graph: Any) -> Iterator[Any]:
    """A graph and all its subgraphs, such as the branches of an If."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from graphs_in(subgraph)


def subgraphs(node: Any) -> list[Any]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def tensors_in(graph: Any) -> Iterator[Any]:
    """Every TensorProto, as an initializer or an attribute, at any depth."""
    for each in graphs_in(graph):
        yield from each.initializer
        for attribute in (attribute for node in each.node for attribute in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for sparse in each.sparse_initializer:
            yield from (sparse.values, sparse.indices)


def data_file(path: Path, tensor: Any) -> Path:
    """The file that holds a tensor's external data: one beside the model at `path`, or that file itself."""
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), None)
    file = path if location is None else inside(path.parent, location, path)
    if not file.is_file():
        raise InputError(f"{path}: its weights are in {brief(location)}, which is not beside it.")
    return file


def constants_to_initializers(graph: Any) -> None:
    def is_tensor(node: Any) -> bool:
        return node.op_type == "Constant" and [attribute.name for attribute in node.attribute] == ["value"]

    for node in filter(is_tensor, graph.node):
        graph.initializer.append(node.attribute[0].t)
        graph.initializer[-1].name = node.output[0]
    replace_items(graph.node, [node for node in graph.node if not is_tensor(node)])


def weights_to_inputs(model: Any, names: Mapping[str, str]) -> None:
    """Turn the initializers that `names` maps to tensor names into inputs, and record that mapping."""
    graph, describe = model.graph, onnx_package().helper.make_tensor_value_info
    initialized = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in initialized]
    inputs += [describe(each.name, each.data_type, each.dims) for each in graph.initializer if each.name in names]
    replace_items(graph.input, inputs)
    replace_items(graph.initializer, [each for each in graph.initializer if each.name not in names])
    replace_items(model.metadata_props, [entry for entry in model.metadata_props if entry.key != WEIGHTS_KEY])
    model.metadata_props.add(key=WEIGHTS_KEY, value=json.dumps(names, separators=(",", ":")))


def serialized(model: Any, where: object) -> bytes:
    """The model's bytes without the notes and inferred shapes that exporters leave, which can outweigh its nodes."""
    del model.graph.value_info[:]
    for graph in graphs_in(model.graph):
        for each in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            each.ClearField("doc_string")
            each.ClearField("metadata_props")
    model.ir_version = min(max(model.ir_version, 4), 10)  # 4 freed initializers from being inputs too
    check_graph_bytes(model.ByteSize(), where)
    return bytes(model.SerializeToString(deterministic=True))


def replace_items(field: Any, items: list[Any]) -> None:
    """Set a repeated field of a protocol buffer to `items`, which may be its own."""
    copies = [type(item).FromString(item.SerializeToString()) for item in items]
    del field[:]
    field.extend(copies)


def check_graph_bytes(count: int, where: object) -> None:
    if count > limits.GRAPH_BYTES:
        raise InputError(f"{where}: its graph, weights aside, is over the limit of {limits.GRAPH_BYTES:,} bytes.")


def _is_weight(tensor: Any) -> bool:
    count = math.prod(tensor.dims)
    large = count > (0 if len(tensor.dims) > 1 else _MAX_INLINE_VECTOR)
    return bool(tensor.data_type in FLOAT_TYPES and tensor.external_data and large)


def _readable_names(graph: Any, weights: Mapping[str, Any]) -> dict[str, str]:
    """Each weight's tensor name. One such as onnx::MatMul_787 is named after its node, /layer.0/query/MatMul."""
    names = {name: name for name in weights}
    taken = set(names)
    for node in graph.node:
        module = node.name.rpartition("/")[0].strip("/").replace("/", ".")
        for position, name in enumerate(node.input):
            if module and names.get(name) == name and _ANONYMOUS.fullmatch(name):
                roles = (
                    ("weight", "weight_hh", "bias") if node.op_type in ("LSTM", "GRU", "RNN") else ("weight", "bias")
                )
                role = roles[position - 1] if 0 < position <= len(roles) else "constant"
                candidates = (f"{module}{f'_{count}' * bool(count)}.{role}" for count in itertools.count())
                names[name] = next(each for each in candidates if each not in taken)
                taken.add(names[name])
    return names


def _span(path: Path, tensor: Any) -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's external data."""
    file, place = data_file(path, tensor), {entry.key: entry.value for entry in tensor.external_data}
    size, offset = file.stat().st_size, int(place.get("offset", 0))
    length = int(place.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise InputError(f"{file}: truncated, as it ends before {brief(tensor.name)} does. Download or copy it again.")
    return file, offset, length


def _stored(path: Path, tensor: Any) -> StoredTensor:
    (file, offset, length), dtype = _span(path, tensor), FLOAT_TYPES[tensor.data_type]
    if length < stored_bytes(dtype, shape := parse_shape(list(tensor.dims))):
        raise InputError(f"{path}: {brief(tensor.name)} has {length:,} bytes, too few for its shape {list(shape)}.")
    return StoredTensor(file.absolute(), stamp_of(file.stat()), offset, dtype, shape)


def _read_remaining_data(path: Path, model: Any) -> None:
    """Put the values of all tensors but the weights back into the graph."""
    external = [(tensor, _span(path, tensor)) for tensor in tensors_in(model.graph) if tensor.external_data]
    check_graph_bytes(sum(length for _, (_, _, length) in external), path)
    for tensor, (source, offset, length) in external:
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def varint(value: int, min_bytes: int = 1) -> bytes:
    count = max(-(-value.bit_length() // 7), min_bytes)
    return bytes((value >> 7 * index) & 127 | 128 * (index < count - 1) for index in range(count))


class _Scanner:
    """Copies a protocol buffer, and skips tensors' values. The onnx package reads them all, and gives no offsets."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._copied, self._fields = file, path, 0, 0

    def message(self, kind: str, start: int, end: int) -> bytes:
        parts = []
        while start < end:
            tag, body, stop = self._field(start, end)
            number, delimited = tag >> 3, tag & 7 == _LENGTH_DELIMITED
            inner = _ROUTES.get(kind, {}).get(number) if delimited else None
            if kind == "tensor" and delimited and number in _DATA_FIELDS:
                parts.append(_external(body, stop - body))
            elif inner and (inner != "node" or stop - body > _SMALL_NODE_BYTES):
                content = self.message(inner, body, stop)
                parts += [varint(tag), varint(len(content)), content]
            else:
                self._copied += stop - start
                check_graph_bytes(self._copied, self._path)
                self._file.seek(start)
                parts.append(self._file.read(stop - start))
            start = stop
        return b"".join(parts)

    def _field(self, start: int, end: int) -> tuple[int, int, int]:
        """The tag of the field at `start`, and where its content starts and stops."""
        self._fields += 1
        if self._fields > limits.GRAPH_FIELDS:
            raise InputError(f"{self._path}: its graph has more than the limit of {limits.GRAPH_FIELDS:,} fields.")
        self._file.seek(start)
        tag = self._varint()
        if tag & 7 not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_BYTES):
            raise ValueError(f"no protocol buffer at byte {start:,}")
        length = _FIXED_BYTES.get(tag & 7) or self._varint() * (tag & 7 == _LENGTH_DELIMITED)
        if (body := self._file.tell()) + length > end:
            raise ValueError("it is truncated, or another kind of file")
        return tag, body, body + length

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            value |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return value
        raise ValueError("it is truncated, or another kind of file")


def _external(offset: int, length: int) -> bytes:
    """The fields of a TensorProto that say where in the file its values are."""
    tensor = onnx_package().TensorProto()
    for key, value in (("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())
