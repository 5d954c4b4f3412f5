"""Finding, from what a stage really runs, the inputs whose every channel an earlier layer could scale for free."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from quantkit.backends import Backend, Tensor
from quantkit.backends.specs import LinearSpec, NormSpec


@dataclass(frozen=True, eq=False)
class _Layer:
    spec: Any
    packed: Any


@dataclass(frozen=True, eq=False)
class _Step:
    operation: str
    spec: Any
    activation: str | None
    inputs: list[Tensor]
    output: Tensor


@dataclass(frozen=True, eq=False)
class Producer:
    """The layer that makes an input: a norm, or else a linear layer with one row for each of the input's channels."""

    weight: str
    norm: NormSpec | None = None


def _flat(arguments: Any) -> Iterator[Any]:
    for argument in arguments:
        yield from _flat(argument) if isinstance(argument, list | tuple) else (argument,)


class Tracer:
    """A backend that hands every operation on to another, and notes what went in and what came out."""

    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._steps: list[_Step] = []  # they keep every tensor alive, so that no id is used twice

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._ops, name)
        if name.startswith("pack_"):
            return lambda spec: _Layer(spec, member(spec))
        return self._noting(name, member) if callable(member) else member

    def _noting(self, name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **named: Any) -> Any:
            given = list(_flat((*arguments, *named.values())))
            output = operation(*(item.packed if isinstance(item, _Layer) else item for item in arguments), **named)
            spec = next((item.spec for item in given if isinstance(item, _Layer)), None)
            activation = next((item for item in given if isinstance(item, str)), None)
            self._steps.append(
                _Step(name, spec, activation, [item for item in given if hasattr(item, "shape")], output)
            )
            return output

        return run

    def producers(self, result: Tensor, head: str | None) -> dict[tuple[str, ...], Producer]:
        """By the weights of the one product that reads what each makes. `result` goes to `head` or the next stage."""
        readers = Counter(id(tensor) for step in self._steps for tensor in step.inputs)
        readers[id(result)] += 1
        makers = {id(step.output): step for step in self._steps}
        runs = Counter(id(step.spec) for step in self._steps)

        def sole_maker(tensor: Tensor) -> _Step | None:
            maker = makers.get(id(tensor)) if readers[id(tensor)] == 1 else None
            if maker and maker.operation == "reshape" and maker.inputs[0].shape[-1] == tensor.shape[-1]:
                return sole_maker(maker.inputs[0])
            return maker if maker and runs[id(maker.spec)] == 1 else None

        products = (step for step in self._steps if step.operation == "linear" and runs[id(step.spec)] == 1)
        inputs = {step.spec.paths: step.inputs[0] for step in products} | ({(head,): result} if head else {})
        made = {paths: maker for paths, tensor in inputs.items() if (maker := sole_maker(tensor))}
        return {paths: producer for paths, maker in made.items() if (producer := _producer(maker))}


def _producer(step: _Step) -> Producer | None:
    spec = step.spec
    if isinstance(spec, NormSpec):
        return Producer(spec.path, spec) if spec.weight is not None and spec.kind != "l2" else None
    if not isinstance(spec, LinearSpec) or len(step.inputs) > 1:  # a residual would not be scaled
        return None
    if spec.gated:
        return Producer(spec.paths[1]) if len(spec.paths) == 2 else None
    return Producer(spec.paths[0]) if len(spec.paths) == 1 and step.activation in (None, "relu") else None
