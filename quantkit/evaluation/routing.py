"""How often quantization changes the experts that a token is routed to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit import nn
from quantkit.backends import Backend, Tensor
from quantkit.data import Inputs
from quantkit.evaluation.accumulators import Mean
from quantkit.evaluation.metrics import MISTAKE_RATE, Metric
from quantkit.evaluation.runners import Runner
from quantkit.nn.experts import record_routing

_DESCRIPTION = "the share of the float model's choices of an expert, over all tokens and layers, that changed"
ROUTING_METRICS = {"routing_change": Metric(_DESCRIPTION, replace(MISTAKE_RATE, discrete=False), percent=True, worst=1)}


def has_experts(network: nn.Module) -> bool:
    return any(isinstance(module, nn.Experts) for module in network.modules())


@dataclass(frozen=True, eq=False)
class RoutingRunner(Runner):
    """Gives each output in a pair with the experts that were chosen, as int16 [tokens, layers, top_k]."""

    runner: Runner

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        with record_routing() as routing:
            outputs = self.runner.outputs(ops, batches, advance)
        chosen = (np.stack(layers, axis=1).astype(np.int16) for layers in zip(*routing.values(), strict=True))
        return list(zip(outputs, chosen, strict=True))

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        return self.runner.logits(ops, hidden)

    def release(self) -> None:
        self.runner.release()


def routing_change(batches: Sequence[Inputs], expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> Mean:
    """The mean over choices of an expert, with each text as a unit."""
    total = Mean()
    for inputs, before, after in zip(batches, expected, actual, strict=True):
        lengths = inputs.get("attention_mask", np.ones_like(inputs["input_ids"])).sum(axis=1)
        changed = (before[..., None] != after[..., None, :]).all(axis=3).sum(axis=(1, 2))
        total.merge(Mean.of(np.add.reduceat(changed, lengths.cumsum() - lengths), lengths * before[0].size))
    return total
