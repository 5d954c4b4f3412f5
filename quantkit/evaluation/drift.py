"""The error in the quantized model's hidden states after each block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.architectures import Architecture
from quantkit.architectures.tracing import interpreter
from quantkit.backends import Backend, on_host
from quantkit.data import Inputs
from quantkit.evaluation.weight_error import decibels


def block_drift(
    original: Architecture, quantized: Architecture, ops: Backend, batches: Sequence[Inputs], streamed: bool = False
) -> list[dict[str, Any]]:
    """The SQNR of the hidden states after each block. If `streamed`, only one block's weights are loaded at a time."""
    networks = (original, quantized)
    errors: list[list[np.ndarray]] = [[] for _ in original.blocks]
    for inputs in batches if errors else ():
        runs = [interpreter(network, ops, network.prepare(ops, inputs), by_stage=True) for network in networks]
        states = [run.run_stage(0) for run in runs]
        for stage, found in enumerate(errors, 1):
            for side, run in enumerate(runs):
                if streamed:
                    for network in networks:
                        network.release()
                states[side] = run.run_stage(stage, states[side])
            expected, actual = (np.atleast_1d(on_host(ops, state[0])) for state in states)
            if expected.shape == actual.shape and expected.size:  # in an imported graph, a shape may depend on values
                found.append(_relative_errors(expected, actual))
    means = {number: float(np.concatenate(found).mean()) for number, found in enumerate(errors, 1) if found}
    return [{"block": number, "sqnr_db": decibels(1.0, mean)} for number, mean in means.items()]


def _relative_errors(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """The squared relative error of each token or image, so that tokens with massive activations do not dominate."""
    rows = expected.reshape(len(expected), -1).astype(np.float64)
    with np.errstate(all="ignore"):
        noise, signal = np.square(rows - actual.reshape(rows.shape)).sum(axis=1), np.square(rows).sum(axis=1)
        return np.where(noise == 0, 0.0, noise / signal)
