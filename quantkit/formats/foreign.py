"""A model that another tool quantized, as `eval` measures it.

Weights in one of quantkit's schemes run on its int8 kernels. All others are dequantized to float32, and their
activations are fake-quantized as their own runtime quantizes them, which gives the same matmul results.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from quantkit import nn
from quantkit.architectures import Architecture
from quantkit.backends import Backend, Packed, Tensor
from quantkit.backends.reference.matmul import quantize_inputs
from quantkit.checkpoint.streaming import CHUNK_ELEMENTS
from quantkit.evaluation.runners import Runner
from quantkit.graph import primitives
from quantkit.quant import InputPlan, Scheme
from quantkit.quant.arrays import Shape


@dataclass(frozen=True, eq=False)
class ForeignModel:
    name: str
    nbytes: int
    arithmetic: str  # how its matmuls run, for the report
    network: Architecture | None = None
    runner: Runner | None = None  # in place of a network, where another engine runs it
    source_hash: str | None = None  # of the float model, where quantkit wrote the file


@dataclass(frozen=True)
class FakeQuantize:
    """Quantizes each `block` of a token's activations to int8 under `plan`, and dequantizes it."""

    plan: InputPlan
    block: int

    @np.errstate(all="ignore")
    def __call__(self, x: np.ndarray) -> np.ndarray:
        padded = np.pad(x, ((0, 0), (0, -x.shape[1] % self.block)))
        codes, scales = quantize_inputs(padded.reshape(-1, self.block), self.plan)
        return np.ascontiguousarray((codes * scales).reshape(padded.shape)[:, : x.shape[1]])


@dataclass(frozen=True, eq=False)
class DequantizedWeight:
    """A `WeightSource` that dequantizes another format's weight to float32 as it loads."""

    shape: Shape
    fake_quantize: FakeQuantize | None

    scheme: ClassVar[Scheme | None] = None
    plan: ClassVar[InputPlan] = InputPlan()

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    def load(self, mapped: bool = False) -> np.ndarray:
        raise NotImplementedError


def row_spans(shape: Shape, multiple: int = 1) -> Iterable[slice]:
    """The rows to dequantize at a time, as dequantizing takes several times the result's memory."""
    step = max(CHUNK_ELEMENTS // shape[-1] // multiple, 1) * multiple
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


class _FakeQuantizedLinear(nn.Linear):
    source: DequantizedWeight

    def forward(self, ops: Backend, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        assert self.source.fake_quantize is not None
        rows = ops.download(x).reshape(-1, x.shape[-1])
        return super().forward(ops, ops.upload(self.source.fake_quantize(rows).reshape(x.shape)), activation, residual)


class _Unfused(nn.Fused):
    """Fused layers that run as separate matmuls, because each quantizes the input differently."""

    def pack(self, ops: Backend) -> Packed | None:
        return None

    def forward(self, ops: Backend, x: Tensor, activation: str | None = None) -> Tensor:
        if self.gated and len(self.layers) == 1:
            gate, up = primitives.split(ops, self.layers[0].forward(ops, x), [self.outputs] * 2)
            return ops.multiply(ops.activate(gate, activation) if activation else gate, up)
        if self.gated:
            return ops.multiply(self.layers[0].forward(ops, x, activation), self.layers[1].forward(ops, x))
        return ops.concat([layer.forward(ops, x, activation) for layer in self.layers])


def with_fake_quantized_inputs(network: Architecture) -> Architecture:
    """A copy of the network that fake-quantizes the input of each dequantized matrix."""

    def change(module: nn.Module) -> nn.Module:
        if (
            isinstance(module, nn.Linear)
            and isinstance(module.source, DequantizedWeight)
            and module.source.fake_quantize
        ):
            layer = _FakeQuantizedLinear(module.source, module.bias, input_axis=module.input_axis, path=module.path)
            return layer.copy_with(softcap=module.softcap)
        if isinstance(module, nn.Fused) and any(isinstance(layer, _FakeQuantizedLinear) for layer in module.layers):
            return _Unfused(module.layers, module.gated)
        return module

    return network.replace(change)


def describe_arithmetic(kinds: Iterable[tuple[str, str]]) -> str:
    """Count matrices by their type and how they run, as in "30 Q4_K and 2 Q6_K matrices dequantized to float32"."""
    by_kernel: dict[str, list[str]] = {}
    for (kind, kernel), count in Counter(kinds).most_common():
        by_kernel.setdefault(kernel, []).append(f"{count} {kind}")
    return "; ".join(f"{' and '.join(parts)} matrices {kernel}" for kernel, parts in by_kernel.items())
