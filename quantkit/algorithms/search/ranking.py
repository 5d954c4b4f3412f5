"""Every layer's sensitivity from one backward pass, with only the most sensitive measured by running the model.

To second order, a layer adds half the mean of (g . d)^2 to the model's error, where d is the change that quantizing
makes in its output, and g is the gradient there of `backpropagation`'s random loss.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.algorithms.calibration import memory
from quantkit.algorithms.calibration.backpropagation import backpropagate, has_gradients
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.stages import layers_by_input, stage_count, weighted_layers
from quantkit.algorithms.search.sensitivity import Replacements, measure_sensitivity
from quantkit.architectures.base import Architecture
from quantkit.backends import Backend
from quantkit.execution import merge_into
from quantkit.graph.gradients.tape import LayerGradient
from quantkit.quant.arrays import namespace

MEASURED = 24  # layers


def rank_by_sensitivity(
    network: Architecture,
    layers: Sequence[Replacements],
    batch_files: list[Path],
    context: CalibrationContext,
    min_context: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """The error at the model's output with each layer alone quantized, and whether that was measured or estimated.

    Estimates are scaled to agree with the measurements. A model with no gradients has every layer measured.
    """
    estimates = np.zeros(len(layers))
    if len(layers) > MEASURED and _can_backpropagate(network, batch_files, context):
        estimates = _estimates(network, layers, batch_files, context, min_context)
    is_usable = estimates.any() and np.isfinite(estimates).all()
    chosen = np.argsort(-estimates, kind="stable")[: MEASURED if is_usable else None]
    measured = measure_sensitivity(network, [layers[index] for index in chosen], batch_files, context, min_context)
    with np.errstate(all="ignore"):
        ratios = measured / estimates[chosen]
    errors = estimates * (np.median(ratios[np.isfinite(ratios)]) if np.isfinite(ratios).any() else 1)
    errors[chosen] = measured
    return errors, np.isin(np.arange(len(layers)), chosen)


def _can_backpropagate(network: Architecture, batch_files: list[Path], context: CalibrationContext) -> bool:
    ratio, stages = memory.relative_batch_size(batch_files), range(stage_count(network))
    needed = max(memory.gradient_bytes(layers_by_input(network, stage), (), ratio)[0] for stage in stages)
    memory.check_limit("Measuring the sensitivity of", needed, context.memory)
    return has_gradients(network, batch_files, context.backend)


def _estimates(
    network: Architecture,
    layers: Sequence[Replacements],
    batch_files: list[Path],
    context: CalibrationContext,
    min_context: int,
) -> np.ndarray:
    sources = {name: source for each in layers for name, source in each.items()}
    # A tied embedding has its head's path, and is told apart by taking ids.
    by_path = {(layer.path, isinstance(layer, nn.Embedding)): layer for layer in weighted_layers(network)}
    reducer, total = _Reducer(by_path, sources), dict[str, _Sum]()
    for sums in backpropagate(network, batch_files, context, lambda stage: [reducer], min_context):
        merge_into(total, sums)
    return np.array([sum(total[name].value for name in each if name in total) for each in layers])


@dataclass
class _Sum:
    value: float

    def merge(self, other: _Sum) -> None:
        self.value += other.value


@dataclass(frozen=True)
class _Reducer:
    layers: Mapping[tuple[str, bool], nn.Weighted]
    sources: Replacements

    @np.errstate(all="ignore")
    def __call__(self, ops: Backend, file: Path, stage: int, gradients: list[LayerGradient]) -> dict[str, _Sum]:
        found: dict[str, _Sum] = {}
        for paths, _, x, dy in gradients:
            xp, keys = namespace(dy), [(path, x.dtype.kind == "i") for path in paths]
            if not keys or not all(key in self.layers for key in keys):
                continue
            layers = [self.layers[key] for key in keys]
            ends = list(itertools.accumulate(layer.outputs for layer in layers[:-1]))
            for layer, own in zip(layers, xp.split(dy, ends, axis=-1), strict=True):
                if layer.path in self.sources:
                    exact, quantized = (
                        layer.copy_with(source=source, bias=None, softcap=None).forward(ops, x)
                        for source in (layer.source, self.sources[layer.path])
                    )
                    changes = xp.einsum("...i,...i->...", own, quantized - exact)
                    merge_into(found, {layer.path: _Sum(float(xp.square(changes, dtype=xp.float64).sum()) / 2)})
        return found
