"""Runs each context once, and then every continuation of it from its KV cache, one stage of the model at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.tracing import interpreter
from quantkit.backends import Backend, Cache, Sequences
from quantkit.graph.interpreter import State

_FILLER = np.zeros(1, np.int64)  # for a context that has no continuation in a round, as no sequence may be empty


class Continuations:
    """Round n holds the n-th continuation of each context, and overwrites the positions of the round before it."""

    def __init__(
        self,
        network: Architecture,
        ops: Backend,
        contexts: Sequence[np.ndarray],
        endings: Sequence[Sequence[np.ndarray]],
    ) -> None:
        self._network, self._ops, self._endings = network, ops, endings
        lengths = [len(context) for context in contexts]
        fed = [[ending[:-1] for ending in each if len(ending) > 1] for each in endings]  # a last token predicts nothing
        rounds = [[each[n] if n < len(each) else _FILLER for each in fed] for n in range(max(map(len, fed)))]
        self._texts = [contexts, *rounds]
        self._capacity = max(length + max(map(len, each)) for length, each in zip(lengths, endings, strict=True))
        self._batches = [self._batch(contexts, None), *(self._batch(texts, lengths) for texts in rounds)]
        self._states: list[State] = [()] * len(self._batches)
        self._no_caches: dict[nn.Module, Cache] = dict.fromkeys(_cached_layers(network))

    def _batch(self, texts: Sequence[np.ndarray], starts: list[int] | None) -> Batch:
        ops = self._ops
        return Batch(ops.upload(np.concatenate(texts)), Sequences.of(ops, [len(text) for text in texts], starts))

    def run_stage(self, stage: int) -> None:
        """Only this stage's caches exist. A delta net's state cannot be wound back, so each round gets a copy."""
        ops, blocks = self._ops, self._network.blocks
        layers = _cached_layers(blocks[stage - 1]) if 0 < stage <= len(blocks) else []
        caches = {layer: layer.new_cache(ops, len(self._endings), self._capacity) for layer in layers}
        for index, batch in enumerate(self._batches):
            own: dict[nn.Module, Cache] = {
                layer: ops.upload(ops.download(cache).copy()) if index and isinstance(layer, nn.DeltaNet) else cache
                for layer, cache in caches.items()
            }
            run = interpreter(self._network, ops, replace(batch, caches={**self._no_caches, **own}), by_stage=True)
            self._states[index] = run.run_stage(stage, self._states[index])

    def hidden_states(self) -> np.ndarray:
        """After the last stage: the row that predicts each token of each continuation, in their order."""
        contexts, *rounds = (
            np.split(self._ops.download(state[0]), np.cumsum([len(text) for text in texts])[:-1])
            for state, texts in zip(self._states, self._texts, strict=True)
        )
        rows = []
        for index, endings in enumerate(self._endings):
            own = (each[index] for each in rounds)
            for ending in endings:
                rows += [contexts[index][-1:], next(own)] if len(ending) > 1 else [contexts[index][-1:]]
        return np.concatenate(rows)


def _cached_layers(module: nn.Module) -> list[nn.Attention | nn.DeltaNet]:
    return [each for each in module.modules() if isinstance(each, nn.Attention | nn.DeltaNet)]
