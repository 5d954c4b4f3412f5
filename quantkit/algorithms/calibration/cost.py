"""Estimates of the time, memory and disk that calibration and sensitivity analysis take, from shapes alone.

Work is counted in the floating-point operations that a float32 matmul does in the same time, so that one timed matmul
turns it into seconds on any machine. The constants were measured on one core of an AMD EPYC.
"""

from __future__ import annotations

import math
import shutil
import statistics
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.algorithms.base import Statistic
from quantkit.algorithms.calibration import memory
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.sample_store import load_inputs
from quantkit.algorithms.calibration.stages import layers_by_input, stage_count, stage_layers, weighted_layers
from quantkit.algorithms.quantizer import TILE_ROWS
from quantkit.algorithms.registry import algorithms_for, statistics_for, statistics_of
from quantkit.algorithms.search.ranking import MEASURED
from quantkit.algorithms.search.sensitivity import MAX_AT_ONCE
from quantkit.algorithms.sizes import quantized_bytes
from quantkit.algorithms.statistics import hessian_positions, output_block_size
from quantkit.architectures.base import Architecture
from quantkit.architectures.build import LoadedModel
from quantkit.base import progress
from quantkit.base.errors import QuantkitError
from quantkit.base.units import format_duration, format_size
from quantkit.data.samples import token_count
from quantkit.execution import Inline
from quantkit.execution.blas import single_threaded
from quantkit.nn.experts import active_shares
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

_LARGE_WORK, _LARGE_BYTES = (
    4e12,
    10**9,
)  # a job below both, under a minute on one core, is not reported
# A ViT's patch, near a ResNet's mean; a frame of wav2vec2, and of Whisper.
_VALUES_PER_ROW = {"pixel_values": 768, "input_values": 320, "input_features": 160}

_FORWARD = 2.6  # for each weight and row
_HESSIAN = 1.5  # for each entry and row
_FACTORING = 5000  # for each entry of a Hessian, beside its Cholesky factorization
_LOGIT = 300  # to compare it with another
# For each weight:
_PACKING, _NEAREST, _HESSIAN_SOLVER = 150, 1700, 4500
_MSE_FACTOR = 2.3
_SEQUENTIAL_HESSIANS = 2.3  # the work on each Hessian with its drift, over that on the Hessian alone
_SEQUENTIAL_PASSES, _BACKWARD_PASSES = 1.3, 4  # each as a multiple of a float forward pass


@dataclass(frozen=True)
class Cost:
    """The cost of one step. Costs add up as their steps run one after another."""

    work: float = 0  # on one core
    elapsed: float = 0  # the same work, over the threads that share it
    memory: int = 0  # of the whole process, at its peak
    scratch: int = 0
    output: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.work + other.work,
            self.elapsed + other.elapsed,
            max(self.memory, other.memory),
            self.scratch + other.scratch,
            self.output + other.output,
        )


def _parallel(work: float, threads: int) -> Cost:
    return Cost(work, work / threads)


def report_cost_and_check_disk(cost: Cost, context: CalibrationContext) -> None:
    """Report a large job's cost, and refuse any job for which the disk has no room."""
    written = sum(file.stat().st_size for file in context.folder.iterdir())
    place, needed = context.folder.parent, cost.scratch + cost.output
    if cost.work >= _LARGE_WORK or needed >= _LARGE_BYTES:
        alone = context.backend.device == "cpu" and isinstance(context.executor, Inline)
        progress.note(
            f"This will take roughly {format_duration(cost.elapsed / _core_speed())}"
            f"{'' if alone else ' if done by the CPU of one machine'}, {format_size(cost.memory)} of memory, "
            f"and {format_size(written + cost.scratch)} of scratch disk in {place}"
            + (f", beside an output of up to {format_size(cost.output)}." if cost.output else ".")
        )
    if needed > (free := shutil.disk_usage(context.folder).free):
        raise QuantkitError(
            f"{place}: scratch files and the output need about {format_size(needed)}, and the disk has "
            f"{format_size(free)} free. Free some space, or name a place on another disk with -o."
        )


def _core_speed() -> float:
    """Floating-point operations a second, over about a tenth of one, so that other load on the machine shows."""
    matrix = np.ones((512, 512), np.float32)
    with single_threaded():
        return 2 * len(matrix) ** 3 / statistics.mean(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=32)[1:])


def count_rows(network: Architecture, batch_files: Sequence[Path]) -> float:
    """How many vectors a typical layer multiplies for these batches: tokens, patches or frames."""
    first = network.traits.inputs[0]
    if first == "input_ids":
        return sum(token_count(load_inputs(file)) for file in batch_files)
    arrays = (inputs[first] for inputs in map(load_inputs, batch_files) if first in inputs)
    return sum(array.size / (_VALUES_PER_ROW.get(first) or int(array.shape[-1])) for array in arrays)


def _weights(layers: Sequence[nn.Weighted]) -> int:
    return sum(math.prod(layer.source.shape) for layer in layers if not isinstance(layer, nn.Embedding))


def _active_weights(layers: Sequence[nn.Weighted], shares: Mapping[nn.Module, float]) -> float:
    """The weights that a token meets on average. `shares` is the network's `active_shares`."""
    return sum(_weights([layer]) * shares.get(layer, 1) for layer in layers)


def _head_weights(network: Architecture) -> int:
    return _weights([network.head] if network.head else [])


def _head_work(network: Architecture, rows: float) -> float:
    return rows * (_FORWARD * _head_weights(network) + _LOGIT * network.head.outputs) if network.head else 0


def _body_work(network: Architecture, rows: float) -> float:
    layers = [layer for layer in weighted_layers(network) if layer is not network.head]
    return _FORWARD * rows * _active_weights(layers, active_shares(network)) + _PACKING * _weights(layers)


def forward_cost(network: Architecture, rows: float, context: CalibrationContext) -> Cost:
    return _parallel(_body_work(network, rows) + _head_work(network, rows), context.backend.threads)


def _hessian_width(shape: tuple[int, ...], input_axis: int) -> int:
    return shape[input_axis] * hessian_positions(shape)


def _quantizing_cost(tensor: TensorInfo, settings: Settings, threads: int) -> Cost:
    count, width = math.prod(tensor.shape), _hessian_width(tensor.shape, tensor.input_axis)
    solves = Statistic.HESSIAN in statistics_for(tensor, settings)
    each = (_HESSIAN_SOLVER if solves else _NEAREST) * (
        _MSE_FACTOR if settings.calibration == "mse" else 1
    ) + solves * 2 * width
    tiles = math.ceil(count / width / TILE_ROWS["cpu"])
    factoring = _parallel(solves * (_FACTORING * width**2 + width**3 / 3), 1)
    return factoring + _parallel(count * each, min(threads, tiles)) + Cost(scratch=quantized_bytes(tensor, settings))


def _needs_second_run(tensor: TensorInfo, settings: Settings) -> bool:
    """A histogram is of the inputs after the transforms that the first run over the data finds."""
    transformed = any(algorithm.transforms_inputs for algorithm in algorithms_for(tensor, settings))
    return transformed and Statistic.HISTOGRAM in statistics_for(tensor, settings)


def calibration_cost(
    loaded: LoadedModel,
    choices: Mapping[str, Sequence[Settings]],
    batch_files: Sequence[Path],
    context: CalibrationContext,
) -> Cost:
    """The cost of `quantize_weights`. Its memory exceeds the limit only where no split of the work fits."""
    wanted = [(loaded.tensors[name], settings) for name, each in choices.items() for settings in each]
    cost = sum((_quantizing_cost(*pair, context.host_threads) for pair in wanted), Cost())
    if not batch_files:
        return cost + Cost(memory=memory.idle_bytes())
    network, rows, batch_ratio = (
        loaded.network,
        count_rows(loaded.network, batch_files),
        memory.relative_batch_size(batch_files),
    )
    hessians = {tensor.name for tensor, settings in wanted if Statistic.HESSIAN in statistics_for(tensor, settings)}
    stages = [layers_by_input(network, stage) for stage in range(stage_count(network))]
    # The first stage lists the same layers as the last.
    layers = [group[0] for groups in stages[1:] for group in groups if any(x.path in hessians for x in group)]
    shares = active_shares(network)
    entries = (_hessian_width(layer.source.shape, layer.input_axis) ** 2 * shares.get(layer, 1) for layer in layers)
    work = _HESSIAN * rows * sum(entries)
    passes = 1.0 + any(_needs_second_run(*pair) for pair in wanted)
    needs = statistics_of(algorithm for pair in wanted for algorithm in algorithms_for(*pair))
    states = 2 * memory.state_bytes(network, rows)  # before a block and after it
    if Statistic.PROPAGATED_ERROR in needs:
        widths = (
            sum(group[0].source.shape[group[0].input_axis] * shares.get(group[0], 1) for group in groups)
            for groups in stages
        )
        work, passes, states = (
            _SEQUENTIAL_HESSIANS * work,
            passes + _SEQUENTIAL_PASSES,
            3 * states + int(4 * rows * max(widths)),
        )
    if Statistic.GRADIENTS & needs:
        outputs = [
            (layer.outputs * output_block_size(layer.outputs), shares.get(layer, 1))
            for groups in stages[1:]
            for group in groups
            for layer in group
            if layer is not network.head
        ]
        work += _HESSIAN * rows * sum(size * share for size, share in outputs) + 2 * _head_work(network, rows)
        passes += _BACKWARD_PASSES
        states += len(stages) * memory.state_bytes(network, rows) + 4 * sum(size for size, _ in outputs)
    states += 4 * sum(file.stat().st_size for file in batch_files)  # these, and the samples that they are made of
    running = _parallel(work + passes * _body_work(network, rows), context.backend.threads)
    return cost + running + Cost(memory=calibration_memory(loaded, choices, batch_ratio, context), scratch=states)


def calibration_memory(
    loaded: LoadedModel, choices: Mapping[str, Sequence[Settings]], batch_ratio: float, context: CalibrationContext
) -> int:
    """The peak memory of `quantize_weights`. `batch_ratio` is the batches' `relative_batch_size`."""
    needs = {
        name: statistics_for(loaded.tensors[name], settings) for name, each in choices.items() for settings in each
    }
    hessians, sequential, gradients, outputs = (
        {name for name, own in needs.items() if own & statistic}
        for statistic in (Statistic.HESSIAN, Statistic.PROPAGATED_ERROR, Statistic.GRADIENTS, Statistic.OUTPUT_HESSIAN)
    )
    network, peaks = loaded.network, []
    for groups in (layers_by_input(network, stage) for stage in range(stage_count(network))):
        peaks.append(memory.calibration_bytes(groups, network.head, hessians, context.memory, batch_ratio, sequential))
        peaks += (
            [memory.peak_bytes(*memory.gradient_bytes(groups, outputs, batch_ratio), context.memory)]
            if gradients
            else []
        )
    return max(peaks)


def sensitivity_cost(
    network: Architecture, variants: Mapping[str, int], batch_files: Sequence[Path], context: CalibrationContext
) -> Cost:
    """The cost of `measure_layer_errors` on so many variants of each weight, plus `rank_by_sensitivity` on one."""
    rows, batch_ratio = count_rows(network, batch_files), memory.relative_batch_size(batch_files)
    together = memory.variants_at_once(network, MAX_AT_ONCE, context.memory, batch_ratio)
    whole = _body_work(network, rows)
    measured = len(variants) if network.given_graph() else min(len(variants), MEASURED)
    passes = 1 + math.ceil(measured / together) + (_BACKWARD_PASSES + 2) * (measured < len(variants))
    work = passes * whole + measured * _head_work(network, rows)
    stages = [stage_layers(network, stage) for stage in range(stage_count(network) - 1)]
    shares = active_shares(network)
    active = [_active_weights(layers, shares) for layers in stages]
    for stage, layers in enumerate(stages):
        for layer in (layer for layer in layers if layer.path in variants):
            later = sum(active[max(stage, 1) :]) if stage or isinstance(layer, nn.Embedding) else 0
            alone = (1 + 2 * variants[layer.path]) * (_FORWARD * rows + _PACKING * len(batch_files)) * _weights([layer])
            work += _FORWARD * rows * later * measured / len(variants) + alone
    held, state = memory.sensitivity_bytes(network, batch_ratio)
    return _parallel(work, context.backend.threads) + Cost(memory=held + min(together, measured) * state)
