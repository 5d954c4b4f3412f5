"""The tape: each operation that ran, with the rule that takes its output's gradient to its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from quantkit.backends import Tensor
from quantkit.quant.arrays import namespace

Rule = Callable[[Tensor], Sequence[Tensor | None]]  # from the output's gradient to one for each input


class LayerGradient(NamedTuple):
    """One run of a weighted layer, or of several that are fused."""

    paths: tuple[str, ...]
    run: int  # how often these layers had run before
    x: Tensor
    dy: Tensor  # before the activation function. Fused layers lie side by side


@dataclass(eq=False)
class Tape:
    """Tensors are known by their identity, and the tape keeps them alive."""

    layers: list[LayerGradient] = field(default_factory=list)  # filled by `backward`, the last layer first
    norms: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # likewise: each GroupNorm's dweight and dbias
    _entries: list[tuple[Tensor, Sequence[Any], Rule]] = field(default_factory=list)
    _watched: dict[int, Tensor] = field(default_factory=dict)
    _runs: dict[tuple[str, ...], int] = field(default_factory=dict)

    def watch(self, *tensors: Tensor) -> None:
        self._watched |= {id(tensor): tensor for tensor in tensors if tensor.dtype == np.float32}

    def needs(self, tensor: Any) -> bool:
        """Whether it was computed from a watched tensor, or from a weighted layer's output."""
        return id(tensor) in self._watched

    def record(self, y: Tensor, inputs: Sequence[Any], rule: Rule) -> Tensor:
        if any(map(self.needs, inputs)) and not any(y is x for x in inputs):
            self.watch(y)
            self._entries.append((y, inputs, rule))
        return y

    def record_layer(
        self, y: Tensor, paths: tuple[str, ...], x: Tensor, residual: Tensor, rule: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`y` is a weighted layer's output plus `residual`, and `rule` gives the gradient of `x`."""
        run = self._runs[paths] = self._runs.get(paths, -1) + 1

        def with_note(dy: Tensor) -> list[Tensor | None]:
            self.layers.append(LayerGradient(paths, run, x, dy))
            return [rule(dy) if self.needs(x) else None, dy]

        self.watch(y)
        self._entries.append((y, (x, residual), with_note))
        return y

    @np.errstate(all="ignore")
    def backward(self, outputs: Iterable[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `inputs`, given pairs of an output and its gradient. One that is not reached gets zeros."""
        found: dict[int, Tensor] = {}

        def add(pairs: Iterable[tuple[Any, Tensor | None]]) -> None:
            for x, dx in pairs:
                if dx is not None and self.needs(x):
                    total = found[id(x)] + dx if id(x) in found else dx
                    found[id(x)] = namespace(x).ascontiguousarray(total, np.float32).reshape(x.shape)

        self.layers, self.norms = [], []
        add(outputs)
        for y, arguments, rule in reversed(self._entries):
            if id(y) in found:
                add(zip(arguments, rule(found.pop(id(y))), strict=False))
        return [found[id(x)] if id(x) in found else namespace(x).zeros(x.shape, x.dtype) for x in inputs]


active_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


def recorded(y: Tensor, inputs: Sequence[Any], rule: Rule) -> Tensor:
    """`y`, which is noted on the tape if one is being kept. This is for results that no backend computed."""
    tape = active_tape.get()
    return y if tape is None else tape.record(y, inputs, rule)
