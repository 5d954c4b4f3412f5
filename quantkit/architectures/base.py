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
from quantkit.nn.attention import token_mask
from quantkit.nn.module import real_array


class UnknownArchitectureError(InputError):
    """The weights may be sound, but quantkit cannot run them. They can still be quantized."""


@dataclass(frozen=True, eq=False)
class Batch:
    """A model's inputs on its backend. Tokens lie in one run, [tokens], with their padding left out."""

    values: Tensor  # token ids, or the model's first input as it was given
    sequences: Sequences | None = None
    token_types: Tensor | None = None
    mask: np.ndarray | None = None  # on the host: where the tokens, or frames, lie in the padded [batch, length]
    caches: Mapping[nn.Attention, Cache] = field(default_factory=dict)
    positions: Tensor | None = None  # where a position table is read, in the rare batch where `sequences` does not say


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
        return Batch(ops.upload(float_input(inputs, first)))

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        return batch.values

    def finish(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        return x

    def forward(self, ops: Backend, batch: Batch) -> Tensor:
        x = self.begin(ops, batch)
        for block in self.blocks:
            x = block.forward(ops, x, batch)
        return self.finish(ops, x, batch)


def float_input(inputs: Mapping[str, np.ndarray], name: str, axes: tuple[str, ...] | None = None) -> np.ndarray:
    values = real_array(inputs[name])
    if values.size == 0 or values.ndim == 0 or (axes and values.ndim != len(axes)):
        form = ", ".join(axes or ("batch", "..."))
        raise InputError(f"{name} must be [{form}] and not empty, not shape {list(values.shape)}.")
    return values.astype(np.float32, copy=False)


def image_batch(ops: Backend, inputs: Mapping[str, np.ndarray], channels: int) -> Batch:
    pixels = float_input(inputs, "pixel_values", ("batch", "channels", "height", "width"))
    if pixels.shape[1] != channels:
        raise InputError(f"pixel_values must be [batch, {channels}, height, width], not shape {list(pixels.shape)}.")
    return Batch(ops.upload(pixels))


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
    mask = token_mask(inputs.get("attention_mask"), ids.shape)
    lengths = mask.sum(axis=1)
    if traits.max_tokens is not None and lengths.max() > traits.max_tokens:
        raise InputError(f"{lengths.max():,} tokens are more than this model's {traits.max_tokens:,} positions.")
    if traits.vocabulary is not None:
        check_indices(ids[mask], traits.vocabulary, "Token id")
    types = None
    if "token_type_ids" in traits.inputs:
        types = ops.upload(inputs.get("token_type_ids", np.zeros_like(ids))[mask])
    return Batch(ops.upload(ids[mask]), Sequences.of(ops, lengths), types, mask)
