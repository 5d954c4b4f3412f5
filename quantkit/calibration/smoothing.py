"""Smoothing: moving size between each input and its weights until neither is harder to round than the other.

Both rounding errors grow with (sum of x_j^2 m_j^2) * (sum of w_j^2 / m_j^2), which is least at m = (w^2 / x^2)^(1/4).
"""

from __future__ import annotations

import numpy as np

from quantkit.quant import Smooth

# An input that slept through calibration may wake later, so none counts as less than this share of the mean.
_INPUT_FLOOR = 0.05
_WEIGHT_FLOOR = 0.01
STEPS_PER_OCTAVE = 8


def smoothing(input_energy: np.ndarray, weight_energy: np.ndarray) -> Smooth | None:
    """One vector for all the layers on an input, given their summed `weight_energy`. None where either is all zero."""
    if not (input_energy.any() and weight_energy.any()):
        return None
    inputs = input_energy / input_energy.mean() + _INPUT_FLOOR
    weights = weight_energy / weight_energy.mean() + _WEIGHT_FLOOR
    octaves = np.log2(weights / inputs) / 4
    return from_steps(np.rint((octaves - octaves.mean()) * STEPS_PER_OCTAVE))


def from_steps(steps: np.ndarray) -> Smooth:
    """Multipliers lie on a grid too fine to cost accuracy, so that a byte can record one that is folded away."""
    return Smooth(np.exp2(np.clip(steps, -127, 127).astype(np.float64) / STEPS_PER_OCTAVE).astype(np.float32))


def to_steps(smooth: Smooth) -> np.ndarray:
    return np.rint(np.log2(smooth.multipliers) * STEPS_PER_OCTAVE).astype(np.int8)
