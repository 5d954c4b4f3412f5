"""GuidedQuant (arXiv:2505.07004): each token counts in a layer's Hessian by the squared gradient at its output."""

from __future__ import annotations

import numpy as np

from quantkit.algorithms.base import Algorithm, Statistic
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

_FLOOR = 0.1  # of the mean, since a token's gradient comes from one sampled label and may be small by chance


class GuidedQuant(Algorithm):
    name, title = "guidedquant", "token weights"
    statistics, min_tokens = Statistic.HESSIAN | Statistic.TOKEN_WEIGHTS, 0

    def applies_to(self, tensor: TensorInfo, settings: Settings) -> bool:
        return settings.gptq and tensor.role == "linear"


def token_weights(squared_gradients: np.ndarray) -> np.ndarray:
    """The factor on each token's inputs. Their squares have a mean of one."""
    if not 0 < (mean := squared_gradients.mean(dtype=np.float64)) < np.inf:
        return np.ones(len(squared_gradients), np.float32)
    return np.asarray(np.sqrt((squared_gradients / mean + _FLOOR) / (1 + _FLOOR)), np.float32)
