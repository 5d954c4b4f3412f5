"""An ONNX file written one weight at a time. The onnx package would hold the whole model, twice."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from quantkit.checkpoint.onnx_file import onnx_package, varint
from quantkit.version import __version__

INLINE_BYTES = 2**31 - 2**26  # what a protocol buffer can hold, less room for the nodes
OPSETS = {"": 21, "com.microsoft": 1}
_IR_VERSION = 10
_PRODUCER = b"\x12\x08quantkit"  # the field producer_name
_GRAPH_TAG = b"\x3a"
_LENGTH_BYTES = 5
_MIN_EXTERNAL_BYTES = 4096  # smaller tensors stay inside, where shape inference can read them
_ALIGNMENT = 65536


def is_exported_onnx(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_PRODUCER)) == _PRODUCER
    return False


class ModelFile:
    """A streaming writer. Large tensors go to the external `data` file, if given. `finish` makes the model loadable."""

    def __init__(self, file: BinaryIO, data: BinaryIO | None = None) -> None:
        self._onnx, self._file, self._data = onnx_package(), file, data
        file.write(_PRODUCER + _GRAPH_TAG + bytes(_LENGTH_BYTES))
        self._start = file.tell()

    def add(self, name: str, array: np.ndarray) -> None:
        onnx = self._onnx
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=name, data_type=kind, dims=array.shape)
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        if self._data is None or len(raw) < _MIN_EXTERNAL_BYTES:
            head = tensor.SerializeToString() + b"\x4a" + varint(len(raw))  # raw_data, as the tensor's last field
            self._file.write(b"\x2a" + varint(len(head) + len(raw)) + head)  # one of the graph's initializers
            self._file.write(raw)
            return
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": Path(self._data.name).name, "offset": self._data.tell(), "length": len(raw)}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(raw)
        self._file.write(onnx.GraphProto(initializer=[tensor]).SerializeToString())

    def finish(self, graph: Any, metadata: Mapping[str, str], opsets: Mapping[str, int] = OPSETS) -> None:
        """`graph` is a GraphProto with all but the initializers."""
        onnx, file = self._onnx, self._file
        if self._data is not None:
            self._data.flush()
        file.write(graph.SerializeToString())
        end = file.tell()
        file.seek(self._start - _LENGTH_BYTES)
        file.write(varint(end - self._start, _LENGTH_BYTES))
        file.seek(end)
        imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
        model = onnx.ModelProto(ir_version=_IR_VERSION, producer_version=__version__, opset_import=imports)
        onnx.helper.set_model_props(model, dict(metadata))
        file.write(model.SerializeToString())
