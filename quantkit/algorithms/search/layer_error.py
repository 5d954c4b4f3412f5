"""The quantization error at each layer's own output, split into the weights' part and the activations' part."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.algorithms.calibration.context import BackendHandle, CalibrationContext
from quantkit.algorithms.calibration.sample_store import load_inputs
from quantkit.algorithms.calibration.stages import run_stage, stage_count, stage_module, weighted_layers
from quantkit.algorithms.statistics import outlier_token_weights
from quantkit.architectures.base import Architecture
from quantkit.backends import Backend, Tensor
from quantkit.base import progress
from quantkit.execution import merge_into
from quantkit.graph.interpreter import State
from quantkit.quant import InputPlan
from quantkit.quant.arrays import Shape, namespace
from quantkit.quant.matrices import Weight
from quantkit.quant.scheme import Scheme
from quantkit.quant.sources import InMemoryWeight, WeightSource

Variants = Mapping[str, Sequence[WeightSource]]  # quantized versions of each weight

_MAX_OUTPUTS = 1 << 22  # for each batch, so that an LM head runs on only a sample of the rows


@dataclass(frozen=True, eq=False)
class WeightOnly:
    """A source whose inputs are transformed as before, but not quantized."""

    source: WeightSource

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def scheme(self) -> Scheme | None:
        return self.source.scheme

    @property
    def plan(self) -> InputPlan:
        return InputPlan("float", self.source.plan.transforms)

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    def load(self, mapped: bool = False) -> Weight:
        return self.source.load(mapped)


@dataclass
class LayerError:
    """Sums of squares over a layer's outputs, without its bias. Each error has an entry for each variant."""

    signal: float
    weights: np.ndarray
    activations: np.ndarray
    peak: float = 0.0  # of the inputs, and their sum of squares and count
    squares: float = 0.0
    count: int = 0

    def merge(self, other: LayerError) -> None:
        self.signal += other.signal
        self.weights += other.weights
        self.activations += other.activations
        self.peak = max(self.peak, other.peak)
        self.squares += other.squares
        self.count += other.count

    @property
    def outlier(self) -> float | None:
        """The largest input over the inputs' root mean square."""
        return self.peak / math.sqrt(self.squares / self.count) if self.squares else None


def measure_layer_errors(
    network: Architecture, variants: Variants, batch_files: list[Path], context: CalibrationContext
) -> dict[str, LayerError]:
    """Measure the layers that the data reaches, on the float model's inputs.

    An embedding is measured on evenly spaced rows, and one that is tied to the LM head as that head.
    """
    ops = context.backend
    found: dict[str, LayerError] = {}
    with progress.track("Measuring each layer's error", len(batch_files)) as advance:
        for part in context.executor.map(partial(_on_batch, network, variants, context.backend_handle), batch_files):
            merge_into(found, part)
            advance(1)
    for embedding in weighted_layers(network):
        if isinstance(embedding, nn.Embedding) and embedding.path in variants and embedding.path not in found:
            ids = ops.upload(_sampled_rows(*embedding.source.shape))
            found[embedding.path] = _layer_error(ops, embedding, variants[embedding.path], ids, None)
    return found


def merged_errors(errors: Mapping[str, LayerError], units: Mapping[str, Iterable[str]]) -> dict[str, LayerError]:
    """The errors summed over each unit's tensors. A unit that the data did not reach is left out."""
    unit_of, found = {name: unit for unit, names in units.items() for name in names}, dict[str, LayerError]()
    for name, error in errors.items():
        merge_into(found, {unit_of[name]: error})
    return found


def _sampled_rows(rows: int, width: int) -> np.ndarray:
    return np.linspace(0, rows - 1, min(rows, max(_MAX_OUTPUTS // width, 16))).astype(np.int64)


def _on_batch(
    network: Architecture, variants: Variants, backend_handle: BackendHandle, file: Path
) -> dict[str, LayerError]:
    ops = backend_handle.open()
    batch = network.prepare(ops, load_inputs(file))
    state: State = ()
    found: dict[str, LayerError] = {}
    seen: list[tuple[nn.Weighted, Tensor]] = []
    for stage in range(stage_count(network)):
        with nn.observe(lambda layers, inputs: seen.extend((layer, inputs) for layer in layers)):
            state = run_stage(network, stage, ops, state, batch)
        stage_module(network, stage).release()
        while seen:
            layer, inputs = seen.pop()
            if layer.path in variants:
                merge_into(found, {layer.path: _on_inputs(ops, layer, variants[layer.path], inputs)})
    return found


def _on_inputs(ops: Backend, layer: nn.Weighted, sources: Sequence[WeightSource], x: Tensor) -> LayerError:
    facts = {"peak": float(abs(x).max()), "squares": _sum_of_squares(x, None), "count": x.size}
    if not isinstance(layer, nn.Linear):
        return replace(_layer_error(ops, layer, sources, x, None), **facts)  # type: ignore[arg-type]
    rows = ops.reshape(x, (-1, layer.inputs))
    rows = ops.take_rows(rows, ops.upload(_sampled_rows(len(rows), layer.outputs)))
    return replace(_layer_error(ops, layer, sources, rows, outlier_token_weights(rows)), **facts)  # type: ignore[arg-type]


def _layer_error(
    ops: Backend, layer: nn.Weighted, sources: Sequence[WeightSource], x: Tensor, row_weights: Tensor | None
) -> LayerError:
    def output(source: WeightSource) -> Tensor:
        return layer.copy_with(source=source, bias=None).forward(ops, x)

    exact = output(layer.source)
    weights, activations = np.zeros(len(sources)), np.zeros(len(sources))
    for index, source in enumerate(sources):
        loaded = InMemoryWeight(source.load(), source.plan)
        weight_only = output(WeightOnly(loaded))
        weights[index] = _sum_of_squares(weight_only - exact, row_weights)
        if source.plan.activations != "float" and not isinstance(layer, nn.Embedding):
            activations[index] = _sum_of_squares(output(loaded) - weight_only, row_weights)
    return LayerError(_sum_of_squares(exact, row_weights), weights, activations)


def _sum_of_squares(values: Tensor, row_weights: Tensor | None) -> float:
    xp = namespace(values)
    with np.errstate(all="ignore"):
        return float(xp.square(values if row_weights is None else values * row_weights[:, None]).sum(dtype=xp.float64))
