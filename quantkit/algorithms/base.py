"""The `Algorithm` base class, and the jobs and statistics that the calibration pipeline passes to it."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from quantkit.algorithms.folding import Fold, FoldTarget
from quantkit.algorithms.matrix import Matrix
from quantkit.algorithms.scale_search import Grid, ScaleSearch
from quantkit.algorithms.statistics import Histogram, Moments, OutputHessian, SharedInput
from quantkit.architectures.build import LoadedModel
from quantkit.quant import InputPlan
from quantkit.quant.arrays import Array
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings


class Statistic(enum.Flag):
    """What calibration can collect of a layer's inputs."""

    NONE = 0
    MEAN_SQUARES = enum.auto()  # `Moments.mean_squares`; they are collected with either of the others too
    HESSIAN = enum.auto()  # `Moments.hessian`, which a solver gets
    HISTOGRAM = enum.auto()  # `CalibratedStage.histograms`
    PROPAGATED_ERROR = enum.auto()  # `Moments.drift`. The Hessian is then of the inputs in the quantized model
    OUTPUT_HESSIAN = enum.auto()  # `WeightJob.output_hessian`
    TOKEN_WEIGHTS = enum.auto()  # the other statistics weigh each token by its gradient
    GRADIENTS = OUTPUT_HESSIAN | TOKEN_WEIGHTS


@dataclass(eq=False)
class WeightJob:
    """One weight to quantize with one set of settings. It may run twice, and on another machine."""

    matrix: Matrix
    settings: Settings
    algorithms: tuple[Algorithm, ...]
    plan: InputPlan
    moments: Moments | None = None  # of the layer's inputs, before the plan's transforms
    folded: bool = False  # the layer before applies the plan's first transform
    output_hessian: OutputHessian | None = None

    @property
    def name(self) -> str:
        return self.matrix.info.name


@dataclass(frozen=True)
class CalibratedStage:
    """One stage (the embeddings, a transformer block, or the final layers), with its jobs and input statistics."""

    model: LoadedModel
    jobs: Sequence[WeightJob]  # of the layers that ran
    inputs: dict[SharedInput, Moments]
    weight_squares: dict[str, np.ndarray]  # for each weight, the sum of squares of each input channel's column
    folds: list[Fold]  # of the whole model so far
    fold_targets: Callable[[], dict[SharedInput, FoldTarget]]
    histograms: Callable[[Sequence[WeightJob]], list[Histogram]]  # of each job's inputs, after its plan's transforms

    def jobs_of(self, algorithm: Algorithm) -> list[WeightJob]:
        return [job for job in self.jobs if algorithm in job.algorithms]


class Solver(Protocol):
    """Chooses a weight's codes and scales, a tile of output channels at a time."""

    @property
    def rows_per_output(self) -> int:
        """Matrix rows per output channel: 1 for a linear layer, and up to the kernel positions for a convolution."""

    def solve(self, weights: Array) -> tuple[Array, Grid]:
        """The int8 codes for float32 [outputs, kernel positions, inputs], and the grid of their blocks."""


class Algorithm(ABC):
    """A step of quantization that a recipe turns on. It holds no state, and overrides only the hooks that it needs."""

    name: str  # in a recipe's `algorithms`
    title: str  # in messages
    statistics = Statistic.NONE
    min_tokens = 50  # of calibration data, below which quantkit warns
    transforms_inputs = False  # `calibrate` adds to a plan's transforms, so it goes before those that read inputs
    quantizes_while_writing = (
        False  # `initial_plan` is all that it does, so the writer can quantize the weight as it reads it
    )

    @abstractmethod
    def applies_to(self, tensor: TensorInfo, settings: Settings) -> bool:
        """Whether the algorithm can serve this tensor. If not, the tensor is quantized without it."""

    def initial_plan(self, plan: InputPlan, tensor: TensorInfo, settings: Settings) -> InputPlan:
        """`plan` with the changes that need no data."""
        return plan

    def expected_plan(self, plan: InputPlan, tensor: TensorInfo, settings: Settings) -> InputPlan:
        """`plan` with placeholders for what `calibrate` will add, from which sizes and exports are checked."""
        return plan

    def calibrate(self, stage: CalibratedStage) -> None:
        """Change the plans or the matrices of the stage's jobs, before any of them is quantized."""
        return

    def solver(self, job: WeightJob, search: ScaleSearch) -> Solver | None:
        """The solver that replaces round-to-nearest for this job, or None."""
        return None

    def target(self, job: WeightJob, solver: Solver, weights: Array, outputs: slice) -> Array:
        """What the solver is to come near to, for the transformed weights of a tile's `outputs`."""
        return weights

    def wrapped(self, job: WeightJob, solver: Solver, outputs: slice) -> Solver:
        """The solver of a tile's `outputs`, which may call `solver`."""
        return solver
