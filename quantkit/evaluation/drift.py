"""How far the quantized model's state has moved from the float model's after each block of layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.architectures import Architecture
from quantkit.backends import Backend
from quantkit.data import Inputs
from quantkit.evaluation.weight_error import decibels


def block_drift(
    original: Architecture, quantized: Architecture, ops: Backend, batches: Sequence[Inputs], streamed: bool = False
) -> list[dict[str, Any]]:
    """`streamed`, it keeps no block's weights."""
    networks = (original, quantized)
    errors: list[list[np.ndarray]] = [[] for _ in original.blocks]
    for inputs in batches if errors else ():
        prepared = [network.prepare(ops, inputs) for network in networks]
        states = [network.begin(ops, batch) for network, batch in zip(networks, prepared, strict=True)]
        for index, found in enumerate(errors):
            for side, network in enumerate(networks):
                if streamed:
                    for each in networks:
                        each.release()
                states[side] = network.blocks[index].forward(ops, states[side], prepared[side])
            found.append(_relative_errors(*map(ops.download, states)))
    means = (float(np.concatenate(found).mean()) for found in errors)
    return [{"block": number, "sqnr_db": decibels(1.0, mean)} for number, mean in enumerate(means, 1)]


def _relative_errors(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Squared, for each token or image, so that the few tokens of huge activations do not stand for all."""
    rows = expected.reshape(len(expected), -1).astype(np.float64)
    with np.errstate(all="ignore"):
        noise, signal = np.square(rows - actual.reshape(rows.shape)).sum(axis=1), np.square(rows).sum(axis=1)
        return np.where(noise == 0, 0.0, noise / signal)
