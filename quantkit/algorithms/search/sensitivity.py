"""Layer sensitivity: how far a model's output moves when some of its weights, and no others, are quantized.

Each such variant of the model runs beside the float one, from the first block that it changes. Several variants go
through each block together, so only one block's weights are in memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.algorithms.calibration.context import BackendHandle, CalibrationContext
from quantkit.algorithms.calibration.memory import relative_batch_size, variants_at_once
from quantkit.algorithms.calibration.sample_store import load_inputs
from quantkit.algorithms.calibration.stages import (
    error_metric,
    run_stage,
    stage_count,
    stage_layers,
    stage_module,
    with_sources,
)
from quantkit.architectures.base import Architecture
from quantkit.backends import Backend, Tensor
from quantkit.base import progress
from quantkit.base.errors import InputError
from quantkit.graph.interpreter import State
from quantkit.quant.arrays import namespace
from quantkit.quant.sources import WeightSource

Replacements = Mapping[str, WeightSource]  # the quantized weights of one variant, by name

MAX_AT_ONCE = 32
_TILE_LOGITS = 1 << 23
_NOT_FINITE = "On this data, the float model's output has NaN or infinite values. Fix that first."


def measure_sensitivity(
    network: Architecture,
    variants: Sequence[Replacements],
    batch_files: list[Path],
    context: CalibrationContext,
    min_context: int = 0,
) -> np.ndarray:
    """Each variant's mean error over the rows of the output, by `error_metric`."""
    # Each pass gets early layers and late ones, so that all take as long.
    passes = math.ceil(
        len(variants) / variants_at_once(network, MAX_AT_ONCE, context.memory, relative_batch_size(batch_files))
    )
    units = [(file, slice(index, None, passes)) for file in batch_files for index in range(passes)]
    sums, rows = np.zeros(len(variants)), np.zeros(len(variants))
    work = _SensitivityRun(network, variants, context.backend_handle, min_context)
    with progress.track("Measuring each layer's sensitivity", len(units)) as advance:
        for (_, picked), (errors, count) in zip(units, context.executor.map(work, units), strict=True):
            sums[picked] += errors
            rows[picked] += count
            advance(1)
    return sums / np.maximum(rows, 1)


@dataclass(frozen=True, eq=False)
class _SensitivityRun:
    network: Architecture
    variants: Sequence[Replacements]
    backend_handle: BackendHandle
    min_context: int

    def __call__(self, unit: tuple[Path, slice]) -> tuple[np.ndarray, int]:
        ops, network, variants = self.backend_handle.open(), self.network, self.variants[unit[1]]
        networks = [with_sources(network, replaced) for replaced in variants]
        batch = network.prepare(ops, load_inputs(unit[0]))
        float_state: State = ()
        states: dict[int, State] = {}
        for stage in range(stage_count(network)):
            names = {layer.path for layer in stage_layers(network, stage)}
            changed = [index for index, replaced in enumerate(variants) if not names.isdisjoint(replaced)]
            for index in sorted({*states, *changed}):
                states[index] = run_stage(networks[index], stage, ops, states.get(index, float_state), batch)
            float_state = run_stage(network, stage, ops, float_state, batch)
            for used in (network, *(networks[index] for index in changed)):
                stage_module(used, stage).release()
        if network.traits.outputs:
            return np.array([_relative_error(float_state, states.get(n, float_state)) for n in range(len(variants))]), 1
        exact, outputs = float_state[0], [states.get(index, float_state)[0] for index in range(len(variants))]
        rows = np.arange(len(exact))
        if self.min_context and batch.sequences is not None:
            rows = rows[ops.download(batch.sequences.positions) >= self.min_context]
        errors = self._errors(ops, networks, exact, outputs, rows)
        network.release()
        return errors, len(rows)

    def _errors(
        self, ops: Backend, networks: list[Architecture], exact: Tensor, outputs: list[Tensor], rows: np.ndarray
    ) -> np.ndarray:
        network, errors = self.network, np.zeros(len(networks))
        step = max(_TILE_LOGITS // (network.head.outputs if network.head else exact.size // len(exact)), 32)
        for start in range(0, len(rows), step):
            tile = ops.upload(rows[start : start + step])
            expected = _logits(ops, network, exact, tile)
            if not namespace(expected).isfinite(expected).all():
                raise InputError(_NOT_FINITE)
            for index, (variant, output) in enumerate(zip(networks, outputs, strict=True)):
                errors[index] += _distance(ops, error_metric(network), expected, _logits(ops, variant, output, tile))
        return errors


def _relative_error(expected: State, actual: State) -> float:
    """The mean over a graph's float outputs of each one's squared error over its squared norm, so all count alike."""
    ratios = []
    for before, after in zip(expected, actual, strict=True):
        if before.dtype.kind == "f" and before.size and before.shape == after.shape:
            xp = namespace(before)
            with np.errstate(all="ignore"):
                error = xp.where(after == before, 0, after.astype(xp.float64) - before)
                signal = xp.square(xp.where(xp.isinf(before), 0, before), dtype=xp.float64).sum()
            if xp.isnan(signal):
                raise InputError(_NOT_FINITE)
            ratios.append(float(xp.square(error).sum()) / max(float(signal), 1e-60))
    return sum(ratios) / max(len(ratios), 1)


def _logits(ops: Backend, network: Architecture, output: Tensor, rows: Tensor) -> Tensor:
    values = ops.take_rows(ops.reshape(output, (len(output), -1)), rows)
    return values if network.head is None else network.head.forward(ops, values)


def _distance(ops: Backend, measure: str, expected: Tensor, actual: Tensor) -> float:
    """The error by that metric, summed over the rows."""
    if measure == "kl":
        return float(ops.compare_logits(expected, actual, ops.upload(np.zeros(len(expected), int))).kl.sum())
    xp = namespace(expected)
    before, after = expected.astype(xp.float64), actual.astype(xp.float64)
    with np.errstate(all="ignore"):
        if measure == "cosine_distance":
            before, after = (x / xp.maximum(xp.linalg.norm(x, axis=1, keepdims=True), 1e-30) for x in (before, after))
            return float(xp.square(after - before).sum() / 2)
        return float(xp.square(after - before).mean(axis=1).sum())
