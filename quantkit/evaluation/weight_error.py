"""Each weight's quantization scheme and error, which need neither an architecture nor data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from quantkit.base import progress
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.format import StoredQTensor
from quantkit.checkpoint.stored import StoredTensor
from quantkit.quant.inputs import Rotate, Smooth
from quantkit.quant.matrices import effective_weight_chunks
from quantkit.quant.sources import WeightSource

Schemes = dict[str, list[str]]
_TRANSFORMS = {Smooth: "SmoothQuant", Rotate: "Hadamard rotation"}
EXACT_DB = 200.0  # the SQNR reported for zero error, as JSON has no infinity


def decibels(signal: float, noise: float) -> float:
    if math.isnan(signal) or math.isnan(noise):
        return math.nan
    return min(10 * math.log10(max(signal / noise, 1e-20)), EXACT_DB) if noise else EXACT_DB


@dataclass(frozen=True)
class WeightError:
    name: str
    scheme: str
    signal: float  # the sum of the squared float weights
    noise: float  # the sum of the squared errors
    max_error: float

    def to_dict(self) -> dict[str, object]:
        sqnr = decibels(self.signal, self.noise)
        return {"name": self.name, "scheme": self.scheme, "weight_sqnr_db": sqnr, "max_error": self.max_error}


def weight_errors(original: Checkpoint, quantized: Checkpoint) -> Iterator[WeightError]:
    tensors = {name: tensor for name, tensor in quantized.tensors.items() if isinstance(tensor, StoredQTensor)}
    with progress.track("Comparing weights", sum(tensor.nbytes for tensor in tensors.values())) as advance:
        for name, tensor in tensors.items():
            exact = original.stored.get(name) or original.tensors[name]  # an expert's matrix may be part of a tensor
            assert isinstance(exact, StoredTensor)
            yield _error(name, exact, tensor)
            advance(tensor.nbytes)


def _error(name: str, original: StoredTensor, tensor: StoredQTensor) -> WeightError:
    signal = noise = max_error = 0.0
    start = 0
    for rows in effective_weight_chunks(tensor.load(mapped=True), tensor.plan, tensor.description.input_axis):
        exact = original.read(start, rows.shape).astype(np.float64)
        error = np.abs(exact - rows)
        signal, noise = signal + float(np.square(exact).sum()), noise + float(np.square(error).sum())
        max_error, start = max(max_error, float(error.max())), start + rows.size
    return WeightError(name, str(tensor.scheme), signal, noise, max_error)


def weight_schemes(tensors: Mapping[str, WeightSource]) -> Schemes:
    """The names of the quantized weights, grouped by scheme, such as "int8 block 32, dynamic activations"."""
    found: Schemes = {}
    for name, tensor in tensors.items():
        if tensor.scheme:
            transforms = [_TRANSFORMS[type(transform)] for transform in tensor.plan.transforms]
            words = [str(tensor.scheme), f"{tensor.plan.activations} activations", *transforms]
            found.setdefault(", ".join(words), []).append(name)
    return found
