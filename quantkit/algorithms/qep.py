"""QEP, quantization error propagation (arXiv:2504.09629): each layer also corrects the error of the layers before it.

The float and the quantized model run side by side, and give a layer the inputs X and Y. Its output should be W X,
and where it adds to a residual stream, make up for that stream's error too. With R for all that W Y lacks, least
squares gives the weights W + R Y^T (Y Y^T)^-1. GPTQ then quantizes those, with Y Y^T as its Hessian.
"""

from __future__ import annotations

from quantkit.algorithms.base import Algorithm, Solver, Statistic, WeightJob
from quantkit.algorithms.gptq import GptqSolver
from quantkit.execution.blas import single_threaded
from quantkit.quant.arrays import Array, device_of, to_device
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

_STRENGTH = 0.5  # the paper's alpha: the whole correction would fit the calibration data's noise too


class Qep(Algorithm):
    name, title = "qep", "sequential calibration"
    statistics, min_tokens = Statistic.HESSIAN | Statistic.PROPAGATED_ERROR, 0

    def applies_to(self, tensor: TensorInfo, settings: Settings) -> bool:
        """A tied head is also the embedding, which has no error before it to correct."""
        return settings.gptq and tensor.is_dense and not tensor.aliases

    def target(self, job: WeightJob, solver: Solver, weights: Array, outputs: slice) -> Array:
        if not isinstance(solver, GptqSolver) or job.moments is None or (drift := job.moments.drift) is None:
            return weights
        width, scales = len(solver.factor.order), job.matrix.output_scales
        if drift.of_outputs:
            lacking = drift.values[outputs]
            lacking = lacking if scales is None else lacking * to_device(scales[outputs, None], device_of(weights))
        else:
            with single_threaded():
                lacking = job.plan.undo_on_weights(weights).reshape(-1, width) @ drift.values
        transformed = job.plan.on_inputs(lacking.reshape(weights.shape)).reshape(-1, width)
        return weights + _STRENGTH * solver.factor.solve(transformed).reshape(weights.shape)
