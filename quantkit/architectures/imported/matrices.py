"""Tracing a node's weight back to a checkpoint's matrix, through exporters' transposes and slices."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quantkit.architectures.imported.onnx_graph import FLOAT
from quantkit.architectures.imported.program import COPYING, Operator, Program

_MAX_PROBED_ELEMENTS = 1 << 26


@dataclass(frozen=True, eq=False)
class StoredRows:
    """A matrix [outputs, inputs] that consists of rows of a weight, whose leading axes all count as rows."""

    weight: str  # its name in the graph
    rows: np.ndarray


def stored_weight(program: Program, name: str) -> tuple[str, bool] | None:
    """The weight that a value is, and whether it is that matrix transposed."""
    transposed = False
    while node := program.operator(name, "Identity", "Cast", "Transpose"):
        if (node.op == "Transpose" and node.get("perm", [1, 0]) not in ([0, 1], [1, 0])) or not _keeps_values(node):
            return None
        transposed ^= node.op == "Transpose" and node.get("perm") != [0, 1]
        name = node.input(0)
    is_weight = name in program.sources and (not transposed or program.graph.rank(name) == 2)
    return (name, transposed) if is_weight else None


def stored_rows(program: Program, name: str, transposed: bool = False) -> list[StoredRows] | None:
    """Where each matrix of a value [matrices, outputs, inputs] comes from. It may lack the first of those axes.

    The nodes that lead to it are run on the weights' row and column numbers, in place of their values.
    """
    dims = program.graph.dims(name)
    if dims is None or None in dims or len(dims) not in (2, 3) or not (weights := _copied_weights(program, name)):
        return None
    shapes: dict[str, tuple[int, ...]] = {each: program.graph.weights[each] for each in weights}  # type: ignore[misc]
    if any(len(shape) < 2 or math.prod(shape) > _MAX_PROBED_ELEMENTS for shape in shapes.values()):
        return None
    starts = np.cumsum([0, *(math.prod(shape[:-1]) for shape in shapes.values())])
    row_numbers, column_numbers = {}, {}
    for (each, shape), start, end in zip(shapes.items(), starts, starts[1:], strict=False):
        row_numbers[each] = np.broadcast_to(np.arange(start, end, dtype=np.float32).reshape(*shape[:-1], 1), shape)
        column_numbers[each] = np.broadcast_to(np.arange(shape[-1], dtype=np.float32), shape)
    rows, columns = (program.evaluate(name, numbers) for numbers in (row_numbers, column_numbers))
    rows, columns = ((x.swapaxes(-1, -2) if transposed else x) for x in (rows, columns))
    if max(starts[-1], columns.shape[-1]) > 2**24:  # float32 holds no larger whole numbers
        return None
    if (columns != np.arange(columns.shape[-1])).any() or (rows != rows[..., :1]).any():
        return None
    found = []
    for numbers in rows[..., 0].astype(np.int64).reshape(-1, rows.shape[-2]):
        index = int(np.searchsorted(starts, numbers.min(), side="right")) - 1
        if numbers.max() >= starts[index + 1] or shapes[weights[index]][-1] != columns.shape[-1]:
            return None
        found.append(StoredRows(weights[index], numbers - starts[index]))
    return found


def _keeps_values(node: Operator) -> bool:
    return node.op in COPYING and (node.op != "Cast" or node.get("to") == FLOAT)


def _copied_weights(program: Program, name: str) -> list[str]:
    """The weights that a value's elements are copied from. There are none if any element comes from elsewhere."""
    weights, stack, seen = [], [name], {name}
    while stack:
        if (name := stack.pop()) in program.sources:
            weights.append(name)
            continue
        if (node := program.operator(name, *COPYING)) is None or not _keeps_values(node):
            return []
        copied = node.inputs if node.op == "Concat" else node.inputs[:1]
        if not all(map(program.is_constant, node.inputs[len(copied) :])):
            return []
        stack += [each for each in dict.fromkeys(copied) if each not in seen]
        seen.update(copied)
    return weights
