"""The shape that every model has, so that it can run whole, one block at a time, or on a backend that records it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from quantkit import nn
from quantkit.architectures.traits import Traits
from quantkit.backends import Backend, Cache, Sequences, Tensor
from quantkit.backends.checks import check_indices
from quantkit.base.errors import InputError


@dataclass(frozen=True, eq=False)
class Batch:
    """A model's inputs on its backend. Tokens lie in one run, [tokens], with their padding left out."""

    values: Tensor  # token ids, or the model's first input as it was given
    sequences: Sequences | None = None
    token_types: Tensor | None = None
    mask: np.ndarray | None = None  # on the host: where the tokens, or frames, lie in the padded [batch, length]
    caches: Mapping[nn.Attention, Cache] = field(default_factory=dict)


class Architecture(nn.Module):
    """`begin`, then each of `blocks` as `block.forward(ops, x, batch)`, then `finish`.

    A language model's `finish` gives hidden states, and its `head` is applied by whoever wants logits, to as many rows
    at a time as they like.
    """

    traits: Traits
    blocks: Sequence[nn.Module] = ()
    head: nn.Linear | None = None

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        """Check the caller's arrays and upload them. All that depends on their values happens here, on the host."""
        first = self.traits.inputs[0]
        if first == "input_ids":
            return token_batch(ops, inputs, self.traits)
        return Batch(ops.upload(inputs[first].astype(np.float32, copy=False)))

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        return batch.values

    def finish(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        return x

    def forward(self, ops: Backend, batch: Batch) -> Tensor:
        x = self.begin(ops, batch)
        for block in self.blocks:
            x = block.forward(ops, x, batch)
        return self.finish(ops, x, batch)


def token_batch(ops: Backend, inputs: Mapping[str, np.ndarray], traits: Traits) -> Batch:
    """A token's position is its index among the unmasked ones, so padding may lie on either side."""
    ids = inputs["input_ids"]
    if ids.ndim != 2 or ids.size == 0:
        raise InputError(f"input_ids must be [batch, tokens] and not empty, not shape {list(ids.shape)}.")
    for name, array in inputs.items():
        if array.shape != ids.shape or (array.dtype.kind not in "iu" and name != "attention_mask"):
            raise InputError(
                f"{name} must be integers of shape {list(ids.shape)}, not {array.dtype} {list(array.shape)}."
            )
    given = inputs.get("attention_mask", np.ones(ids.shape, bool))
    mask = given == 1
    lengths = mask.sum(axis=1)
    if not (mask | (given == 0)).all() or lengths.min() == 0:
        raise InputError("attention_mask must hold ones and zeros, and at least one 1 in each row.")
    if traits.max_tokens is not None and lengths.max() > traits.max_tokens:
        raise InputError(f"{lengths.max():,} tokens are more than this model's {traits.max_tokens:,} positions.")
    if traits.vocabulary is not None:
        check_indices(ids[mask], traits.vocabulary, "Token id")
    types = None
    if "token_type_ids" in traits.inputs:
        types = ops.upload(inputs.get("token_type_ids", np.zeros_like(ids))[mask])
    return Batch(ops.upload(ids[mask]), Sequences.of(ops, lengths), types, mask)
