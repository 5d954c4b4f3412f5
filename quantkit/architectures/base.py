"""The base class of every model: `begin`, a list of blocks, and `finish`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from quantkit import nn
from quantkit.architectures.batch import Batch, float_input, token_batch
from quantkit.architectures.tracing import interpreter
from quantkit.architectures.traits import Traits
from quantkit.backends import Backend, Tensor
from quantkit.base.errors import InputError
from quantkit.graph.ir import Graph


class UnknownArchitectureError(InputError):
    """quantkit cannot run this checkpoint, though it can still quantize its weights."""


class Architecture(nn.Module):
    """`begin`, then each of `blocks` as `block.forward(ops, x, batch)`, then `finish`.

    A language model's `finish` gives hidden states, and callers apply its `head` to the rows whose logits they need.
    """

    traits: Traits
    blocks: Sequence[nn.Module] = ()
    head: nn.Linear | None = None
    has_kv_cache = True  # whether its attention layers are `nn.Attention`, which generation gives a cache

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        """Check the caller's arrays and upload them. All data-dependent work happens here, on the host."""
        first = self.traits.inputs[0]
        if first == "input_ids":
            return token_batch(ops, inputs, self.traits)
        return Batch(ops.upload(float_input(inputs, first)))

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        return batch.values

    def finish(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        return x

    def encoded(self, ops: Backend, batch: Batch) -> Batch:
        """The batch with what every step of generation shares. An encoder-decoder runs its encoder here."""
        return batch

    def given_graph(self) -> Graph | None:
        """The graph of a model that is not traced. Its one input, "batch", is what `prepare` returns."""
        return None

    def forward(self, ops: Backend, batch: Batch) -> Tensor:
        """Run the graph that is traced from `begin`, the blocks and `finish`."""
        return interpreter(self, ops, batch).run()


def leave_to_tracing(feature: str, present: object) -> None:
    """Leave a model with a feature that its built-in family lacks to be traced, like one of an unknown family."""
    if present:
        raise UnknownArchitectureError(f"quantkit's own code for its family does not run {feature}")
