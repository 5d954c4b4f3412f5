"""Activation functions, norms, pooling and the comparison of logits. Statistics are taken in float64."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from quantkit.backends.protocol import LogitComparison
from quantkit.backends.reference.matmul import taps
from quantkit.backends.specs import NormSpec, PoolSpec


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    """NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, within 1e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x) / math.sqrt(2))
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    tail = series * np.exp(-x * x / 2) / 2
    return np.where(x < 0, tail, 1 - tail)


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: (x * _normal_cdf(x.astype(np.float64))).astype(np.float32),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}

TOKEN_POOLINGS = {
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(axis=0, dtype=np.float64),
    "max": lambda rows: rows.max(axis=0),
    "mean_sqrt_len": lambda rows: rows.sum(axis=0, dtype=np.float64) / math.sqrt(len(rows)),
    "weighted_mean": lambda rows: np.average(rows, axis=0, weights=np.arange(1.0, len(rows) + 1)),
}


def _grouped(x: np.ndarray, spec: NormSpec) -> np.ndarray:
    """Reshape to float64 [samples, pixels, groups, channels per group]. A norm reduces over axes 1 and 3."""
    samples, pixels = (len(x), math.prod(x.shape[1:-1])) if spec.kind == "group" else (math.prod(x.shape[:-1]), 1)
    return x.astype(np.float64).reshape(samples, pixels, spec.groups, x.shape[-1] // spec.groups)


def _mean(grouped: np.ndarray) -> np.ndarray:
    return grouped.sum(axis=(1, 3), keepdims=True) / (grouped.shape[1] * grouped.shape[3])


def _normalized(x: np.ndarray, spec: NormSpec) -> tuple[np.ndarray, np.ndarray]:
    grouped = _grouped(x, spec)
    if spec.kind in ("layer", "group"):
        grouped -= _mean(grouped)
    mean_square = _mean(grouped * grouped)
    if spec.kind == "l2":
        divisor = np.maximum(np.sqrt(mean_square * x.shape[-1]), spec.eps)
    else:
        divisor = np.sqrt(mean_square + spec.eps)
    return grouped / divisor, divisor


def norm(x: np.ndarray, spec: NormSpec) -> np.ndarray:
    y = _normalized(x, spec)[0].reshape(x.shape)
    if spec.weight is not None:
        y *= spec.weight
    if spec.bias is not None:
        y += spec.bias
    return y.astype(np.float32)


def group_norm_backward(x: np.ndarray, dy: np.ndarray, spec: NormSpec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x_hat, std = _normalized(x, spec)
    upstream = _grouped(dy, spec)
    dx_hat = upstream if spec.weight is None else upstream * spec.weight.reshape(spec.groups, -1)
    dx = (dx_hat - _mean(dx_hat) - x_hat * _mean(dx_hat * x_hat)) / std
    dweight, dbias = (upstream * x_hat).sum(axis=(0, 1)), upstream.sum(axis=(0, 1))
    return dx.reshape(x.shape).astype(np.float32), dweight.ravel().astype(np.float32), dbias.ravel().astype(np.float32)


def pool_pixels(x: np.ndarray, spec: PoolSpec) -> np.ndarray:
    size = spec.output_shape(x.shape)[1:3]
    rows, columns = spec.padding
    fill = -np.inf if spec.kind == "max" else 0
    padded = np.pad(x, ((0, 0), (rows, rows), (columns, columns), (0, 0)), constant_values=fill)
    windows = np.stack([pixels for _, _, pixels in taps(padded, size, spec.kernel or x.shape[1:3], spec.stride)])
    return windows.max(axis=0) if spec.kind == "max" else windows.mean(axis=0, dtype=np.float64).astype(np.float32)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    shifted[~np.isfinite(logits).all(axis=1)] = np.nan
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compare_logits(expected: np.ndarray, actual: np.ndarray, targets: np.ndarray) -> LogitComparison:
    log_p, log_q, rows = _log_softmax(expected), _log_softmax(actual), np.arange(len(targets))
    kl = np.maximum((np.exp(log_p) * (log_p - log_q)).sum(axis=1), 0)
    return LogitComparison(kl, -log_p[rows, targets], -log_q[rows, targets], expected.argmax(1), actual.argmax(1))
