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
                squares, device = np.zeros(job.matrix.inputs), device_of(next(iter(stage.inputs.values())).squares)
                for span in job.matrix.spans(hessian.block_size):
                    weights, block = (
                        to_device(each, device) for each in (job.matrix.read(span), hessian.block(span.start))
                    )
                    with single_threaded():
                        weighted = block @ weights.reshape(len(weights), -1)
                    squares += to_device(
                        namespace(block).einsum("opi,opi->i", weighted.reshape(weights.shape), weights), "cpu"
                    )
                if np.isfinite(squares).all():
                    stage.weight_squares[job.name] = np.maximum(squares, 0)

    def wrapped(self, job: WeightJob, solver: Solver, outputs: slice) -> Solver:
        if not isinstance(solver, GptqSolver) or (hessian := job.output_hessian) is None:
            return solver
        factors = []
        for first in range(outputs.start, outputs.stop, hessian.block_size):
            block = to_device(hessian.block(first), device := device_of(solver.factor.upper))
            if (scales := job.matrix.output_scales) is not None:
                own = to_device(scales[first : first + len(block)], device)
                block = block / namespace(own).outer(own, own)
            rows, batch_size = len(block), -(-len(block) // _ROW_BATCHES)
            factor = HessianFactor.of(block, hessian.sample_count, InputPlan(), rows, None, _DAMPING, batch_size)
            if factor is None:
                return solver
            factors.append(factor)
        return _TwoSidedSolver(solver, factors)


@dataclass(frozen=True, eq=False)
class _TwoSidedSolver:
    """The diagonal blocks of G are independent, so one run of GPTQ takes a batch of rows from each."""

    gptq: GptqSolver
    factors: list[HessianFactor]  # of G's blocks, so their columns are the weight's rows

    @property
    def rows_per_output(self) -> int:
        return self.gptq.rows_per_output

    def solve(self, weights: Array) -> tuple[Array, Grid]:
        xp, search, flat = namespace(weights), self.gptq.search, weights.reshape(len(weights), -1)
        firsts = np.cumsum([0, *(len(factor.order) for factor in self.factors[:-1])])
        errors = [xp.empty((len(factor.order), flat.shape[1]), np.float32) for factor in self.factors]
        done, parts = [], []
        for batch in range(max(len(factor.column_batches) for factor in self.factors)):
            active = [index for index, factor in enumerate(self.factors) if batch < len(factor.column_batches)]
            spans = [self.factors[index].column_batches[batch] for index in active]
            rows = [firsts[index] + self.factors[index].order[span] for index, span in zip(active, spans, strict=True)]
            done.append(np.concatenate(rows))
            exact = flat[xp.asarray(done[-1])]
            with single_threaded():
                targets = exact + xp.concatenate([self.factors[i].compensation(errors[i], batch) for i in active])
            codes, grid = self.gptq.solve(targets.reshape(-1, *weights.shape[1:]))
            tile = QTensor(
                codes, grid.scales, grid.zero_points, search.scheme, search.block_shape(codes.shape), grid.offsets
            )
            found = xp.split(exact - tile.dequantize().reshape(exact.shape), np.cumsum([*map(len, rows)])[:-1].tolist())
            for index, span, own in zip(active, spans, found, strict=True):
                errors[index][span] = own
            parts.append((codes, grid.scales, grid.zero_points, grid.offsets))
        places = xp.asarray(np.argsort(np.concatenate(done)))
        if search.per_tensor is not None:
            return xp.concatenate([part[0] for part in parts])[places], grid
        codes, *grids = (None if each[0] is None else xp.concatenate(each)[places] for each in zip(*parts, strict=True))
        return codes, Grid(*grids)
