"""ONNX's LSTM, GRU and RNN, whose two matrices are linear layers. One cell serves both running and exporting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.imported.program import Operator
from quantkit.architectures.imported.steps import Step
from quantkit.backends import Backend, Tensor, on_host
from quantkit.base.errors import InputError, brief
from quantkit.graph.observers import is_observed, notify_observers
from quantkit.quant.arrays import namespace

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "RNN": [b"Tanh"]}
_OPTIONAL_INPUTS = {"lengths": 4, "hidden": 5, "cell": 6}
_PEEPHOLES = 7

Emit = Callable[..., Any]  # applies an ONNX operator by name, to arrays or in a graph that is being built


def is_supported(node: Operator) -> bool:
    usual = _ACTIVATIONS[node.op]
    unusual = node.input(_PEEPHOLES) or node.get("clip") is not None or node.get("input_forget") or node.get("layout")
    return not unusual and node.get("activations", usual) in (usual, 2 * usual)


class Projection(nn.Module):
    """A linear layer whose outputs hold the gates. `rows` is [gates, hidden size], in ONNX's order of the gates."""

    def __init__(self, layer: nn.Linear, rows: np.ndarray, bias: np.ndarray | None, gates: int) -> None:
        whole = np.zeros(layer.outputs, np.float32)
        whole[rows] = 0 if bias is None else bias
        self.layer, self.rows = layer.copy_with(bias=whole), rows.reshape(gates, -1)


class Direction(nn.Module):
    def __init__(self, of_input: Projection, of_hidden: Projection, reverse: bool) -> None:
        self.of_input, self.of_hidden, self.reverse = of_input, of_hidden, reverse


class Recurrent(Step):
    """Its inputs are x and then those that `given` names. `made` has each output's place among Y, Y_h and Y_c."""

    def __init__(
        self, node: Operator, matrices: Sequence[Sequence[tuple[nn.Linear, np.ndarray]]], bias: np.ndarray | None
    ) -> None:
        self.kind, self.linear_before_reset = node.op, bool(node.get("linear_before_reset"))
        self.given = tuple(key for key, position in _OPTIONAL_INPUTS.items() if node.input(position))
        self.made = tuple(position for position, name in enumerate(node.proto.output) if name)
        self.inputs = (node.input(0), *(node.input(_OPTIONAL_INPUTS[key]) for key in self.given))
        self.outputs = node.outputs
        self.directions = []
        for index, pair in enumerate(matrices):
            biases = [None, None] if bias is None else np.split(bias[index], 2)
            of_input, of_hidden = (
                Projection(*part, each, GATES[node.op]) for part, each in zip(pair, biases, strict=True)
            )
            self.directions.append(Direction(of_input, of_hidden, index == 1 or node.get("direction") == "reverse"))

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("hidden", "cell") if self.kind == "LSTM" else ("hidden",)

    def cell(self, g: Emit, direction: Direction, projected: Any, state: Sequence[Any], project: Emit) -> list[Any]:
        """The next state, from one step's `projected` input. `project` applies the hidden state's linear layer."""

        def of_input(gate: int) -> Any:
            return g("Gather", projected, direction.of_input.rows[gate], axis=1)

        def of_hidden(gate: int, outputs: Any) -> Any:
            return g("Gather", outputs, direction.of_hidden.rows[gate], axis=1)

        def gate(index: int, activation: str) -> Any:
            return g(activation, g("Add", of_input(index), of_hidden(index, recurrence)))

        recurrence = project(hidden := state[0])
        if self.kind == "RNN":
            return [gate(0, "Tanh")]
        if self.kind == "LSTM":
            cell = g("Add", g("Mul", gate(2, "Sigmoid"), state[1]), g("Mul", gate(0, "Sigmoid"), gate(3, "Tanh")))
            return [g("Mul", gate(1, "Sigmoid"), g("Tanh", cell)), cell]
        if self.linear_before_reset:
            reset = g("Mul", gate(1, "Sigmoid"), of_hidden(2, recurrence))
        else:
            reset = of_hidden(2, project(g("Mul", gate(1, "Sigmoid"), hidden)))
        candidate = g("Tanh", g("Add", of_input(2), reset))
        return [g("Add", candidate, g("Mul", gate(0, "Sigmoid"), g("Sub", hidden, candidate)))]

    def forward(self, ops: Backend, x: Tensor, *rest: Any) -> Any:
        given, xp = dict(zip(self.given, rest, strict=True)), namespace(x)
        first = self.directions[0].of_input
        if len(x.shape) != 3 or 0 in x.shape:
            raise InputError(f"{brief(first.layer.path)} takes [steps, batch, values], not shape {list(x.shape)}.")
        shape = (len(self.directions), x.shape[1], first.rows.shape[1])
        initial = [given.get(name, xp.zeros(shape, xp.float32)) for name in self.state_names]
        lengths = on_host(ops, given["lengths"]) if "lengths" in given else np.full(shape[1], len(x))
        if lengths.shape != shape[1:2] or any(each.shape != shape for each in initial):
            raise InputError(f"{brief(first.layer.path)}: its lengths or initial states do not fit {list(shape)}.")
        active = None if (lengths >= len(x)).all() else xp.asarray(np.arange(len(x))[:, None, None] < lengths[:, None])
        runs = [
            self._run(ops, direction, x, [each[index] for each in initial], active)
            for index, direction in enumerate(self.directions)
        ]
        results = [xp.stack([run[position] for run in runs], axis=int(position == 0)) for position in self.made]
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, ops: Backend, direction: Direction, x: Tensor, state: list[Tensor], active: Any) -> list[Tensor]:
        """Every step's hidden state, and then the last states. A sequence that has ended keeps its state."""
        xp, layer, seen, observed = namespace(x), direction.of_hidden.layer, [], is_observed()
        arithmetic = {"Add": xp.add, "Sub": xp.subtract, "Mul": xp.multiply}

        def g(op: str, a: Tensor, b: Any = None, axis: int = 1) -> Tensor:
            if op == "Gather":
                return a.take(xp.asarray(b), axis)
            return ops.activate(a, op.lower()) if b is None else arithmetic[op](a, b)

        def project(hidden: Tensor) -> Tensor:
            seen.extend([hidden] * observed)
            return ops.linear(hidden, layer.packed(ops))

        projected = direction.of_input.layer.forward(ops, x)
        outputs = xp.empty((len(x), *state[0].shape), xp.float32)
        with np.errstate(all="ignore"):
            for step in reversed(range(len(x))) if direction.reverse else range(len(x)):
                new = self.cell(g, direction, projected[step], state, project)
                outputs[step] = new[0] if active is None else xp.where(active[step], new[0], 0)
                state = (
                    new if active is None else [xp.where(active[step], *pair) for pair in zip(new, state, strict=True)]
                )
        if observed:  # once, as a Hessian from one step's rows would cost as much as from all
            notify_observers(ops, (layer,), xp.concatenate(seen))
        return [outputs, *state]
