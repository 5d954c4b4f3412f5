"""The calibration pipeline. For each block: collect statistics, run the algorithms, and quantize the weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.algorithms.base import CalibratedStage, Statistic, WeightJob
from quantkit.algorithms.calibration.backpropagation import has_gradients
from quantkit.algorithms.calibration.collection import Collected, Collector, Request
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.gradient_statistics import collect_gradient_statistics
from quantkit.algorithms.calibration.memory import relative_batch_size, split_by_hessian_memory
from quantkit.algorithms.calibration.sample_store import load_inputs
from quantkit.algorithms.calibration.scratch import kept_on_gpu
from quantkit.algorithms.calibration.stages import (
    layers_by_input,
    sequential_steps,
    stage_count,
    stage_layers,
    with_sources,
)
from quantkit.algorithms.folding import Fold, FoldTarget, find_fold_targets, unfolded
from quantkit.algorithms.matrix import Matrix
from quantkit.algorithms.quantizer import Quantizer
from quantkit.algorithms.registry import ALGORITHMS, algorithms_for, initial_plan, statistics_of
from quantkit.algorithms.statistics import Histogram, SharedInput
from quantkit.architectures.base import Architecture
from quantkit.architectures.build import LoadedModel
from quantkit.base import progress
from quantkit.base.errors import warn
from quantkit.checkpoint.format import StoredQTensor
from quantkit.execution import Threads
from quantkit.execution.machine import return_free_memory
from quantkit.quant import InputPlan
from quantkit.quant.settings import Settings

Choices = Mapping[str, Sequence[Settings]]  # all the settings in which each weight is wanted; a search wants several

Split = Callable[[Sequence[tuple[nn.Weighted, ...]]], list[list[nn.Weighted]]]  # into passes that fit in memory
_DATA_FREE_JOBS = 16  # at a time: enough for a cluster, and few enough for progress to show
_MIN_EXPERT_TOKENS = 64  # of each batch. An expert with fewer is also calibrated on those that nearly chose it


@dataclass
class QuantizedWeights:
    """The tensors are in the context's scratch folder."""

    tensors: dict[tuple[str, Settings], StoredQTensor] = field(default_factory=dict)
    folds: list[Fold] = field(default_factory=list)


def quantize_weights(
    loaded: LoadedModel, choices: Choices, batch_files: list[Path], context: CalibrationContext
) -> QuantizedWeights:
    """The results of different settings can be mixed, unless they are sequential: that takes one for each weight."""
    result = QuantizedWeights()
    quantizer = Quantizer(context.folder, context.backend.device, context.host_threads)
    pending = {name: [_job(loaded, name, settings) for settings in wanted] for name, wanted in choices.items()}
    total = sum(_weight_count(jobs) for jobs in pending.values())
    with progress.track("Calibrating" if batch_files else "Quantizing", total) as advance, kept_on_gpu(context):
        for jobs in _Pipeline(loaded, batch_files, context, pending, result).run():
            for job, tensor in zip(jobs, context.executor.map(quantizer, jobs), strict=True):
                result.tensors[job.name, job.settings] = tensor
            # All at once, or the first estimate would charge a whole block's statistics to one weight.
            advance(_weight_count(jobs))
    return result


def _job(loaded: LoadedModel, name: str, settings: Settings) -> WeightJob:
    tensor = loaded.tensors[name]
    matrix = Matrix(tensor, loaded.checkpoint.tensors[name])
    return WeightJob(matrix, settings, algorithms_for(tensor, settings), initial_plan(tensor, settings))


def _weight_count(jobs: Iterable[WeightJob]) -> int:
    return sum(math.prod(job.matrix.info.shape) for job in jobs)


@dataclass
class _Pipeline:
    loaded: LoadedModel
    batch_files: list[Path]
    context: CalibrationContext
    pending: dict[str, list[WeightJob]]  # by weight, until its jobs are handed out
    result: QuantizedWeights  # so far
    weight_squares: dict[str, np.ndarray] = field(default_factory=dict)

    def run(self) -> Iterator[list[WeightJob]]:
        """Lists of jobs that are ready. Each must be done before the next is asked for."""
        calibrated = self._needing(~Statistic.NONE, self.pending) if self.batch_files else frozenset()
        data_free = self._take([name for name in self.pending if name not in calibrated])
        yield from (data_free[start : start + _DATA_FREE_JOBS] for start in range(0, len(data_free), _DATA_FREE_JOBS))
        if calibrated:
            network = self.loaded.network.replace(_with_near_misses)
            collector, stages = Collector(network, self.batch_files, self.context), range(stage_count(network))
            sequential = self._needing(Statistic.PROPAGATED_ERROR, calibrated)
            split = partial(
                split_by_hessian_memory,
                head=network.head,
                with_hessians=self._needing(Statistic.HESSIAN, calibrated),
                limit=self.context.memory,
                batch_ratio=relative_batch_size(self.batch_files),
                sequential=sequential,
            )
            self._backpropagate(network)
            for stage in stages:
                if self.pending:
                    yield from self._calibrate_stage(collector, stage, split)
                if sequential and self.pending and stage < stages[-1]:
                    self._quantized_side(collector, stage).collect(stage, Request(), save_output=True)
                collector.finish_stage(stage)
        yield self._take(list(self.pending))  # layers that no input reached

    def _backpropagate(self, network: Architecture) -> None:
        hessians, weighted = (
            self._needing(each, self.pending) for each in (Statistic.OUTPUT_HESSIAN, Statistic.TOKEN_WEIGHTS)
        )
        if not hessians | weighted:
            return
        if not has_gradients(network, self.batch_files, self.context.backend):
            warn(
                "An imported or untraceable model has no gradients, so it gets no two-sided rounding or token weights."
            )
            return
        found = collect_gradient_statistics(network, self.batch_files, self.context, hessians, weighted)
        for job in self._jobs(found):
            job.output_hessian = found[job.name]

    def _quantized_side(self, collector: Collector, stage: int) -> Collector:
        """The float model with the stage's weights that are quantized so far."""
        names, tensors = {layer.path for layer in stage_layers(collector.network, stage)}, self.loaded.tensors
        sources = {
            name: unfolded(name, tensor, tensors[name].input_axis, self.result.folds)
            for (name, _), tensor in self.result.tensors.items()
            if name in names
        }
        return replace(collector, network=with_sources(collector.network, sources), side="quantized")

    def _jobs(self, names: Iterable[str]) -> list[WeightJob]:
        return [job for name in names for job in self.pending.get(name, ())]

    def _take(self, names: Iterable[str]) -> list[WeightJob]:
        return [job for name in names for job in self.pending.pop(name, ())]

    def _needing(self, statistic: Statistic, names: Iterable[str]) -> frozenset[str]:
        return frozenset(job.name for job in self._jobs(names) if statistics_of(job.algorithms) & statistic)

    def _calibrate_stage(self, collector: Collector, stage: int, split: Split) -> Iterator[list[WeightJob]]:
        groups = [group for group in layers_by_input(collector.network, stage) if self._jobs(_paths(group))]
        layers = [layer for group in groups for layer in group if layer.path in self.pending]
        self._read_weight_squares(layers)  # before anything runs, so that a NaN is blamed on the weight that holds it
        sequential = [group for group in groups if self._needing(Statistic.PROPAGATED_ERROR, _paths(group))]
        layers_per_pass = split([group for group in groups if group not in sequential])
        hessians = [self._needing(Statistic.HESSIAN, _paths(members)) for members in layers_per_pass]
        # A histogram is of the transformed inputs, so only those whose plan is final can be collected at once.
        final = [
            job
            for job in self._jobs(_paths(layers))
            if Statistic.HISTOGRAM in statistics_of(job.algorithms)
            and not any(algorithm.transforms_inputs for algorithm in job.algorithms)
        ]
        saved = frozenset(path for group in sequential for path in _paths(group))
        request = Request(frozenset(_paths(layers)), hessians[0], _plans(final), saved)
        found = collector.collect(stage, request, save_output=True)
        self._run_algorithms(collector, stage, found)
        for index, members in enumerate(layers_per_pass):
            if index and hessians[index]:
                found.moments |= collector.collect(stage, Request(hessians[index], hessians[index])).moments
            yield from self._hand_out(found, members)
        for step in sequential_steps(collector.network, sequential, list(found.moments)):
            side = self._quantized_side(collector, stage)  # so that a memory limit cannot change what a pass sees
            for members in split(step):
                names = frozenset(_paths(members))
                found.moments |= side.collect(stage, Request(names, names)).moments
                yield from self._hand_out(found, members)

    def _hand_out(self, found: Collected, layers: list[nn.Weighted]) -> Iterator[list[WeightJob]]:
        """The jobs of these layers, with their statistics, which are freed afterwards."""
        if self.context.memory is not None:
            self.loaded.network.release()
        here = set(_paths(layers))
        ready = {shared: found.moments.pop(shared) for shared in list(found.moments) if here.issuperset(shared)}
        jobs = []
        for shared_input, moments in ready.items():
            for job in self._take(shared_input):
                job.moments = moments
                jobs.append(job)
        yield jobs
        for moments in ready.values():
            moments.hessian = moments.drift = None  # whoever still holds a job must not keep these
        if self.context.memory is not None:
            return_free_memory()

    def _read_weight_squares(self, layers: list[nn.Weighted]) -> None:
        tensors, stored = self.loaded.tensors, self.loaded.checkpoint.tensors
        unread = {
            layer.path: Matrix(tensors[layer.path], stored[layer.path], getattr(layer, "gain", None))
            for layer in layers
            if layer.path not in self.weight_squares
        }
        summaries = Threads(self.context.reading_threads).map(Matrix.summary, unread.values())
        self.weight_squares |= {name: each.column_squares for name, each in zip(unread, summaries, strict=True)}

    def _run_algorithms(self, collector: Collector, stage: int, found: Collected) -> None:
        input_of = {name: shared_input for shared_input in reversed(found.moments) for name in shared_input}

        def histograms(jobs: Sequence[WeightJob]) -> list[Histogram]:
            if missing := [job for job in jobs if (input_of[job.name], job.plan) not in found.histograms]:
                found.histograms |= collector.collect(stage, Request(histograms=_plans(missing))).histograms
            return [found.histograms[input_of[job.name], job.plan] for job in jobs]

        def fold_targets() -> dict[SharedInput, FoldTarget]:
            batch = self.loaded.network.prepare(self.context.backend, load_inputs(self.batch_files[0]))
            return find_fold_targets(self.loaded, stage, batch)

        jobs = self._jobs(input_of)
        calibrated = CalibratedStage(
            self.loaded, jobs, found.moments, self.weight_squares, self.result.folds, fold_targets, histograms
        )
        for algorithm in sorted(ALGORITHMS.values(), key=lambda each: not each.transforms_inputs):
            if calibrated.jobs_of(algorithm):
                algorithm.calibrate(calibrated)


def _paths(layers: Iterable[nn.Weighted]) -> list[str]:
    return [layer.path for layer in layers]


def _with_near_misses(module: nn.Module) -> nn.Module:
    return module.copy_with(min_observed=_MIN_EXPERT_TOKENS) if isinstance(module, nn.Experts) else module


def _plans(jobs: Iterable[WeightJob]) -> dict[str, set[InputPlan]]:
    plans: dict[str, set[InputPlan]] = {}
    for job in jobs:
        plans.setdefault(job.name, set()).add(job.plan)
    return plans
