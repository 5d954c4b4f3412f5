"""YAQA (arXiv:2505.22988): two-sided rounding, which lowers the error at the model's output, not at the layer's.

For a weight's error E, the model's KL is near the trace of E^T G E H, where H is the Hessian of the layer's inputs and
G that of its outputs, from gradients. GPTQ lets later columns make up for earlier ones through H. Here later rows also
make up for earlier ones, through G. Rows go in a few batches, each quantized by GPTQ, so any number format serves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantkit.algorithms.base import Algorithm, CalibratedStage, Solver, Statistic, WeightJob
from quantkit.algorithms.gptq import GptqSolver, HessianFactor
from quantkit.algorithms.scale_search import Grid
from quantkit.execution.blas import single_threaded
from quantkit.quant import InputPlan, QTensor
from quantkit.quant.arrays import Array, device_of, namespace, to_device
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

_DAMPING = 0.1  # of G's mean diagonal
_ROW_BATCHES = 16  # rows of one batch cannot make up for each other, which forgoes about a sixteenth of the gain


class Yaqa(Algorithm):
    name, title = "yaqa", "two-sided rounding"
    statistics, min_tokens, transforms_inputs = Statistic.HESSIAN | Statistic.OUTPUT_HESSIAN, 0, True

    def applies_to(self, tensor: TensorInfo, settings: Settings) -> bool:
        """The LM head is too wide, and the rows of a tile share their scale."""
        return settings.gptq and tensor.is_dense and tensor.role != "head" and settings.granularity != "tile"

    def calibrate(self, stage: CalibratedStage) -> None:
        """SmoothQuant then balances each input against the diagonal of W^T G W, its cost at the model's output."""
        for job in stage.jobs_of(self):
            if (hessian := job.output_hessian) and job.settings.smooth:
                squares = np.zeros(job.matrix.inputs)
                for span in job.matrix.spans(hessian.block_size):
                    weights = job.matrix.read(span)
                    with single_threaded():
                        weighted = hessian.block(span.start) @ weights.reshape(len(weights), -1)
                    squares += np.einsum("opi,opi->i", weighted.reshape(weights.shape), weights)
                if np.isfinite(squares).all():
                    stage.weight_squares[job.name] = np.maximum(squares, 0)

    def wrapped(self, job: WeightJob, solver: Solver, outputs: slice) -> Solver:
        if not isinstance(solver, GptqSolver) or job.output_hessian is None:
            return solver
        hessian = job.output_hessian.block(outputs.start)
        if (scales := job.matrix.output_scales) is not None:
            hessian = hessian / np.outer(scales[outputs], scales[outputs])
        hessian, rows = to_device(hessian, device_of(solver.factor.upper)), len(hessian)
        count, batch_size = job.output_hessian.sample_count, -(-rows // _ROW_BATCHES)
        factor = HessianFactor.of(hessian, count, InputPlan(), rows, None, _DAMPING, batch_size)
        return solver if factor is None else _TwoSidedSolver(solver, factor)


@dataclass(frozen=True, eq=False)
class _TwoSidedSolver:
    gptq: GptqSolver
    factor: HessianFactor  # of G, so its columns are the weight's rows

    @property
    def rows_per_output(self) -> int:
        return self.gptq.rows_per_output

    def solve(self, weights: Array) -> tuple[Array, Grid]:
        xp, search, order = namespace(weights), self.gptq.search, namespace(weights).asarray(self.factor.order)
        weights, parts = weights[order], []
        errors = xp.empty((len(weights), weights[0].size), np.float32)
        for batch, span in enumerate(self.factor.column_batches):
            with single_threaded():
                targets = weights[span] + self.factor.compensation(errors, batch).reshape(weights[span].shape)
            codes, grid = self.gptq.solve(targets)
            tile = QTensor(
                codes, grid.scales, grid.zero_points, search.scheme, search.block_shape(codes.shape), grid.offsets
            )
            errors[span] = (weights[span] - tile.dequantize()).reshape(len(codes), -1)
            parts.append((codes, grid.scales, grid.zero_points, grid.offsets))
        if search.per_tensor is not None:
            return xp.concatenate([part[0] for part in parts])[xp.argsort(order)], grid
        codes, *grids = (
            None if each[0] is None else xp.concatenate(each)[xp.argsort(order)] for each in zip(*parts, strict=True)
        )
        return codes, Grid(*grids)
