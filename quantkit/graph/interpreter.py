"""The interpreter, which runs a graph on a backend: whole, or one stage at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from quantkit.backends import Backend, Tensor
from quantkit.backends.protocol import decoding_kernels
from quantkit.graph.int8_images import round_static
from quantkit.graph.ir import Graph, Node, Parameter, Value
from quantkit.graph.observers import is_observed, notify_observers
from quantkit.graph.primitives import PRIMITIVES, attention
from quantkit.graph.sizes import Dim, Size, same_size
from quantkit.graph.tracer import Tracer

State = tuple[Tensor, ...]
"""The tensors that one stage hands to the next, as `Graph.states` lists them. The stage's result comes first."""

# Operations that are not methods of the backend. Each takes the backend first.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda ops, uploaded: uploaded,
    "python": lambda ops, function, *arguments: function(ops, *arguments),
    "experts": lambda ops, experts, *arguments: experts.forward(ops, *arguments),
    "round_static": round_static,
}


class Interpreter:
    """A graph bound to a backend and to one batch: `inputs` by name, and the value of each symbol in its sizes."""

    def __init__(self, graph: Graph, ops: Backend, inputs: Mapping[str, Any], symbols: Mapping[str, Dim]) -> None:
        self.graph, self._ops, self._symbols = graph, ops, symbols
        self._inputs = {value: inputs[name] for name, value in graph.inputs.items()}

    def run(self) -> Tensor:
        """The graph's result."""
        values = dict(self._inputs)
        for index in range(len(self.graph.stages)):
            self._run_nodes(index, values)
        return self._resolve(self.graph.result, values)

    def run_stage(self, index: int, state: State = ()) -> State:
        """The state after a stage, from the state before it. The given tensors are left unchanged."""
        states = self.graph.states
        values = self._inputs | dict(zip(states[index - 1] if index else (), state, strict=True))
        self._run_nodes(index, values)
        return tuple(values[value] for value in states[index])

    def recorded(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`step`, which runs this graph, as the backend's own replay: a native recording or a CUDA graph.

        Those capture only the backend's kernels, so a graph with primitives or Python code is interpreted each time.
        So is one with a delta net, whose state would advance once more while the step is recorded.
        """
        return self._ops.record(step) if all(map(self._is_kernel, self.graph.nodes)) else step

    def _is_kernel(self, node: Node) -> bool:
        if node.op == "experts":
            return node.arguments["experts"].packed(self._ops) is not None
        if node.op == attention.name:  # a decode step has one query for each sequence
            return decoding_kernels(self._ops) is not None and same_size(*(x.shape[2] for x in node.inputs[1:3]))
        return node.op not in ("python", "round_static", "delta_net", *PRIMITIVES)

    def _run_nodes(self, index: int, values: dict[Value, Any]) -> None:
        ops, last_uses, observed = self._ops, self.graph.last_uses, is_observed() or isinstance(self._ops, Tracer)
        for node in self.graph.stages[index].nodes:
            if observed and node.observed:
                stream, factor = self.graph.residuals.get(node, (None, 1.0))
                residual = (values[stream], factor) if stream in values else None
                notify_observers(ops, node.observed, values[node.inputs[0]], residual)
            arguments = [*node.arguments.values()]
            for position, argument in node.variables:
                arguments[position] = values[argument] if type(argument) is Value else self._resolve(argument, values)
            function = _FUNCTIONS.get(node.op) or PRIMITIVES.get(node.op)
            result = function(ops, *arguments) if function else getattr(ops, node.op)(*arguments)
            if len(node.outputs) == 1:
                values[node.outputs[0]] = result
            else:
                values.update(zip(node.outputs, result, strict=True))
            del arguments, result
            for value in last_uses[node]:
                del values[value]

    def _resolve(self, argument: Any, values: Mapping[Value, Any]) -> Any:
        kind = type(argument)
        if kind is Value:
            return values[argument]
        if kind is Parameter:
            return argument.layer.packed(self._ops)
        if kind is tuple or kind is list:
            return tuple(self._resolve(item, values) for item in argument)
        return argument.evaluate(self._symbols) if kind is Size else argument
