"""A model's inputs on its backend, and the checks on the arrays that they are made from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from quantkit import nn
from quantkit.architectures.traits import Traits
from quantkit.backends import Backend, Cache, Sequences, Tensor
from quantkit.backends.checks import check_indices
from quantkit.base.errors import InputError
from quantkit.nn.attention import token_mask
from quantkit.nn.module import real_array


@dataclass(frozen=True, eq=False)
class Batch:
    """A model's inputs on its backend. Tokens are packed as [tokens], with no padding."""

    values: Tensor  # token ids, or the model's first input as it was given
    sequences: Sequences | None = None
    token_types: Tensor | None = None
    mask: np.ndarray | None = None  # on the host: where the tokens, or frames, lie in the padded [batch, length]
    caches: Mapping[nn.Module, Cache] = field(default_factory=dict)
    positions: Tensor | None = None  # position ids, in the rare batch where they differ from `sequences`'
    source: Batch | None = None  # what an encoder-decoder's encoder reads. The fields above are then its decoder's
    memory: tuple[Tensor, ...] = ()  # while it generates: the keys and the values of each cross-attention, in turn
    is_prefill: bool = False  # if so, the graph gives each sequence's last row alone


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
    positions = None
    if traits.padding_position is not None:
        padding_id, row = traits.padding_position
        if (padding := (ids == padding_id) & mask).any():
            positions = ops.upload(np.where(padding, row, np.cumsum(mask & ~padding, axis=1) - 1)[mask])
    return Batch(ops.upload(ids[mask]), Sequences.of(ops, lengths), types, mask, positions=positions)
