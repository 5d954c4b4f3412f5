"""The gradient rules of activation functions, norms, pooling and convolutions, over NumPy or CuPy arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from quantkit.backends import Backend, Tensor
from quantkit.backends.reference.matmul import taps
from quantkit.backends.specs import ConvSpec, NormSpec, PoolSpec
from quantkit.quant.arrays import Shape, namespace

_SIGMOID_GAINS = {"silu": 1.0, "quick_gelu": 1.702}
_TANH_GAIN, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def slope(ops: Backend, activation: str | None, x: Tensor, y: Tensor) -> Tensor:
    """The derivative of an activation function, whose value at `x` is `y`."""
    xp = namespace(x)
    if activation in _SIGMOID_GAINS:
        gain = _SIGMOID_GAINS[activation]
        sigmoid = ops.activate(x if gain == 1 else ops.scale(x, gain), "sigmoid")
        return (1 - sigmoid) * (y if gain == 1 else gain * y) + sigmoid
    if activation == "gelu":
        cdf = xp.where(abs(x) > 0.01, y / x, 0.5 + x * (_TANH_GAIN / 2))
        return cdf + x * xp.exp(x * x * -0.5) * (_TANH_GAIN / 2)
    if activation == "gelu_tanh":
        tanh = ops.activate(_TANH_GAIN * x * (1 + _CUBIC * x * x), "tanh")
        return (1 + tanh) * (0.5 + (_TANH_GAIN / 2) * x * (1 - tanh) * (1 + 3 * _CUBIC * x * x))
    if activation == "relu":
        return (x > 0).astype(np.float32)
    return xp.ones_like(x) if activation is None else 1 - y * y if activation == "tanh" else y * (1 - y)


def normalized(x: Tensor, spec: NormSpec) -> tuple[Tensor, Tensor]:
    """A norm over the last axis without its weight and bias, and what it divided by."""
    xp = namespace(x)
    x = x - x.mean(axis=-1, keepdims=True) if spec.kind == "layer" else x
    squares = xp.einsum("...i,...i->...", x, x)[..., None]
    divisor = xp.maximum(xp.sqrt(squares), spec.eps) if spec.kind == "l2" else xp.sqrt(squares / x.shape[-1] + spec.eps)
    return x / divisor, divisor


def norm_gradient(dy: Tensor, x: Tensor, spec: NormSpec) -> Tensor:
    xp, (unit, divisor) = namespace(x), normalized(x, spec)
    dy = dy if spec.weight is None else dy * xp.asarray(spec.weight)
    along = xp.einsum("...i,...i->...", dy, unit)[..., None] / (1 if spec.kind == "l2" else x.shape[-1])
    return ((dy - dy.mean(axis=-1, keepdims=True) if spec.kind == "layer" else dy) - unit * along) / divisor


def added_rows(dy: Tensor, rows: np.ndarray, x: Tensor) -> Tensor:
    """The gradient of `x` in x[rows]. Rows that repeat are added in turn, so the sums have a fixed order."""
    xp, rows = namespace(x), rows.ravel()
    dx, dy, left = xp.zeros(x.shape, np.float32), dy.reshape(-1, *x.shape[1:]), np.arange(len(rows))
    while len(left):
        distinct, first = np.unique(rows[left], return_index=True)
        dx[xp.asarray(distinct)] += dy[xp.asarray(left[first])]
        left = np.delete(left, first)
    return dx


def token_pooling_gradient(dy: Tensor, x: Tensor, offsets: np.ndarray, mode: str) -> Tensor:
    xp, parts = namespace(x), []
    for index, (start, stop) in enumerate(itertools.pairwise(offsets.tolist())):
        count, places = stop - start, xp.arange(1, stop - start + 1, dtype=np.float32)[:, None]
        shares = {
            "first": places == 1,
            "last": places == count,
            "max": places == x[start:stop].argmax(axis=0) + 1,
            "mean": xp.full_like(places, 1 / count),
            "mean_sqrt_len": xp.full_like(places, count**-0.5),
            "weighted_mean": places / places.sum(),
        }
        parts.append(shares[mode] * dy[index])
    return xp.concatenate(parts)


def pixel_pooling_gradient(dy: Tensor, y: Tensor, x: Tensor, spec: PoolSpec) -> Tensor:
    """Of equal maxima in a window, the first gets the gradient."""
    xp, (rows, columns), kernel = namespace(x), spec.padding, spec.kernel or x.shape[1:3]
    padded = xp.pad(x, ((0, 0), (rows, rows), (columns, columns), (0, 0)), constant_values=-np.inf)
    dx, is_open = xp.zeros_like(padded), xp.ones(y.shape, bool)

    def windows(images: Tensor) -> Iterator[Tensor]:
        return (pixels for _, _, pixels in taps(images, y.shape[1:3], kernel, spec.stride))

    for pixels, gradient in zip(windows(padded), windows(dx), strict=True):
        if spec.kind == "max":
            gradient += dy * (wins := is_open & (pixels == y))
            is_open &= ~wins
        else:
            gradient += dy / math.prod(kernel)
    return dx[:, rows : rows + x.shape[1], columns : columns + x.shape[2]]


def grouped_patches(dy: Tensor, kernel: np.ndarray, groups: int) -> Tensor:
    """The gradient of a grouped convolution's im2col rows, from that of its [pixels, outputs]."""
    xp = namespace(dy)
    weights = xp.asarray(kernel.astype(np.float32)).reshape(groups, len(kernel) // groups, kernel.shape[1], -1)
    return xp.einsum("rgo,gocp->rpgc", dy.reshape(len(dy), groups, -1), weights)


def from_patches(patches: Tensor, shape: Shape, spec: ConvSpec) -> Tensor:
    """Add the gradients of im2col rows back onto images of `shape`."""
    (top, bottom, left, right), kernel, size = spec.padding, spec.weight.shape[2:], spec.output_shape(shape)[1:3]
    dx = namespace(patches).zeros((shape[0], top + shape[1] + bottom, left + shape[2] + right, shape[3]), np.float32)
    patches = patches.reshape(shape[0], *size, *kernel, shape[3])
    for row, column, pixels in taps(dx, size, kernel, spec.stride, spec.dilation):
        pixels += patches[:, :, :, row, column]
    return dx[:, top : top + shape[1], left : left + shape[2]]
