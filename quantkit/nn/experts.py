"""The gated MLP, and the sparse mixture of such experts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from quantkit.backends import Backend, Packed, Tensor
from quantkit.backends.protocol import decoding_kernels
from quantkit.backends.specs import ExpertsSpec
from quantkit.graph import primitives
from quantkit.graph.gradients.tape import active_tape, recorded
from quantkit.graph.observers import is_observed
from quantkit.graph.tracer import Tracer
from quantkit.nn.linear import Fused, Linear
from quantkit.nn.module import Module

Routing = dict["Experts", list[np.ndarray]]  # for each layer and each of its runs, the experts of [tokens, top_k]

_routing: ContextVar[Routing | None] = ContextVar("routing", default=None)
_router_logits: ContextVar[Callable[[np.ndarray], np.ndarray]] = ContextVar("router_logits", default=np.asarray)


@contextmanager
def record_routing() -> Iterator[Routing]:
    routing: Routing = defaultdict(list)
    token = _routing.set(routing)
    try:
        yield routing
    finally:
        _routing.reset(token)


@contextmanager
def routing_by(change: Callable[[np.ndarray], np.ndarray]) -> Iterator[None]:
    """Route by `change` of each router's logits, which may note them or put another run's in their place."""
    token = _router_logits.set(change)
    try:
        yield
    finally:
        _router_logits.reset(token)


class GatedMlp(Module):
    """down(activation(gate(x)) * up(x)), as in SwiGLU."""

    def __init__(self, gate_up: Fused, down: Linear, activation: str | None) -> None:
        self.gate_up, self.down, self.activation = gate_up, down, activation

    def combine(self, ops: Backend, projected: Tensor) -> Tensor:
        """The input of `down`, from the output of `gate_up`. A gated `Fused` has already combined its two halves."""
        return projected

    def pack(self, ops: Backend) -> Packed:
        """The weights of its two matmuls, or None if it does more than those."""
        is_plain = type(self.gate_up) is Fused and self.gate_up.is_stacked and type(self.down) is Linear
        return (self.gate_up.packed(ops), self.down.packed(ops)) if is_plain else None

    def forward(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        hidden = self.combine(ops, self.gate_up.forward(ops, x, self.activation))
        return self.down.forward(ops, hidden, residual=residual)


class Experts(Module):
    """Sends each token to the `top_k` experts with the largest router logits, and sums their weighted outputs.

    The weights are a softmax over the chosen logits if `normalize`, and otherwise over all. `scales` has a further
    factor for each expert. Only the experts that get a token are read and packed, until decoding packs them all.
    """

    min_observed = 0  # observers see at least this many tokens at each expert: its own, then the nearest misses

    def __init__(
        self, mlps: Sequence[GatedMlp], top_k: int, normalize: bool = True, scales: np.ndarray | None = None
    ) -> None:
        self.mlps, self.top_k, self.normalize, self.scales = tuple(mlps), top_k, normalize, scales

    def pack(self, ops: Backend) -> Packed:
        """All the experts, as one operation for decoding. None if the backend has no such operation for them."""
        layers = (layer for mlp in self.mlps for layer in (mlp.gate_up.layers[0], mlp.down))
        if (kernels := decoding_kernels(ops)) is None or any(layer.fake_quantize for layer in layers):
            return None
        if not all(mlp.gate_up.gated and mlp.packed(ops) for mlp in self.mlps):
            return None
        gate_ups, downs = zip(*(mlp.packed(ops) for mlp in self.mlps), strict=True)
        scales = np.ones(len(downs)) if self.scales is None else self.scales
        return kernels.pack_experts(
            ExpertsSpec(gate_ups, downs, self.mlps[0].activation, self.top_k, self.normalize, scales)
        )

    def forward(self, ops: Backend, x: Tensor, logits: Tensor) -> Tensor:
        if isinstance(ops, Tracer):  # the work depends on the logits' values
            return ops.add_node("experts", [x.shape], {"experts": self, "x": x, "logits": logits})[0]
        watched = (
            is_observed() or active_tape.get() or _routing.get() is not None or _router_logits.get() is not np.asarray
        )
        if not watched and self.is_packed(ops) and (packed := self.packed(ops)) and (kernels := decoding_kernels(ops)):
            return kernels.experts(x, logits, packed)
        scores = _router_logits.get()(ops.download(logits))
        chosen = np.sort(np.argsort(-scores, axis=1, kind="stable")[:, : self.top_k], axis=1)
        if (routing := _routing.get()) is not None:
            routing[self].append(chosen)
        if self.min_observed and is_observed():
            self._run_on_near_misses(ops, x, scores, chosen)
        order, counts = np.argsort(chosen, axis=None, kind="stable"), np.bincount(chosen.ravel())
        mlps = [self.mlps[index] for index in np.flatnonzero(counts)]
        y = _run_grouped(ops, x, mlps, np.concatenate([[0], counts[counts > 0].cumsum()]), order // self.top_k)
        places = np.argsort(order).reshape(chosen.shape)
        return ops.sum_rows(y, ops.upload(places), self._weights(ops, logits, scores, chosen))

    @np.errstate(all="ignore")
    def _weights(self, ops: Backend, logits: Tensor, scores: np.ndarray, chosen: np.ndarray) -> Tensor:
        exponentials = np.exp(scores.astype(np.float64) - scores.max(axis=1, keepdims=True))
        own = np.take_along_axis(exponentials, chosen, axis=1)
        totals = (own if self.normalize else exponentials).sum(axis=1, keepdims=True)
        weights = own / totals if self.scales is None else own / totals * self.scales[chosen]

        def gradient(dweights: Tensor) -> list[Tensor]:
            products, spread, counts = ops.download(dweights) * weights, np.zeros_like(scores), np.zeros_like(scores)
            np.put_along_axis(spread, chosen, products, axis=1)
            np.put_along_axis(counts, chosen, 1, axis=1)
            shares = exponentials / totals * (counts if self.normalize else 1)
            return [ops.upload(spread - shares * products.sum(axis=1, keepdims=True))]

        return recorded(ops.upload(weights), [logits], gradient)

    @np.errstate(all="ignore")
    def _run_on_near_misses(self, ops: Backend, x: Tensor, scores: np.ndarray, chosen: np.ndarray) -> None:
        margins = np.take_along_axis(scores, chosen, axis=1).min(axis=1, keepdims=True) - scores
        np.put_along_axis(margins, chosen, np.inf, axis=1)
        counts = np.bincount(chosen.ravel(), minlength=len(self.mlps))
        for mlp, count, own in zip(self.mlps, counts, margins.T, strict=True):
            if (missing := min(self.min_observed, len(scores)) - count) > 0:
                mlp.forward(ops, ops.take_rows(x, ops.upload(np.argsort(own, kind="stable")[:missing])))


def _run_grouped(ops: Backend, x: Tensor, mlps: list[GatedMlp], offsets: np.ndarray, rows: np.ndarray) -> Tensor:
    """Each MLP's outputs for its `rows` of x. Observers need to see each layer run by itself."""
    packed: list[Any] = [None] if is_observed() else [mlp.packed(ops) for mlp in mlps]
    first, second = mlps[0].gate_up.layers[0], mlps[0].down
    roundings = {(mlp.gate_up.layers[0].fake_quantize, mlp.down.fake_quantize) for mlp in mlps}
    if any(pair is None for pair in packed) or len(roundings) > 1:
        inputs = (ops.take_rows(x, ops.upload(own)) for own in np.split(rows, offsets[1:-1]))
        return primitives.concatenate(ops, [mlp.forward(ops, own) for mlp, own in zip(mlps, inputs, strict=True)], 0)
    gate_ups, downs = zip(*packed, strict=True)
    projected = ops.grouped_linear(first.rounded(ops, x), gate_ups, offsets, ops.upload(rows), mlps[0].activation)
    hidden = second.rounded(ops, mlps[0].combine(ops, projected))
    return ops.grouped_linear(hidden, downs, offsets, ops.upload(np.arange(len(rows))))


def active_shares(module: Module) -> dict[Module, float]:
    """For each layer of an expert under `module`, the share of the tokens that it gets on average."""
    layers = (each for each in module.modules() if isinstance(each, Experts))
    return {part: each.top_k / len(each.mlps) for each in layers for part in each.modules()}
