"""The onnx package's own node tests, for each operator that quantkit runs itself."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import quantkit
from quantkit.architectures.imported import layers
from support.backends import backend_named, backend_params
from support.onnx_graphs import left_to_runtime

# For each operator: the inputs that a model has as constants, and how many cases at least must run on our kernels.
OPERATORS = {
    "MatMul": ({1}, 1),
    "Gemm": ({1, 2}, 11),
    "Conv": ({1, 2}, 6),
    "ConvTranspose": ({1, 2}, 9),
    "Gather": ({0}, 1),
    "LSTM": ({1, 2, 3, 7}, 2),
    "GRU": ({1, 2, 3}, 3),
    "RNN": ({1, 2, 3}, 3),
    "BatchNormalization": ({1, 2, 3, 4}, 2),
    "LayerNormalization": ({1, 2}, 7),
    "GroupNormalization": ({1, 2}, 2),
    "MaxPool": (set(), 4),
    "AveragePool": (set(), 4),
    "GlobalAveragePool": (set(), 2),
    "Reshape": (set(), 9),
    "Gelu": (set(), 4),
    **dict.fromkeys(("Add", "Mul", "Sigmoid", "Tanh"), (set(), 2)),
    "Relu": (set(), 1),
}
LEFT_OUT = (
    "batchwise",  # ONNX Runtime, which must load every imported graph, has no batch-first recurrent layers
    "allowzero_reordered",  # its input is empty, which is refused
    "expanded",  # the same case again, as the nodes that define its operator
)
NEWEST_OPSET = 22  # these operators have gained only number types since, and ONNX Runtime lags the onnx package


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def as_model(case, constants):
    """The case as a model's file has it, with its weights as initializers; and its inputs and expected outputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.opset_import[0].version = min(model.opset_import[0].version, NEWEST_OPSET)
    graph, (given, expected), (node,) = model.graph, case.data_sets[0], model.graph.node
    inputs = {each.name: np.asarray(array) for each, array in zip(graph.input, given, strict=True)}
    if node.op_type == "Gather" and inputs["data"].ndim != 2:  # an embedding has two axes
        axis = next((attribute.i for attribute in node.attribute), 0)
        if axis == 0:
            inputs["data"] = inputs["data"].reshape(len(inputs["data"]), -1)
            expected = [expected[0].reshape(*inputs["indices"].shape, -1)]
            graph.output[0].type.tensor_type.ClearField("shape")
    for name in (name for position, name in enumerate(node.input) if position in constants and name):
        graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    if node.op_type == "LayerNormalization":  # its other outputs are for training
        del node.output[1:], graph.output[1:]
    if node.op_type == "BatchNormalization":  # it is folded, here into a convolution that changes nothing
        graph.initializer.append(numpy_helper.from_array(np.eye(3, dtype=np.float32)[:, :, None, None], "eye"))
        graph.node.insert(0, helper.make_node("Conv", [node.input[0], "eye"], ["copied"]))
        graph.node[1].input[0] = "copied"
    kept = [each for each in graph.input if each.name in inputs]
    del graph.input[:]
    graph.input.extend(kept)
    return model, inputs, expected[: len(graph.output)]


def is_runnable(case, op):
    if [node.op_type for node in case.model.graph.node] != [op] or any(part in case.name for part in LEFT_OUT):
        return False
    first = np.asarray(case.data_sets[0][0][0])
    return first.dtype == np.float32 and (op != "Gemm" or first.ndim == 2)  # nor has it a Gemm of another rank


@pytest.mark.parametrize("backend", backend_params())
@pytest.mark.parametrize("op", OPERATORS)
def test_the_cases_pass(op, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_MIN_EMBEDDING_WIDTH", 1)
    (constants, least), ours = OPERATORS[op], []
    for case in (case for case in all_cases() if is_runnable(case, op)):
        proto, inputs, expected = as_model(case, constants)
        onnx.save(proto, file := tmp_path / f"{case.name}.onnx")
        model = quantkit.load(file, backend_named(backend))
        has_layer = any(isinstance(each, quantkit.nn.Weighted) for each in model.network.modules())
        if not has_layer and op in left_to_runtime(model.network):  # such as a pooling in three dimensions
            continue
        ours.append(case.name)
        for actual, wanted in zip(model.run_batch(inputs), expected, strict=True):
            np.testing.assert_allclose(
                actual, wanted, rtol=case.rtol, atol=max(case.atol, 1e-6), err_msg=case.name, strict=True
            )
    assert len(ours) >= least, ours
