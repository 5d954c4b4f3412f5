"""The algorithms by name, and what follows for a tensor from those that its settings turn on."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from quantkit.algorithms.base import Algorithm, Statistic
from quantkit.algorithms.gptq import Gptq
from quantkit.algorithms.guidedquant import GuidedQuant
from quantkit.algorithms.hadamard import HadamardRotation
from quantkit.algorithms.qep import Qep
from quantkit.algorithms.smoothquant import SmoothQuant
from quantkit.algorithms.static_activations import StaticActivations
from quantkit.algorithms.yaqa import Yaqa
from quantkit.base.errors import check_choice
from quantkit.quant import InputPlan
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

# Hooks run in this order, except that the algorithms with `transforms_inputs` calibrate first.
ALGORITHMS: dict[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (HadamardRotation(), Yaqa(), SmoothQuant(), StaticActivations(), Gptq(), Qep(), GuidedQuant())
}


def algorithms_for(tensor: TensorInfo, settings: Settings) -> tuple[Algorithm, ...]:
    """The algorithms that the settings turn on, and that apply to the tensor."""
    names = settings.algorithm_names
    for name in names:
        check_choice("An algorithm", name, ALGORITHMS)
    return tuple(each for name, each in ALGORITHMS.items() if name in names and each.applies_to(tensor, settings))


def statistics_of(algorithms: Iterable[Algorithm]) -> Statistic:
    return functools.reduce(operator.or_, (each.statistics for each in algorithms), Statistic.NONE)


def statistics_for(tensor: TensorInfo, settings: Settings) -> Statistic:
    """The statistics that the tensor's algorithms need. The result is falsy where they need no calibration data."""
    return statistics_of(algorithms_for(tensor, settings))


def quantizes_while_writing(tensor: TensorInfo, settings: Settings) -> bool:
    """Whether the writer can quantize the tensor chunk by chunk as it reads it, under `initial_plan`."""
    return settings.has_minmax_scales(tensor) and all(
        each.quantizes_while_writing for each in algorithms_for(tensor, settings)
    )


def initial_plan(tensor: TensorInfo, settings: Settings) -> InputPlan:
    """As much of the input's plan as needs no data."""
    plan = settings.plan_for(tensor)
    for algorithm in algorithms_for(tensor, settings):
        plan = algorithm.initial_plan(plan, tensor, settings)
    return plan


def expected_plan(tensor: TensorInfo, settings: Settings) -> InputPlan:
    """A plan of the kind that calibration will give, with placeholders for its numbers."""
    plan = initial_plan(tensor, settings)
    for algorithm in algorithms_for(tensor, settings):
        plan = algorithm.expected_plan(plan, tensor, settings)
    return plan
