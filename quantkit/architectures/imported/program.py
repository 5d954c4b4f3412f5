"""An ONNX graph as a list of steps that passes rewrite. At first, each step is one of its nodes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from quantkit.architectures.imported.onnx_graph import DEFAULT_DOMAINS, OnnxGraph, free_names
from quantkit.architectures.imported.runtime import Subgraph
from quantkit.architectures.imported.steps import Loader, Region, RegionCode, ShapeRegion, Step
from quantkit.base.errors import InputError, as_input_error, brief
from quantkit.checkpoint.onnx_file import onnx_package
from quantkit.quant.matrices import effective_weight
from quantkit.quant.sources import WeightSource

# Operators that copy elements from their first input, or for Concat from all, and change none.
COPYING = ("Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Gather")
# Those that exporters leave between the tensors of a bias or a batch norm and the node that applies it.
_FOLDABLE = (*COPYING, "Constant", "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal", "Pow")
_MAX_FOLDED_ELEMENTS = 1 << 20

Rewrite = Callable[["Program", Any], Sequence[Step] | None]


class Operator(Step):
    """An ONNX node that has not been replaced. `op` is empty for one outside the default domain."""

    def __init__(self, proto: Any) -> None:
        self.proto, self.op = proto, proto.op_type if proto.domain in DEFAULT_DOMAINS else ""
        self.inputs, self.outputs = tuple(free_names(proto)), tuple(filter(None, proto.output))

    def input(self, position: int) -> str:
        """The name of an input, which is empty for an optional one that is left out."""
        return str(self.proto.input[position]) if position < len(self.proto.input) else ""

    def get(self, attribute: str, default: Any = None) -> Any:
        for each in self.proto.attribute:
            if each.name == attribute:
                value = onnx_package().helper.get_attribute_value(each)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        return default


class Program:
    def __init__(self, graph: OnnxGraph, tensors: Mapping[str, WeightSource]) -> None:
        self.graph, self.outputs = graph, list(graph.outputs)
        self.sources: dict[str, WeightSource] = {}  # of the weights, by the names of their inputs
        self.constants: dict[str, Loader] = {}
        for name, tensor in graph.initializers.items():
            self.constants[name] = partial(onnx_package().numpy_helper.to_array, tensor)
        for name, dims in graph.weights.items():
            source = tensors.get(stored := graph.tensor_names[name])
            if source is None or dims is None or math.prod(source.shape) != math.prod(size or 0 for size in dims):
                raise InputError(f"{graph.where}: lacks the tensor {brief(stored)} of shape {list(dims or ())}.")
            self.sources[name], self.constants[name] = source, partial(_load_weight, source, dims)
        self.steps: list[Step] = [Operator(node) for node in graph.model.graph.node]
        self._folded = {name for name in self.constants if self._is_small(name)}
        for step in self.steps:
            foldable = isinstance(step, Operator) and step.op in _FOLDABLE and self._folded.issuperset(step.inputs)
            self._folded.update(name for name in step.outputs if foldable and self._is_small(name))
        self._fresh = itertools.count()
        self.remove_unused()

    def _is_small(self, name: str) -> bool:
        dims = self.graph.dims(name)
        return dims is not None and None not in dims and math.prod(dims) <= _MAX_FOLDED_ELEMENTS  # type: ignore[arg-type]

    def remove_unused(self) -> None:
        self.uses = Counter(self.outputs)
        kept = []
        for step in reversed(self.steps):
            if any(self.uses[name] for name in step.outputs):
                kept.append(step)
                self.uses.update(step.inputs)
        self.steps = kept[::-1]
        self.producers = {name: step for step in self.steps for name in step.outputs}

    def rewrite(self, change: Rewrite) -> None:
        """Replace each step, in order, by those that `change` gives. They make the same values; None keeps it."""
        steps: list[Step] = []
        for old in self.steps:
            for step in change(self, old) or [old]:
                steps.append(step)
                self.producers |= dict.fromkeys(step.outputs, step)
        self.steps = steps
        self.remove_unused()

    def operator(self, name: str, *ops: str) -> Operator | None:
        """The node that makes a value, if it is one of these operators."""
        step = self.producers.get(name)
        return step if isinstance(step, Operator) and step.op in ops else None

    def sole_producer(self, name: str) -> Step | None:
        """The step that makes a value, if only one step reads it."""
        return self.producers.get(name) if self.uses[name] <= 1 else None

    def new_name(self) -> str:
        return f"quantkit.{next(self._fresh)}"

    def add_constant(self, array: np.ndarray) -> str:
        self.constants[name := self.new_name()] = partial(np.asarray, array)
        self._folded.add(name)
        return name

    def add_node(self, op: str, inputs: Sequence[str], output: str | None = None, **attributes: Any) -> Operator:
        """A new node, whose operator must mean the same in every opset."""
        return Operator(onnx_package().helper.make_node(op, inputs, [output or self.new_name()], **attributes))

    def is_constant(self, name: str) -> bool:
        """Whether a value is small, and follows from the weights alone."""
        return name in self._folded

    def constant(self, name: str) -> np.ndarray | None:
        return self.evaluate(name) if self.is_constant(name) else None

    def scalar(self, name: str) -> float | None:
        """The value of a constant of one element that would add no axis to what it broadcasts with."""
        array = self.constant(name) if self.graph.dims(name) in ((), (1,)) else None
        return None if array is None else float(array.item())

    def evaluate(self, name: str, replaced: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """The value of a name that depends on no input, with other values for the constants in `replaced`."""
        given = replaced or {}
        if name in self.constants:
            return given[name] if name in given else self.constants[name]()
        code = self.region(self.ancestors([name]), [name]).code
        constants = {key: self.evaluate(key, given) for key in code.constants}
        with as_input_error(self.graph.where, f"ONNX Runtime cannot compute {brief(name)}"):
            return np.asarray(code.subgraph.session({}, constants).run(None, {})[0])

    def ancestors(self, names: Iterable[str], stop: Iterable[str] = ()) -> list[Operator]:
        """The nodes that lead to these values from the values in `stop` and from constants, in an order that runs."""
        found: dict[Operator, None] = {}
        seen, stack = set(stop), [(name, False) for name in names]
        while stack:
            name, is_ready = stack.pop()
            if not isinstance(step := self.producers.get(name), Operator):
                continue
            if is_ready:
                found[step] = None
            elif name not in seen:
                seen.add(name)
                stack += [(name, True), *((each, False) for each in step.inputs)]
        return list(found)

    def region(self, nodes: Sequence[Operator], outputs: Sequence[str]) -> Region:
        made = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name not in made)
        subgraph = Subgraph(tuple(node.proto for node in nodes), tuple(outputs), tuple(self.graph.model.opset_import))
        constants = {name: self.constants[name] for name in read if name in self.constants}
        inputs = tuple(name for name in read if name not in constants)
        on_shapes = all(
            node.op == "Shape" or (node.op in _FOLDABLE and set(node.inputs).isdisjoint(inputs)) for node in nodes
        )
        return (ShapeRegion if on_shapes else Region)(RegionCode(subgraph, inputs, constants, self.graph.where))


def _load_weight(source: WeightSource, dims: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return effective_weight(source.load(), source.plan, 1).reshape(dims)
