"""The graph as data: values, the nodes that compute them, and the stages that group the nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from quantkit.backends import Backend, Packed
from quantkit.graph.sizes import Shape, Size


@dataclass(frozen=True, eq=False)
class Value:
    """An input of the graph or an output of a node. One that is not a tensor, such as a KV cache, has no axes."""

    shape: Shape = ()


class Packable(Protocol):
    """Weights that are read and packed for a backend only when a node needs them."""

    def pack(self, ops: Backend) -> Packed: ...

    def packed(self, ops: Backend) -> Packed:
        """The result of `pack`, cached for each backend."""

    def output_shape(self, shape: Any) -> Shape: ...


@dataclass(frozen=True, eq=False)
class Parameter:
    """The argument of a node that stands for a layer's packed weights."""

    layer: Packable


@dataclass(frozen=True, eq=False)
class Node:
    """One call of a backend operation or a primitive.

    `arguments` are in the order of the call. Each is a Value, a Parameter, a Size, a constant, or a tuple of those.
    """

    op: str
    arguments: Mapping[str, Any]
    outputs: tuple[Value, ...]
    observed: tuple[Any, ...] = ()  # the layers for which observers are shown the first argument

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(values_in(tuple(self.arguments.values())))

    @cached_property
    def variables(self) -> tuple[tuple[int, Any], ...]:
        """The arguments that differ between runs or backends, each with its position."""
        arguments = enumerate(self.arguments.values())
        return tuple(pair for pair in arguments if type(pair[1]) in (Value, Parameter, Size, tuple, list))

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def layer(self) -> Any:
        return self.arguments["layer"].layer

    def with_arguments(self, **arguments: Any) -> Node:
        return replace(self, arguments={**self.arguments, **arguments})


@dataclass(frozen=True, eq=False)
class Stage:
    """A subgraph that can run by itself: a model's `begin`, one of its blocks, or its `finish`."""

    nodes: tuple[Node, ...]
    result: Any  # a Value, or a tuple of them


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are in the order in which they run. The last stage's result is the graph's."""

    inputs: Mapping[str, Value]
    stages: tuple[Stage, ...]

    @property
    def nodes(self) -> Iterator[Node]:
        return (node for stage in self.stages for node in stage.nodes)

    @property
    def result(self) -> Any:
        return self.stages[-1].result

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def consumers(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value, in order, once for each time that they read it."""
        found = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

    @cached_property
    def states(self) -> tuple[tuple[Value, ...], ...]:
        """What each stage hands to the next: its result, and then any other value that a later stage needs."""
        states = []
        live: dict[Value, None] = {}
        inputs = set(self.inputs.values())
        for stage in reversed(self.stages):
            states.append(tuple(dict.fromkeys([*values_in(stage.result), *live])))
            made = {value for node in stage.nodes for value in node.outputs}
            needed = [*(value for node in stage.nodes for value in node.inputs), *states[-1]]
            live = dict.fromkeys(value for value in needed if value not in made and value not in inputs)
        return tuple(reversed(states))

    @cached_property
    def last_uses(self) -> dict[Node, list[Value]]:
        """The values that nothing needs once a node has run."""
        found: dict[Node, list[Value]] = {}
        for stage, state in zip(self.stages, self.states, strict=True):
            later = {*state, *self.inputs.values()}
            for node in reversed(stage.nodes):
                found[node] = [value for value in dict.fromkeys(node.inputs + node.outputs) if value not in later]
                later.update(found[node])
        return found

    @cached_property
    def residuals(self) -> dict[Node, tuple[Value, float]]:
        """For each matmul that adds to a residual stream: the stream, and the factor on the matmul's output."""

        def next_node(node: Node, op: str) -> Node | None:
            readers = self.consumers[node.output]
            return readers[0] if len(readers) == 1 and readers[0].op == op else None

        found = {}
        for node in (each for each in self.nodes if each.op == "linear" and each.arguments["activation"] is None):
            last = next_node(node, "scale") or node
            if node.arguments["residual"] is not None:
                found[node] = node.arguments["residual"], 1.0
            elif (total := next_node(last, "add")) and (factor := last.arguments.get("factor", 1.0)):
                found[node] = next(each for each in total.inputs if each is not last.output), factor
        return found

    def rewritten(self, change: Callable[[Node], list[Node]]) -> Graph:
        """The graph with each node, in order, replaced by those that `change` gives."""
        stages = (
            replace(stage, nodes=tuple(new for old in stage.nodes for new in change(old))) for stage in self.stages
        )
        return replace(self, stages=tuple(stages))


def values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif type(argument) in (tuple, list):
        for item in argument:
            yield from values_in(item)


def substituted(argument: Any, values: Mapping[Value, Any]) -> Any:
    """`argument` with each Value that `values` has replaced by its entry."""
    if isinstance(argument, Value):
        return values.get(argument, argument)
    return tuple(substituted(item, values) for item in argument) if type(argument) in (tuple, list) else argument
