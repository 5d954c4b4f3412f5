"""Evaluating a search's assignments as `eval` would evaluate their files, and finding the smallest that passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.sample_store import StoredSample
from quantkit.architectures.base import Architecture
from quantkit.architectures.build import LoadedModel, build
from quantkit.architectures.registry import Factory
from quantkit.base import progress
from quantkit.evaluation import gate
from quantkit.evaluation.comparison import Scorer, batched, compare
from quantkit.evaluation.custom_metric import with_custom_metric
from quantkit.evaluation.float_cache import FloatCache
from quantkit.evaluation.gate import Check, Requirement
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.memory import MemoryPlan, plan_memory
from quantkit.evaluation.runners import NetworkRunner
from quantkit.evaluation.tasks import Task
from quantkit.execution import Inline
from quantkit.workflows.calibration import output_tensors
from quantkit.workflows.search_candidates import Assignment, SearchSpace

_QUANTIZED_STEPS, _FLOAT_STEPS = 96, 32  # the sizes on the Pareto front, without and with float layers


@dataclass(frozen=True)
class Trial:
    """The metrics of one assignment on one set of samples."""

    assignment: Assignment
    metrics: dict[str, Estimate]
    figures: dict[str, Estimate]  # each model's own scores, by the names that requirements use
    units: int  # the number of samples

    def checks(self, requirements: Sequence[Requirement], unit: str = "sample") -> list[Check]:
        checks = [gate.judge(each, self.figures | self.metrics, self.units, unit) for each in requirements]
        return gate.finite_checks(self.metrics) + checks

    def passes(self, requirements: Sequence[Requirement]) -> bool:
        return all(check.passed for check in self.checks(requirements))

    def passes_with_margin(self, requirements: Sequence[Requirement], float_trial: Trial) -> bool:
        """Whether the requirements would hold if each metric were worse by half its confidence interval's radius.

        A count of errors has an interval even in `float_trial`, the float model against itself. A larger model cannot
        narrow that, so the margin is at most the excess over that radius.
        """
        for requirement in requirements:
            if requirement.metric in self.metrics:
                radius = self._interval_radius(requirement)
                margin = max(min(radius / 2, radius - float_trial._interval_radius(requirement)), 0)
                value = self.metrics[requirement.metric].value
                if not requirement.holds(value + margin if "<" in requirement.comparison else value - margin):
                    return False
        return self.passes(requirements)

    def _interval_radius(self, requirement: Requirement) -> float:
        """The distance from a metric to the end of its confidence interval, on the side where the requirement fails."""
        estimate = self.metrics[requirement.metric]
        end = estimate.high if "<" in requirement.comparison else estimate.low
        return abs(end - estimate.value) if end is not None and math.isfinite(estimate.value) else 0.0


def run_trial(
    loaded: LoadedModel,
    quantized: Architecture | None,
    samples: list[StoredSample],
    context: CalibrationContext,
    task: Task,
    corpus: Sequence[StoredSample] = (),
    assignment: Assignment = (),
) -> Trial:
    """Evaluate `quantized` against the float model, or with None, the float model against itself.

    The float model's outputs are cached for later trials.
    """
    ops = context.backend
    networks = [loaded.network, *([quantized] if quantized else [])]
    largest = [max(samples, key=lambda sample: sample.batch_fraction).load()]
    largest *= task.batch_size or 1
    plan = (
        plan_memory(networks, context.memory, None, largest, task.held_bytes(loaded.network, largest))
        if context.memory
        else MemoryPlan()
    )
    cache = FloatCache(context.folder / "float", 2**40)
    float_runner = task.cached(task.runner(NetworkRunner(loaded.network, plan.streamed)), "float", cache)
    quantized_runner = task.runner(NetworkRunner(quantized, plan.streamed)) if quantized else float_runner
    backend = ops if isinstance(context.executor, Inline) else ops.name
    scorer = Scorer(task, float_runner, quantized_runner, backend, ops.threads)
    every = (sample.load() for sample in (*corpus, *samples))
    groups = plan.groups(batched(every, task.batch_size, ops.device, task.traits.max_batch))
    accumulated = compare(scorer, groups, len(corpus) + len(samples), context.executor)
    scores = with_custom_metric(task.summarize(accumulated), accumulated, task.options)
    loaded.network.release()
    sides = (("float.", scores.original), ("quantized.", scores.quantized), ("", scores.quantized))
    figures = {prefix + name: Estimate(value) for prefix, side in sides for name, value in side.items()}
    return Trial(assignment, scores.metrics, figures, len(samples))


@dataclass(eq=False)
class Trials:
    """Evaluates assignments, and keeps their results on the tuning data."""

    space: SearchSpace
    context: CalibrationContext
    architecture: str | Factory | None
    tuning: list[StoredSample]  # the samples that the search may choose by
    task: Task
    corpus: Sequence[StoredSample] = ()  # as `Task.corpus`
    tried: dict[Assignment, Trial] = field(default_factory=dict)  # measured on all of `tuning`

    def on_tuning_data(self, assignment: Assignment) -> Trial:
        if assignment not in self.tried:
            self.tried[assignment] = self.measure(assignment, self.tuning)
        return self.tried[assignment]

    def add_tuning_data(self, samples: list[StoredSample]) -> None:
        self.tuning, self.tried = [*self.tuning, *samples], {}

    def measure(self, assignment: Assignment, samples: list[StoredSample]) -> Trial:
        return run_trial(
            self.space.loaded, self._network(assignment), samples, self.context, self.task, self.corpus, assignment
        )

    def _network(self, assignment: Assignment) -> Architecture:
        """Build the assignment's model from the same tensors that would be written."""
        loaded = self.space.loaded
        outputs = output_tensors(loaded, self.space.quantized, self.space.settings(assignment))
        tensors = {name: tensor for name, tensor in loaded.checkpoint.tensors.items() if name not in loaded.copies}
        tensors |= {name: output.source for name, output in outputs.items()}  # type: ignore[misc]
        return build(replace(loaded.checkpoint, tensors=tensors), self.architecture).network

    def pareto_front(self, max_bytes: float) -> list[Assignment]:
        """The best assignments at rising sizes up to `max_bytes`, closely spaced while every layer is quantized."""
        space = self.space
        least, largest = space.size(space.best_within(0)), space.size(space.best_within(math.inf))
        middle = min(space.largest_quantized_size(), largest)
        sizes = [*np.linspace(least, middle, _QUANTIZED_STEPS), *np.linspace(middle, largest, _FLOAT_STEPS)]
        return list(dict.fromkeys(map(space.best_within, dict.fromkeys(min(size, max_bytes) for size in sizes))))

    def smallest_passing(self, front: Sequence[Assignment], requirements: Sequence[Requirement]) -> int:
        """The index of the smallest assignment that passes, found by bisection. If none does, the last index."""
        low, high = 0, len(front) - 1
        if not high:
            return 0
        float_trial = run_trial(self.space.loaded, None, self.tuning, self.context, self.task, self.corpus)
        with progress.track("Searching", math.ceil(math.log2(len(front)))) as advance:
            while low < high:
                middle = (low + high) // 2
                if self.on_tuning_data(front[middle]).passes_with_margin(requirements, float_trial):
                    high = middle
                else:
                    low = middle + 1
                advance(1)
        return low
