"""Attention, the gated delta net, and the base class of modules that run over sequences of tokens."""

from __future__ import annotations

from typing import Any

import numpy as np

from quantkit.backends import Backend, Cache, Packed, Sequences, Tensor, get_backend
from quantkit.backends.specs import AttentionSpec, DeltaNetSpec
from quantkit.base.errors import InputError
from quantkit.nn.module import Layer, Module, real_array


class SequenceModule(Module):
    """A module that is called with [batch, tokens, width]. Its `forward` takes unpadded [tokens, width] instead."""

    def __call__(
        self, x: Any, attention_mask: Any = None, *, backend: str | Backend = "auto", threads: int | None = None
    ) -> np.ndarray:
        """`attention_mask` is 1 for a token and 0 for padding, whose rows come out as zeros."""
        return self.apply(get_backend(backend, threads), real_array(x), attention_mask)

    def apply(self, ops: Backend, x: np.ndarray, attention_mask: Any = None) -> np.ndarray:
        if x.ndim != 3 or x.size == 0:
            raise InputError(f"{type(self).__name__} takes [batch, tokens, width], not shape {list(x.shape)}.")
        mask = token_mask(attention_mask, x.shape[:2])
        tokens = ops.upload(x[mask].astype(np.float32, copy=False))
        rows = ops.download(self.forward(ops, tokens, Sequences.of(ops, mask.sum(axis=1))))
        padded = np.zeros((*mask.shape, rows.shape[1]), np.float32)
        padded[mask] = rows
        return padded


def token_mask(attention_mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Validate an attention mask of [batch, length], and return it as booleans."""
    given = np.ones(shape, bool) if attention_mask is None else real_array(attention_mask)
    if given.shape != shape:
        raise InputError(f"attention_mask must be of shape {list(shape)}, not {list(given.shape)}.")
    mask = given == 1
    if not (mask | (given == 0)).all() or not mask.any(axis=1).all():
        raise InputError("attention_mask must hold ones and zeros, and at least one 1 in each row.")
    return mask


class Attention(SequenceModule, Layer):
    """Scaled dot-product attention over packed q, k and v, as a `Fused` projection returns them."""

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    def output_shape(self, shape: Any) -> Any:
        return self.spec.output_shape(shape)

    def pack(self, ops: Backend) -> Packed:
        return ops.pack_attention(self.spec)

    def new_cache(self, ops: Backend, sequences: int, capacity: int) -> Cache:
        return ops.new_cache(self.packed(ops), sequences, capacity)

    def forward(self, ops: Backend, qkv: Tensor, sequences: Sequences, cache: Cache | None = None) -> Tensor:
        return ops.attention(qkv, self.packed(ops), sequences, cache)


class DeltaNet(Layer):
    """The gated delta net, a linear attention whose cache is a state of fixed size."""

    def __init__(self, spec: DeltaNetSpec) -> None:
        self.spec = spec

    def output_shape(self, shape: Any) -> Any:
        return self.spec.output_shape(shape)

    def pack(self, ops: Backend) -> Packed:
        return ops.pack_delta_net(self.spec)

    def new_cache(self, ops: Backend, sequences: int, capacity: int) -> Cache:
        return ops.upload(np.zeros((sequences, self.spec.state_size), np.float32))

    def forward(self, ops: Backend, x: Tensor, gates: Tensor, sequences: Sequences, cache: Cache = None) -> Tensor:
        return ops.delta_net(x, gates, self.packed(ops), sequences, cache)
