"""Attention, between the projections."""

from __future__ import annotations

from quantkit.backends import Backend, Cache, Packed, Sequences, Tensor
from quantkit.backends.specs import AttentionSpec
from quantkit.nn.module import Module


class Attention(Module):
    """Takes each token's queries, keys and values side by side, as one `Fused` product gives them."""

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    def pack(self, ops: Backend) -> Packed:
        return ops.pack_attention(self.spec)

    def forward(self, ops: Backend, qkv: Tensor, sequences: Sequences, cache: Cache | None = None) -> Tensor:
        return ops.attention(qkv, self.packed(ops), sequences, cache)
