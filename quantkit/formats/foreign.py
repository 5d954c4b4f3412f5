"""A model that another tool quantized, as `eval` measures it.

Weights in one of quantkit's schemes run on its int8 kernels. All others are dequantized to float32, and their
activations are fake-quantized as their own runtime quantizes them, which gives the same matmul results.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from quantkit.architectures import Architecture
from quantkit.checkpoint.stored import StoredTensor
from quantkit.checkpoint.streaming import CHUNK_ELEMENTS
from quantkit.evaluation.runners import Runner
from quantkit.quant import InputPlan, QTensor, Scheme
from quantkit.quant.arrays import Shape
from quantkit.quant.fake_quantize import FakeQuantize
from quantkit.quant.sources import WeightSource


@dataclass(frozen=True, eq=False)
class ForeignModel:
    name: str
    nbytes: int
    arithmetic: str  # how its matmuls run, for the report
    network: Architecture | None = None
    runner: Runner | None = None  # in place of a network, where another engine runs it
    source_hash: str | None = None  # of the float model, where quantkit wrote the file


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


@dataclass(frozen=True, eq=False)
class RegroupedWeight(DequantizedWeight):
    """Integers that run dequantized, as their groups are not the inputs' or are not consecutive columns."""

    codes: WeightSource
    groups: np.ndarray | None  # each column's group, where they are not consecutive

    def load(self, mapped: bool = False) -> np.ndarray:
        weight = self.codes.load()
        assert isinstance(weight, QTensor)
        if self.groups is None:
            return weight.dequantize()
        points = 0 if weight.zero_points is None else weight.zero_points[:, self.groups]
        return (weight.codes.astype(np.float32) - points) * weight.scales[:, self.groups]


@dataclass(eq=False)
class QuantizedTensors:
    """A checkpoint's tensors, in which each quantized layer's parts are replaced by one weight."""

    tensors: dict[str, Any]
    kinds: list[tuple[str, str]] = field(default_factory=list)  # as `describe_arithmetic` takes them

    def take(self, module: str, parts: Iterable[str]) -> dict[str, StoredTensor]:
        return {part: self.tensors.pop(f"{module}.{part}") for part in parts if f"{module}.{part}" in self.tensors}

    def add(self, module: str, source: WeightSource, kind: str, kernel: str) -> None:
        self.tensors[f"{module}.weight"] = source
        self.kinds.append((kind, kernel))


def row_spans(shape: Shape, multiple: int = 1) -> Iterable[slice]:
    """The rows to dequantize at a time, as dequantizing takes several times the result's memory."""
    step = max(CHUNK_ELEMENTS // shape[-1] // multiple, 1) * multiple
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def describe_arithmetic(kinds: Iterable[tuple[str, str]]) -> str:
    """Count matrices by their type and how they run, as in "30 Q4_K and 2 Q6_K matrices dequantized to float32"."""
    by_kernel: dict[str, list[str]] = {}
    for (kind, kernel), count in Counter(kinds).most_common():
        by_kernel.setdefault(kernel, []).append(f"{count} {kind}")
    return "; ".join(f"{' and '.join(parts)} matrices {kernel}" for kernel, parts in by_kernel.items())
