"""Static activation quantization: one int8 scale for a layer's inputs, fixed from their histogram."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quantkit.algorithms.base import Algorithm, CalibratedStage, Statistic
from quantkit.algorithms.ranges import choose_range
from quantkit.algorithms.statistics import Histogram
from quantkit.quant import InputPlan, Scheme, quantization
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings


class StaticActivations(Algorithm):
    name, title = "static", "static quantization"
    statistics, min_tokens = Statistic.HISTOGRAM, 250

    def applies_to(self, tensor: TensorInfo, settings: Settings) -> bool:
        return tensor.has_inputs

    def expected_plan(self, plan: InputPlan, tensor: TensorInfo, settings: Settings) -> InputPlan:
        return replace(plan, activations="static", scale=1.0)

    def calibrate(self, stage: CalibratedStage) -> None:
        jobs = stage.jobs_of(self)
        for job, histogram in zip(jobs, stage.histograms(jobs), strict=True):
            job.plan = static_plan(job.plan, histogram, job.settings)
            if job.settings.int8_residuals and job.plan.scale is not None and not job.plan.transforms:
                job.plan = replace(job.plan, int8_residual=job.matrix.info.role == "conv")


def static_plan(plan: InputPlan, histogram: Histogram, settings: Settings) -> InputPlan:
    """`plan` with a fixed scale, from the histogram of the inputs after its transforms."""
    scheme = Scheme("tensor", affine=plan.affine)
    low, high = (np.array(bound, np.float32) for bound in choose_range(histogram, settings, scheme))
    scale = quantization.scales_for(low, high, scheme)
    if scale == 0:  # an input that was always zero stays dynamic, or it could never be anything else
        return plan
    zero_point = quantization.zero_points_for(low, scale, scheme)
    stored = settings.scale_format.round(scale.reshape(1)).item()
    return replace(plan, activations="static", scale=stored, zero_point=0 if zero_point is None else int(zero_point))
