"""Moving an imported graph's common operators onto quantkit's kernels, and fusing them into the layers before."""

from __future__ import annotations

import math
from typing import Any

from quantkit import nn
from quantkit.architectures.imported import steps
from quantkit.architectures.imported.attention import fuse_attention, fuse_projections
from quantkit.architectures.imported.program import Operator, Program
from quantkit.architectures.imported.steps import Step
from quantkit.backends.specs import PoolSpec

# A pattern is a tuple of an operator and its operands, a number for a constant, or a word that captures a value.
_ERF_PLUS_ONE = [("Add", ("Erf", scaled), 1) for scaled in (("Div", "x", 2**0.5), ("Mul", "x", 0.5**0.5))]
_ACTIVATIONS: dict[str, list[Any]] = {
    "silu": [("Mul", "x", ("Sigmoid", "x"))],
    "gelu": [
        pattern
        for erf in _ERF_PLUS_ONE
        for pattern in (
            ("Mul", ("Mul", "x", erf), 0.5),
            ("Mul", "x", ("Mul", erf, 0.5)),
            ("Mul", ("Mul", "x", 0.5), erf),
        )
    ],
}
_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_NORMALIZED = ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2)), "epsilon")))
_LAYER_NORM = ("Add", ("Mul", _NORMALIZED, "weight"), "bias")  # as exporters write it before opset 17

Captured = dict[str, str]


def use_kernels(program: Program) -> None:
    program.rewrite(fuse_attention)
    program.rewrite(_activation_or_layer_norm)
    program.rewrite(_single_operator)
    program.rewrite(_fuse_epilogue)
    fuse_projections(program)


def _match(program: Program, name: str, pattern: Any, captured: Captured) -> Captured | None:
    if isinstance(pattern, str):
        return captured | {pattern: name} if captured.get(pattern, name) == name else None
    if not isinstance(pattern, tuple):
        value = program.scalar(name)
        return captured if value is not None and math.isclose(value, pattern, rel_tol=1e-6) else None
    op, *operands = pattern
    if not (node := program.operator(name, op)) or (op == "ReduceMean" and _mean_axes(program, node) != [-1]):
        return None
    for names in (node.inputs, node.inputs[::-1]) if op in ("Add", "Mul") else (node.inputs,):
        found: Captured | None = captured
        for each, operand in zip(names, operands, strict=False):
            found = found if found is None else _match(program, each, operand, found)
        if found is not None:
            return found
    return None


def _mean_axes(program: Program, node: Operator) -> list[int] | None:
    """The axes that a ReduceMean leaves with size 1, counted from the end."""
    axes = node.get("axes") if len(node.inputs) == 1 else program.constant(node.input(1))
    if axes is None or not node.get("keepdims", 1):
        return None
    return sorted(int(axis) if axis < 0 else int(axis) - (program.graph.rank(node.input(0)) or 0) for axis in axes)


def _activation_or_layer_norm(program: Program, node: Step) -> list[Step] | None:
    if not isinstance(node, Operator) or not program.graph.is_float(y := node.outputs[0]):
        return None
    if node.op == "Gelu":
        activation = "gelu_tanh" if node.get("approximate") == "tanh" else "gelu"
        return [steps.Activate(activation).at(node.inputs, [y])]
    for activation, patterns in _ACTIVATIONS.items():
        for pattern in patterns:
            if found := _match(program, y, pattern, {}):
                return [steps.Activate(activation).at([found["x"]], [y])]
    if node.op == "LayerNormalization" and len(node.outputs) == 1:
        last = node.get("axis", -1) in (-1, (program.graph.rank(node.input(0)) or 0) - 1)
        return (
            _layer_norm(program, node.input(0), node.input(1), node.input(2), node.get("epsilon", 1e-5), y)
            if last
            else None
        )
    if (found := _match(program, y, _LAYER_NORM, {})) and (epsilon := program.scalar(found["epsilon"])) is not None:
        return _layer_norm(program, found["x"], found["weight"], found["bias"], epsilon, y)
    return None


def _layer_norm(program: Program, x: str, weight: str, bias: str, epsilon: float, y: str) -> list[Step] | None:
    dims = program.graph.dims(weight) or ()
    vectors: list[Any] = [
        program.constant(name) for name in (weight, bias) if name and program.graph.dims(name) == dims
    ]
    if len(dims) != 1 or dims == (1,) or len(vectors) != 1 + bool(bias) or any(each is None for each in vectors):
        return None
    return (
        [steps.Norm(nn.LayerNorm(vectors[0], vectors[1] if bias else None, epsilon)).at([x], [y])]
        if epsilon >= 0
        else None
    )


def _is_on_backend(program: Program, name: str) -> bool:
    """Whether a value is an input, or comes from a kernel. Cheap operators between other nodes stay in their region."""
    return name not in program.constants and not isinstance(program.producers.get(name), Operator)


def _single_operator(program: Program, node: Step) -> list[Step] | None:
    if not isinstance(node, Operator) or len(node.outputs) != 1 or not program.graph.is_float(node.outputs[0]):
        return None
    x, graph = node.input(0), program.graph
    if node.op in ("Add", "Mul") and all(_is_on_backend(program, name) for name in node.inputs):
        return [steps.Elementwise("add" if node.op == "Add" else "multiply").at(node.inputs, node.outputs)]
    if node.op in ("Relu", "Sigmoid", "Tanh") and _is_on_backend(program, x):
        return [steps.Activate(node.op.lower()).at([x], node.outputs)]
    if node.op == "Reshape" and _is_on_backend(program, x):
        return [steps.Reshape(not node.get("allowzero")).at(node.inputs, node.outputs)]
    if graph.rank(x) != 4:
        return None
    if node.op == "Transpose" and node.get("perm") in ([0, 2, 3, 1], [0, 3, 1, 2]) and _is_on_backend(program, x):
        return [steps.Relabel(node.get("perm")[1] == 2).at([x], node.outputs)]
    if node.op == "GroupNormalization" and graph.opset >= 21 and all(map(program.is_constant, node.inputs[1:])):
        weight, bias = map(program.constant, node.inputs[1:])
        norm = nn.GroupNorm(node.get("num_groups"), weight, bias, node.get("epsilon", 1e-5))
        return [steps.GroupNorm(norm).at([x], node.outputs)]
    spec = _pooling(program, node)
    return [steps.Pool(spec).at([x], node.outputs)] if spec else None


def _pooling(program: Program, node: Operator) -> PoolSpec | None:
    if node.op == "GlobalAveragePool" or (node.op == "ReduceMean" and _mean_axes(program, node) == [-2, -1]):
        return PoolSpec("average")
    if node.op not in ("MaxPool", "AveragePool") or node.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    kernel, stride, pads = node.get("kernel_shape"), node.get("strides", [1, 1]), node.get("pads", [0] * 4)
    if node.get("ceil_mode") or node.get("dilations", [1, 1]) != [1, 1] or pads[:2] != pads[2:]:
        return None
    if node.op == "AveragePool" and any(pads) and not node.get("count_include_pad"):
        return None
    if any(2 * pad > size for pad, size in zip(pads, kernel, strict=False)):
        return None
    return PoolSpec("max" if node.op == "MaxPool" else "average", tuple(kernel), tuple(stride), tuple(pads[:2]))


def _fuse_epilogue(program: Program, step: Step) -> list[Step] | None:
    """Move a residual's addition, and then an activation function, into the matmul or convolution before."""
    is_sum = isinstance(step, steps.Elementwise) and step.operation == "add"
    is_sum = is_sum or (isinstance(step, Operator) and step.op == "Add")
    if not is_sum and not isinstance(step, steps.Activate):
        return None
    for position, name in enumerate(step.inputs):
        layer = program.sole_producer(name)
        if not isinstance(layer, steps.Dense | steps.Convolution) or layer.activation:
            continue
        if isinstance(step, steps.Activate):
            return [layer.copy_with(activation=step.activation, outputs=step.outputs)]
        residual = step.inputs[1 - position]
        if len(layer.inputs) == 1 and (isinstance(layer, steps.Dense) or _same_shape(program, name, residual)):
            return [layer.at([*layer.inputs, residual], step.outputs)]
    return None


def _same_shape(program: Program, a: str, b: str) -> bool:
    dims = program.graph.example_dims(a)
    return dims is not None and None not in dims and dims == program.graph.example_dims(b)
