"""One range for a whole stream of values, and the static scale that spans it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quantkit.calibration.methods import method_of
from quantkit.calibration.statistics import Histogram
from quantkit.quant import InputPlan, Scheme, rounding
from quantkit.quant.settings import Settings


def choose_range(histogram: Histogram, settings: Settings, scheme: Scheme) -> tuple[float, float]:
    """The range that `scheme`'s codes should span. It includes zero."""
    low, high = min(histogram.low, 0.0), max(histogram.high, 0.0)
    return method_of(settings).for_stream(histogram, low, high, settings, scheme)


def static_plan(plan: InputPlan, histogram: Histogram, settings: Settings) -> InputPlan:
    """`plan` with a fixed scale, from the histogram of the inputs after its transforms."""
    scheme = Scheme("tensor", affine=plan.affine)
    low, high = (np.array(bound, np.float32) for bound in choose_range(histogram, settings, scheme))
    scale = rounding.ideal_scales(low, high, scheme)
    if scale == 0:  # an input that calibration never woke would be rounded to nothing
        return plan
    zero_point = rounding.zero_points_for(low, scale, scheme)
    return replace(
        plan, activations="static", scale=float(scale), zero_point=0 if zero_point is None else int(zero_point)
    )
