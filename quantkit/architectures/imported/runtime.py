"""ONNX Runtime, which runs the nodes that quantkit has no kernel for, one subgraph at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from quantkit.base.errors import import_extra
from quantkit.checkpoint.onnx_file import onnx_package


def runtime_package() -> ModuleType:
    return import_extra("onnxruntime", "onnx", "An ONNX graph")


def new_session(model: Path | bytes, threads: int = 1, optimized: bool = True, arena: bool = False) -> Any:
    runtime = runtime_package()
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = threads, 4, arena
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # quantkit's kernels run in between
    if not optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Some nodes of an ONNX graph, with the versions of their operators."""

    nodes: tuple[Any, ...]
    outputs: tuple[str, ...]
    opsets: tuple[Any, ...]

    def session(self, inputs: Mapping[str, Any], constants: Mapping[str, np.ndarray]) -> Any:
        """A session for inputs of the types of these, with any shapes.

        It has one thread, as each session would keep a pool of its own. Results then depend on no thread count either.
        """
        onnx = onnx_package()
        graph = onnx.helper.make_graph(
            self.nodes,
            "subgraph",
            [_described(name, value) for name, value in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in self.outputs],
            [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        return new_session(onnx.helper.make_model(graph, opset_imports=self.opsets, ir_version=10).SerializeToString())


def _described(name: str, value: np.ndarray | Sequence[np.ndarray]) -> Any:
    helper = onnx_package().helper
    if isinstance(value, np.ndarray):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
    dtype = value[0].dtype if value else np.dtype(np.float32)
    return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
