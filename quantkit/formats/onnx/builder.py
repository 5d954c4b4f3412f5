"""A list of ONNX nodes under construction. Values are names, and identical nodes are added only once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from quantkit.checkpoint.onnx_file import onnx_package

Operand = str | int | float | list[int] | np.ndarray | np.generic
"""A value's name, or a constant. Python's integers are int64, and its floats float32."""

FLOAT, UINT8, SIGNED_BYTE, INT32, INT64, BOOL = 1, 2, 3, 6, 7, 9  # ONNX's numbers for these types
_FURTHER_OUTPUTS = {"DynamicQuantizeLinear": ("scale", "zero_point"), "TopK": ("indices",)}
_CONTRIB_OPS = ("MatMulNBits", "MatMulIntegerToFloat")


@dataclass(frozen=True)
class OnnxNode:
    op: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Branch:
    """One side of an If, or the body of a Scan."""

    nodes: tuple[tuple[OnnxNode, str], ...]
    results: tuple[str, ...]
    inputs: tuple[str, ...]


class GraphBuilder:
    """Weights go to `store` at once, so that they need not stay in memory. Small constants wait for `flush`."""

    def __init__(self, store: Callable[[str, np.ndarray], None], prefix: str = "") -> None:
        self.nodes: dict[OnnxNode, str] = {}
        self._store, self._prefix = store, prefix  # the prefix starts every generated name
        self._stored_constants: set[str] = set()
        self._constants: dict[str, np.ndarray] = {}
        self._weights: dict[str, int] = {}
        self._count = 0

    def weight(self, name: str, array: np.ndarray) -> str:
        uses = self._weights[name] = self._weights.get(name, 0) + 1
        name = self._prefix + name + f".{uses}" * (uses > 1)
        self._store(name, array)
        return name

    def constant(self, value: Operand) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if type(value) is float else getattr(value, "dtype", np.int64))
        name = f"{self._prefix}constant_" + xxhash.xxh3_64_hexdigest(
            f"{array.dtype}{array.shape}".encode() + array.tobytes()
        )
        self._constants.setdefault(name, array)
        return name

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """The output of one node. An empty name leaves an optional input out."""
        names = list(map(self.constant, inputs))
        while not names[-1]:  # ONNX Runtime crashes on some of these
            names.pop()
        node = OnnxNode(op, tuple(names), tuple(sorted(attributes.items())))
        if node not in self.nodes:
            self._count += 1
            self.nodes[node] = f"{self._prefix}{op}_{self._count}"
        return self.nodes[node]

    def several(self, op: str, *inputs: Operand) -> list[str]:
        """The outputs of a node that has more than one."""
        return _outputs(OnnxNode(op, (), ()), self(op, *inputs))

    def if_else(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """An If node whose branches each give one float tensor."""
        return self(
            "If", condition, then_branch=self._branch(lambda: [then()]), else_branch=self._branch(lambda: [otherwise()])
        )

    def per_sample(self, x: str, build: Callable[[str], str]) -> str:
        """A Scan that applies `build` to each sample of `x`, as a batch of one."""
        body = self._branch(lambda: [build("sample")], "sample")
        return self("Squeeze", self("Scan", self("Unsqueeze", x, [1]), body=body, num_scan_inputs=1), [1])

    def scan(
        self, initial: list[str], sequences: list[str], step: Callable[[list[str], list[str]], list[str]], reverse: bool
    ) -> list[str]:
        """A Scan's last states, then its stacked output. `step` gives both from the states and one entry of each."""
        state, entries = (
            [f"{self._prefix}{word}_{n}" for n in range(len(part))]
            for word, part in (("state", initial), ("entry", sequences))
        )
        body = self._branch(lambda: step(state, entries), *state, *entries)
        directions = {
            "scan_input_directions": (int(reverse),) * len(sequences),
            "scan_output_directions": (int(reverse),),
        }
        name = self("Scan", *initial, *sequences, body=body, num_scan_inputs=len(sequences), **directions)
        return _outputs(OnnxNode("Scan", (), (("body", body),)), name)

    def _branch(self, build: Callable[[], list[str]], *inputs: str) -> Branch:
        outer, self.nodes = self.nodes, {}
        results = tuple(build())
        inner, self.nodes = self.nodes, outer
        return Branch(tuple(inner.items()), results, inputs)

    def flush(self, outputs: Mapping[str, str]) -> list[Any]:
        """The NodeProtos that the values of `outputs` need, with its keys as their names. Their constants are stored.

        Nodes that are added afterwards start anew.
        """
        needed = set(outputs.values())
        kept = [(OnnxNode("Identity", (value,), ()), name) for name, value in outputs.items()]
        for node, name in reversed(self.nodes.items()):
            if not needed.isdisjoint(_outputs(node, name)):
                kept.append((node, name))
                needed.update(_operands(node))
        for name in sorted(needed & self._constants.keys() - self._stored_constants):
            self._store(name, self._constants[name])
            self._stored_constants.add(name)
        self.nodes = {}
        return [_proto(*item) for item in reversed(kept)]


def _outputs(node: OnnxNode, name: str) -> list[str]:
    body = dict(node.attributes).get("body")
    further = range(1, len(body.results)) if body else _FURTHER_OUTPUTS.get(node.op, ())
    return [name, *(f"{name}_{output}" for output in further)]


def _operands(node: OnnxNode) -> Iterator[str]:
    yield from node.inputs
    for _, value in node.attributes:
        for inner, _ in value.nodes if isinstance(value, Branch) else ():
            yield from _operands(inner)


def _proto(node: OnnxNode, name: str) -> Any:
    helper = onnx_package().helper

    def attribute(value: Any) -> Any:
        if not isinstance(value, Branch):
            return value
        ends = (
            [helper.make_tensor_value_info(end, FLOAT, None) for end in side] for side in (value.inputs, value.results)
        )
        return helper.make_graph([_proto(*item) for item in value.nodes], value.results[0], *ends)

    attributes = {key: attribute(value) for key, value in node.attributes}
    domain = "com.microsoft" if node.op in _CONTRIB_OPS else None
    return helper.make_node(node.op, node.inputs, _outputs(node, name), name, domain=domain, **attributes)
