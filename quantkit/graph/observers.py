"""Observers: callbacks that see the input of each linear and convolution layer, as calibration needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from quantkit.backends import Backend, Tensor
from quantkit.graph.tracer import Tracer

Observer = Callable[[tuple[Any, ...], Tensor], None]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())
Residual = tuple[Tensor, float]  # a residual stream, and the factor on the output that is added to it
_residual: ContextVar[Residual | None] = ContextVar("residual", default=None)


@contextmanager
def observe(observer: Observer) -> Iterator[None]:
    """Call `observer(layers, x)` with each input of a linear or convolution layer, before it is quantized.

    Layers that share an input come together. `x` is the backend's tensor, with the input channels on its last axis,
    before SmoothQuant's scales or a rotation are applied.
    """
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


def observed_residual() -> Residual | None:
    """Within an observer: the residual stream that the layer adds to, where the graph shows one."""
    return _residual.get()


def is_observed() -> bool:
    return bool(_observers.get())


def notify_observers(ops: Backend, layers: tuple[Any, ...], x: Tensor, residual: Residual | None = None) -> None:
    """`x` is about to be the input of `layers`. While tracing, this is noted in the graph."""
    if isinstance(ops, Tracer):
        ops.observe_next(layers, x)
        return
    token = _residual.set(residual)
    try:
        for observer in _observers.get():
            observer(layers, x)
    finally:
        _residual.reset(token)
