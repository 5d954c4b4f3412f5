"""Turning the nodes that have weights into quantkit's layers, with their biases and batch norms folded in."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.imported import recurrent
from quantkit.architectures.imported.matrices import StoredRows, stored_rows, stored_weight
from quantkit.architectures.imported.program import Operator, Program
from quantkit.architectures.imported.steps import Convolution, Dense, Lookup, Step
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint.format import StoredQTensor
from quantkit.checkpoint.stored import StoredTensor
from quantkit.quant.arrays import Shape
from quantkit.quant.roles import TensorInfo

# A narrow, small table is a bias such as Swin's for relative positions, which is not worth an error.
_MIN_EMBEDDING_WIDTH, _MIN_NARROW_EMBEDDING = 32, 1 << 16
_KEEPING_SIGN = (
    "Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool", "AveragePool",
    "GlobalAveragePool", "ReduceMean",
)  # fmt: skip


class _TransposedConvolution(Step):
    """A matmul that gives each input pixel's contribution to every output pixel, which `node` then sums.

    It stands in the program only until its batch norm is folded.
    """

    def __init__(self, layer: nn.Linear, node: Operator, kernel: Shape, bias: np.ndarray | None) -> None:
        self.layer, self.original, self.kernel, self.bias = layer, node.proto, kernel, bias


def extract_layers(program: Program) -> None:
    program.rewrite(_as_layer)
    program.rewrite(_fold_affine)
    program.rewrite(_expand_transposed_convolution)


def quantizable_tensors(program: Program) -> dict[str, TensorInfo]:
    """The tensors that only layers read, each with its role. One that is read in two ways stays float."""
    names, uses = program.graph.tensor_names, defaultdict(list)
    layers = [each for step in program.steps for each in step.modules() if isinstance(each, nn.Weighted)]
    for layer in layers:
        uses[layer.path].append(layer)
    read_as_values = {names[name] for name in program.sources if program.uses[name]}
    aliases: dict[str, list[str]] = defaultdict(list)
    for name, stored in names.items():
        aliases[stored] += [name] * (name != stored)
    signed = {
        layer.path
        for step in program.steps
        if not (isinstance(step, Dense) and _follows_relu(program, step.inputs[0]))
        for layer in step.modules()
        if isinstance(layer, nn.Weighted)
    }
    found = {}
    for path, (first, *others) in uses.items():
        forms = {(each.source.shape, each.input_axis, getattr(each, "groups", 1)) for each in (first, *others)}
        if path not in read_as_values and len(forms) == 1:
            found[path] = TensorInfo(
                path, _role([first, *others]), *forms.pop(), tuple(aliases[path]), path not in signed
            )
    return found


def _follows_relu(program: Program, name: str) -> bool:
    while node := program.operator(name, *_KEEPING_SIGN):
        name = node.input(0)
    return program.operator(name, "Relu") is not None


def _role(layers: Sequence[nn.Weighted]) -> str:
    looked_up = [isinstance(layer, nn.Embedding) for layer in layers]
    if all(looked_up):
        return "embedding"
    if any(looked_up):
        return "head"
    return "conv" if isinstance(layers[0], nn.Conv2d) else "linear"


def _as_layer(program: Program, node: Operator) -> Sequence[Step] | None:
    convert = _CONVERSIONS.get(node.op)
    return convert(program, node) if convert else None


def _source(program: Program, weight: str, shape: Shape, input_axis: int = 1) -> dict[str, Any]:
    """A layer's `weight` and `path`. A tensor that the layer takes as a matrix is quantized and stored as one."""
    source, path = program.sources[weight], program.graph.tensor_names[weight]
    if isinstance(source, StoredTensor):
        source = replace(source, shape=shape)
    if source.shape != shape or (isinstance(source, StoredQTensor) and source.description.input_axis != input_axis):
        raise InputError(f"{program.graph.where}: {brief(path)} was not quantized for this graph. Quantize it again.")
    return {"weight": source, "path": path}


def _shape(program: Program, weight: str) -> Shape:
    return program.graph.weights[weight]  # type: ignore[return-value]


def _linear_on_rows(program: Program, part: StoredRows) -> nn.Linear:
    *rows, inputs = _shape(program, part.weight)
    return nn.Linear(**_source(program, part.weight, (math.prod(rows), inputs)))


def _matmul(program: Program, x: str, matrix: str, y: str, transposed: bool, is_matrix: bool) -> list[Step] | None:
    """The steps of y = x @ matrix, or of x @ matrix.T if `transposed`."""
    if program.graph.rank(matrix) != 2:
        return None
    if found := stored_weight(program, matrix):
        axis = int(found[1] != transposed)
        layer = nn.Linear(**_source(program, found[0], _shape(program, found[0]), axis), input_axis=axis)
        return [Dense(layer, is_matrix).at([x], [y])]
    if not (parts := stored_rows(program, matrix, not transposed)):
        return None
    # A slice of a matrix, such as the keys' part of torch's in_proj_weight, is that slice of the whole one's outputs.
    whole = Dense(_linear_on_rows(program, parts[0])).at([x], [program.new_name()])
    return [whole, program.add_node("Gather", [whole.outputs[0], program.add_constant(parts[0].rows)], y, axis=-1)]


def _from_matmul(program: Program, node: Operator) -> list[Step] | None:
    x = node.input(0)
    return _matmul(program, x, node.input(1), node.outputs[0], False, program.graph.rank(x) == 2)


def _from_gemm(program: Program, node: Operator) -> list[Step] | None:
    """Gemm as a matmul, a Mul and an Add, which are folded into the layer where they are constant."""
    steps: list[Step] = []

    def then(op: str, *inputs: str) -> str:
        steps.append(program.add_node(op, inputs))
        return steps[-1].outputs[0]

    def scaled(name: str, factor: float) -> str:
        if factor != 1 and (values := program.constant(name)) is not None:
            return program.add_constant(values * np.float32(factor))
        return name if factor == 1 else then("Mul", name, program.add_constant(np.array(factor, np.float32)))

    x, y = then("Transpose", node.input(0)) if node.get("transA") else node.input(0), program.new_name()
    is_matrix = program.graph.rank(node.input(0)) in (2, None)
    if not (matmul := _matmul(program, x, node.input(1), y, bool(node.get("transB")), is_matrix)):
        return None
    steps += matmul
    y = scaled(y, node.get("alpha", 1.0))
    if node.input(2) and node.get("beta", 1.0):
        then("Add", y, scaled(node.input(2), node.get("beta", 1.0)))
    last = steps.pop()
    if isinstance(last, Operator):
        last.proto.output[0] = node.outputs[0]
    return [*steps, last.at(last.inputs, node.outputs)]


def _from_gather(program: Program, node: Operator) -> list[Step] | None:
    found = stored_weight(program, node.input(0))
    if not found or found[1] or len(shape := _shape(program, found[0])) != 2 or node.get("axis", 0) not in (0, -2):
        return None
    if shape[1] < _MIN_EMBEDDING_WIDTH and math.prod(shape) < _MIN_NARROW_EMBEDDING:
        return None
    return [Lookup(nn.Embedding(**_source(program, found[0], shape))).at([node.input(1)], node.outputs)]


def _kernel(program: Program, node: Operator) -> tuple[str, Shape, np.ndarray | None] | None:
    """A convolution's weight, its shape and its bias, if those are constants."""
    found, bias = stored_weight(program, node.input(1)), program.constant(node.input(2))
    if not found or len(shape := _shape(program, found[0])) < 3 or (node.input(2) and bias is None):
        return None
    return found[0], shape, bias


def _from_conv(program: Program, node: Operator) -> list[Step] | None:
    if not (found := _kernel(program, node)):
        return None
    weight, shape, bias = found
    axes, groups = len(shape) - 2, node.get("group", 1)
    stride, dilation = (tuple(node.get(key, [1] * axes)) for key in ("strides", "dilations"))
    if axes <= 2 and (padding := _padding(program, node, shape[2:], stride, dilation)):
        kind = nn.Conv1d if axes == 1 else nn.Conv2d
        convolution = kind(
            **_source(program, weight, shape),
            bias=bias,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
        )
        return [Convolution(convolution).at([node.input(0)], node.outputs)]
    if groups != 1:
        return None
    # No kernel has this window, so a convolution with one-hot filters gathers the patches for a matmul (im2col).
    layer = nn.Linear(**_source(program, weight, (shape[0], math.prod(shape[1:]))), bias=bias)
    filters = _one_hot_filters(program, shape[1], shape[2:])
    patches = _grouped_copy(program, node.proto, [node.input(0), filters.outputs[0]], None, shape[1])
    return [filters, patches, *_on_channels(program, layer, patches.outputs[0], node.outputs[0], axes)]


def _padding(program: Program, node: Operator, kernel: Shape, stride: Shape, dilation: Shape) -> Shape | None:
    """The padding before and after along each axis. None where it depends on an input size that is not fixed."""
    axes, mode = len(kernel), node.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        pads = node.get("pads", [0] * 2 * axes)
        return tuple(pads[axis + side] for axis in range(axes) for side in (0, axes))
    sizes, padding = (program.graph.dims(node.input(0)) or (None,) * (2 + axes))[2:], []
    for size, extent, step, spacing in zip(sizes, kernel, stride, dilation, strict=True):
        if size is None and step > 1:
            return None
        total = max(spacing * (extent - 1) - ((size or 1) - 1) % step, 0)
        padding += sorted((total // 2, total - total // 2), reverse=mode == "SAME_LOWER")
    return tuple(padding)


def _one_hot_filters(program: Program, channels: int, kernel: Shape) -> Operator:
    """For each channel, one filter for each kernel position. It is tiled at run time, so that an export stays small."""
    count = math.prod(kernel)
    filters = program.add_constant(np.eye(count, dtype=np.float32).reshape(count, 1, *kernel))
    return program.add_node(
        "Tile", [filters, program.add_constant(np.array([channels, 1, *[1] * len(kernel)], np.int64))]
    )


def _grouped_copy(program: Program, proto: Any, inputs: Sequence[str], output: str | None, groups: int) -> Operator:
    node = program.add_node(proto.op_type, inputs, output, group=groups)
    node.proto.attribute.extend(each for each in proto.attribute if each.name != "group")
    return node


def _on_channels(program: Program, layer: nn.Linear, x: str, y: str, axes: int) -> list[Step]:
    """The steps that apply a linear layer to the second axis of [batch, channels, `axes` more]."""
    last = program.add_node("Transpose", [x], perm=[0, *range(2, 2 + axes), 1])
    dense = Dense(layer).at(last.outputs, [program.new_name()])
    return [last, dense, program.add_node("Transpose", dense.outputs, y, perm=[0, 1 + axes, *range(1, 1 + axes)])]


def _from_transposed_conv(program: Program, node: Operator) -> list[Step] | None:
    if not (found := _kernel(program, node)) or node.get("group", 1) != 1:
        return None
    weight, shape, bias = found
    layer = nn.Linear(**_source(program, weight, (shape[0], math.prod(shape[1:])), 0), input_axis=0)
    return [_TransposedConvolution(layer, node, shape[2:], bias).at([node.input(0)], node.outputs)]


def _expand_transposed_convolution(program: Program, step: Step) -> list[Step] | None:
    """The sum is a transposed convolution with one-hot filters (col2im), which keeps the node's own attributes."""
    if not isinstance(step, _TransposedConvolution):
        return None
    channels, columns = _channels(step), program.new_name()
    filters = _one_hot_filters(program, channels, step.kernel)
    bias = [] if step.bias is None else [program.add_constant(step.bias.astype(np.float32))]
    total = _grouped_copy(program, step.original, [columns, filters.outputs[0], *bias], step.outputs[0], channels)
    return [*_on_channels(program, step.layer, step.inputs[0], columns, len(step.kernel)), filters, total]


def _from_recurrent(program: Program, node: Operator) -> list[Step] | None:
    parts = [stored_rows(program, node.input(position)) for position in (1, 2)]
    bias = program.constant(node.input(3))
    if not (parts[0] and parts[1] and recurrent.is_supported(node)) or (node.input(3) and bias is None):
        return None
    _check_recurrent_shapes(program, node, bias)
    matrices = [[(_linear_on_rows(program, part), part.rows) for part in pair] for pair in zip(*parts, strict=True)]
    return [recurrent.Recurrent(node, matrices, bias)]


def _check_recurrent_shapes(program: Program, node: Operator, bias: np.ndarray | None) -> None:
    of_input, of_hidden = (program.graph.dims(node.input(position)) or () for position in (1, 2))
    size, directions = node.get("hidden_size", of_hidden[-1]), 1 + (node.get("direction") == "bidirectional")
    rows = recurrent.GATES[node.op] * size
    fits = of_input[:-1] == (directions, rows) and of_hidden == (directions, rows, size)
    if not fits or (bias is not None and bias.shape != (directions, 2 * rows)):
        raise InputError(f"{program.graph.where}: the weights of its {node.op} node have shapes that do not fit it.")


_CONVERSIONS = {
    "MatMul": _from_matmul,
    "Gemm": _from_gemm,
    "Gather": _from_gather,
    "Conv": _from_conv,
    "ConvTranspose": _from_transposed_conv,
    **dict.fromkeys(recurrent.GATES, _from_recurrent),
}


def _fold_affine(program: Program, node: Step) -> list[Step] | None:
    """Fold a batch norm, or arithmetic with a constant for each channel, into the layer whose result it takes."""
    if not isinstance(node, Operator) or node.op not in ("BatchNormalization", "Add", "Sub", "Mul", "Div"):
        return None
    for position in (0, 1) if node.op in ("Add", "Mul") else (0,):
        step = program.sole_producer(node.input(position))
        if isinstance(step, Dense | Convolution | _TransposedConvolution) and (
            affine := _batch_norm(program, node, step) or _arithmetic(program, node, node.input(1 - position), step)
        ):
            return [_with_affine(step, *affine).at(step.inputs, node.outputs)]
    return None


_Affine = tuple[np.ndarray | None, np.ndarray | float]  # each channel's gain, if it has one, and its shift
_Foldable = Dense | Convolution | _TransposedConvolution


def _channels(step: _Foldable) -> int:
    return step.layer.outputs // (math.prod(step.kernel) if isinstance(step, _TransposedConvolution) else 1)


def _batch_norm(program: Program, node: Operator, step: _Foldable) -> _Affine | None:
    if node.op != "BatchNormalization" or len(node.outputs) > 1 or node.get("training_mode"):
        return None
    parts = [program.constant(name) for name in node.inputs[1:]]
    vectors = [part for part in parts if part is not None and part.shape == (_channels(step),)]
    if len(vectors) != 4 or (isinstance(step, Dense) and not step.is_matrix):
        return None
    with np.errstate(all="ignore"):
        weight, shift, mean, variance = (vector.astype(np.float64) for vector in vectors)
        gain = weight / np.sqrt(variance + node.get("epsilon", 1e-5))
        return gain, shift - gain * mean


def _arithmetic(program: Program, node: Operator, operand: str, step: _Foldable) -> _Affine | None:
    if node.op == "BatchNormalization" or not program.is_constant(operand):
        return None
    if isinstance(step, Dense):
        trailing, rank = 0, 2 if step.is_matrix else program.graph.rank(step.outputs[0]) or 1
    else:
        trailing = len(step.kernel) if isinstance(step, _TransposedConvolution) else step.layer.axes
        rank = 2 + trailing
    values, channels = program.evaluate(operand), _channels(step)
    per_channel = values.size == channels and values.ndim > trailing and values.shape[-1 - trailing] == channels
    if values.ndim > rank or not (per_channel or values.size == 1) or not np.isfinite(values).all():
        return None
    values = np.broadcast_to(values.astype(np.float64).ravel(), channels)
    if node.op in ("Add", "Sub"):
        return None, values if node.op == "Add" else -values
    if node.op == "Div" and not values.all():
        return None
    return values if node.op == "Mul" else 1 / values, 0.0


def _with_affine(step: _Foldable, gain: np.ndarray | None, shift: np.ndarray | float) -> Step:
    layer, holder = step.layer, step if isinstance(step, _TransposedConvolution) else step.layer
    with np.errstate(all="ignore"):
        bias = np.zeros(_channels(step)) if holder.bias is None else holder.bias
        bias = ((bias if gain is None else bias * gain) + shift).astype(np.float32)
        if gain is not None:
            gain = np.repeat(gain, layer.outputs // len(gain)) * (1 if layer.gain is None else layer.gain)
            layer = layer.copy_with(gain=gain.astype(np.float32))
    return (
        step.copy_with(layer=layer, bias=bias) if holder is step else step.copy_with(layer=layer.copy_with(bias=bias))
    )
