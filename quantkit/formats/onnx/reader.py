"""Opening an ONNX file for `eval`: what it holds, and whether this CPU runs it exactly."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures import Architecture
from quantkit.architectures.imported.model import ImportedModel
from quantkit.architectures.imported.runtime import new_session, runtime_package
from quantkit.base.errors import warn
from quantkit.checkpoint.onnx_file import data_file, load_without_data, onnx_package, subgraphs, tensors_in
from quantkit.formats.folder import SOURCE_KEY
from quantkit.formats.foreign import ForeignModel
from quantkit.formats.onnx import files
from quantkit.formats.onnx.builder import BOOL, GraphBuilder
from quantkit.formats.onnx.matmul import sums_are_exact
from quantkit.formats.onnx.runner import ImportedRunner, OnnxRunner

_MATMULS = ("MatMul", "Gemm", "Conv", "Attention")  # and every operator with one of these in its name


def open_onnx(path: Path, name: str, original: Architecture, threads: int) -> ForeignModel:
    runtime = runtime_package()
    operators, nbytes, signed, source_hash = _summarize(path)
    runner = (ImportedRunner if isinstance(original, ImportedModel) else OnnxRunner)(path, original, threads)
    runner.session()
    if signed and source_hash is None and not _sums_are_exact():
        warn(
            "On this CPU, ONNX Runtime's uint8 by int8 matmuls can saturate. This file has int8 weights, "
            "so it may do better on a CPU with VNNI."
        )
    listed = ", ".join(f"{count} {op}" for op, count in operators.most_common())
    arithmetic = f"the file in ONNX Runtime {runtime.__version__} ({listed or 'no matmul'}), beside the float model"
    return ForeignModel(name, nbytes, arithmetic, runner=runner, source_hash=source_hash)


def _summarize(path: Path) -> tuple[Counter[str], int, bool, str | None]:
    """A file's matmul counts, its size with external data, whether it has int8 weights, and its source hash."""
    onnx, model = onnx_package(), load_without_data(path)
    tensors = list(tensors_in(model.graph))
    holders = {path, *(data_file(path, tensor) for tensor in tensors if tensor.external_data)}
    counts = _count_operators(model.graph)
    signed = counts.keys() - {*_MATMULS, "MatMulNBits"} and any(
        tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1 for tensor in tensors
    )
    source_hash = next((entry.value for entry in model.metadata_props if entry.key == SOURCE_KEY), None)
    return counts, sum(file.stat().st_size for file in holders), bool(signed), source_hash


def _count_operators(graph: Any) -> Counter[str]:
    """Matmuls and quantizers. Only one branch of an If runs, so the one that has more of them is counted."""
    counts: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type == "QuantizeLinear" or any(part in node.op_type for part in _MATMULS):
            counts[node.op_type] += 1
        inner = [_count_operators(subgraph) for subgraph in subgraphs(node)]
        if node.op_type == "If":  # only one branch runs
            inner = sorted(inner, key=lambda branch: -branch.total())[:1]
        for part in inner:
            counts += part
    return counts


def _sums_are_exact() -> bool:
    onnx = onnx_package()
    tensors: dict[str, np.ndarray] = {}
    g = GraphBuilder(tensors.__setitem__)
    nodes = g.flush({"exact": sums_are_exact(g)})
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in tensors.items()]
    graph = onnx.helper.make_graph(
        nodes, "probe", [], [onnx.helper.make_tensor_value_info("exact", BOOL, [])], constants
    )
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", files.OPSETS[""])])
    return bool(new_session(model.SerializeToString()).run(None, {})[0])
