"""Norms over the last axis."""

from __future__ import annotations

from typing import Any

from quantkit.backends import Backend, Packed, Tensor
from quantkit.backends.specs import NormSpec
from quantkit.nn.module import Module, float_vector


class LayerNorm(Module):
    kind = "layer"

    def __init__(self, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, path: str = "") -> None:
        self.weight, self.bias, self.eps, self.path = float_vector(weight), float_vector(bias), eps, path
        self.spec()

    def spec(self) -> NormSpec:
        return NormSpec(self.kind, self.weight, self.bias, self.eps, path=self.path)

    def pack(self, ops: Backend) -> Packed:
        return ops.pack_norm(self.spec())

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.norm(x, self.packed(ops))


class RMSNorm(LayerNorm):
    kind = "rms"

    def __init__(self, weight: Any = None, eps: float = 1e-6, *, path: str = "") -> None:
        super().__init__(weight, None, eps, path=path)
