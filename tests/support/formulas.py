"""What each operation must give, as float64 formulas that share no code with any backend.

A sum comes with the error that float32 may make in it, which follows from the sizes of its terms.
"""

import math

import numpy as np

from quantkit.quant import QTensor

EPS = 2.0**-23
TINY = float(np.finfo(np.float32).tiny)


def assert_within(actual, expected, bound, note=""):
    assert actual.dtype == np.float32 and actual.shape == np.shape(expected), note
    excess = np.abs(actual - np.asarray(expected, np.float64)) - bound
    if not (excess <= TINY).all():
        at = np.unravel_index(np.argmax(np.nan_to_num(excess, nan=np.inf)), actual.shape)
        raise AssertionError(
            f"{note}: {(~(excess <= TINY)).sum()} of {actual.size} values are off; at {tuple(map(int, at))} "
            f"{actual[at]!r} is not {np.asarray(expected)[at]!r} within {np.broadcast_to(bound, actual.shape)[at]:.3g}"
        )


def sum_error(magnitude, terms):
    return (8 + math.sqrt(terms)) * EPS * magnitude


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.where(x > 0, x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
}


def activated(x, bound, activation):
    """No activation's slope passes 1.2, and each may be approximated to a few float32 steps at size 1."""
    own = 0 if activation in (None, "relu") else 8 * EPS * np.maximum(np.abs(x), 1)
    return ACTIVATIONS[activation](np.asarray(x, np.float64)), 1.2 * bound + own


def weight_values(weight):
    if not isinstance(weight, QTensor):
        return weight.astype(np.float64)
    owner = np.ix_(*(np.arange(size) // block for size, block in zip(weight.shape, weight.block_shape, strict=True)))
    zero = 0 if weight.zero_points is None else weight.zero_points[owner]
    return (weight.codes.astype(np.float64) - zero) * weight.scales[owner]


def fake_quantize_rows(x, plan):
    """Quantize and dequantize each row. The quantization is in float32, bit for bit as in the backends."""
    one, zero = np.float32(1), np.float32(0)
    low, high = np.minimum(x.min(1, keepdims=True), zero), np.maximum(x.max(1, keepdims=True), zero)
    if plan.activations == "static":
        scale = np.full_like(low, plan.scale)
    else:
        scale = (high - low) / np.float32(255) if plan.affine else np.abs(x).max(1, keepdims=True) / np.float32(127)
    inverse = np.divide(one, scale, out=np.zeros_like(scale), where=scale >= TINY)
    point = -128 - np.rint(low * inverse) if plan.affine and plan.activations == "dynamic" else plan.zero_point
    codes = np.clip(np.rint(x * inverse) + point, -128 if plan.affine else -127, 127)
    return (codes.astype(np.float64) - point) * scale


def _fake_quantize_blocks(x, plan, block):
    rows = x.reshape(-1, x.shape[-1])
    parts = [fake_quantize_rows(rows[:, start : start + block], plan) for start in range(0, rows.shape[1], block)]
    return np.hstack(parts).reshape(x.shape)


def _finished(y, magnitude, terms, extras):
    for extra in extras:
        if extra is not None:
            y, magnitude = y + extra, magnitude + np.abs(extra)
    return y, sum_error(magnitude, terms)


def linear(x, spec, activation=None, residual=None):
    x, w = spec.plan.on_inputs(x), weight_values(spec.weight)
    if spec.plan.activations != "float":
        x = _fake_quantize_blocks(x, spec.plan, spec.weight.block_shape[1])
    y, bound = _finished(x @ w.T, np.abs(x) @ np.abs(w).T, w.shape[1], (spec.bias, residual))
    if not spec.gated:
        return activated(y, bound, activation)
    half = len(w) // 2
    gate, gate_bound = activated(y[:, :half], bound[:, :half], activation)
    return gate * y[:, half:], 2 * (gate_bound * np.abs(y[:, half:]) + np.abs(gate) * bound[:, half:])


def _windows(x, kernel, stride, dilation=(1, 1)):
    """[batch, rows, columns, channels, kernel rows, kernel columns] of a padded image."""
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(1, 2))
    return view[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def conv(x, spec, activation=None, residual=None):
    x, w = spec.plan.on_inputs(x), weight_values(spec.weight)
    if spec.plan.activations != "float" and spec.blocked:
        x = _fake_quantize_blocks(x.reshape(-1, w.shape[1]), spec.plan, spec.weight.block_shape[1]).reshape(x.shape)
    elif spec.plan.activations != "float":
        x = fake_quantize_rows(x.reshape(len(x), -1), spec.plan).reshape(x.shape)
    padded = np.pad(x.astype(np.float64), ((0, 0), spec.padding[:2], spec.padding[2:], (0, 0)))
    windows = _windows(padded, w.shape[2:], spec.stride, spec.dilation)
    terms, shape = w[0].size, (*windows.shape[:3], len(w))
    patches = windows.reshape(-1, spec.groups, terms).transpose(1, 0, 2)
    kernels = w.reshape(spec.groups, -1, terms).transpose(0, 2, 1)
    y, magnitude = (z.transpose(1, 0, 2).reshape(shape) for z in (patches @ kernels, np.abs(patches) @ np.abs(kernels)))
    return activated(*_finished(y, magnitude, terms, (spec.bias, residual)), activation)


def pool_pixels(x, spec):
    rows, columns = spec.padding
    fill = -np.inf if spec.kind == "max" else 0
    padded = np.pad(x.astype(np.float64), ((0, 0), (rows, rows), (columns, columns), (0, 0)), constant_values=fill)
    windows = _windows(padded, spec.kernel or x.shape[1:3], spec.stride)
    if spec.kind == "max":
        return windows.max((4, 5)), 0
    return windows.mean((4, 5)), sum_error(np.abs(windows).mean((4, 5)), math.prod(windows.shape[4:]))


def norm(x, spec):
    x = x.astype(np.float64)
    runs = x.reshape(len(x), -1, spec.groups, x.shape[-1] // spec.groups) if spec.kind == "group" else x
    axes = (1, 3) if spec.kind == "group" else -1
    if spec.kind == "l2":
        centre, size = 0, np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), spec.eps)
    elif spec.kind == "rms":
        centre, size = 0, np.sqrt((x * x).mean(-1, keepdims=True) + spec.eps)
    else:
        centre, size = runs.mean(axes, keepdims=True), np.sqrt(runs.var(axes, keepdims=True) + spec.eps)
    gain, bias = 1 if spec.weight is None else spec.weight, 0 if spec.bias is None else spec.bias
    unit = ((runs - centre) / size).reshape(x.shape)
    # The mean is itself a float32 sum, so its error grows with the values, not with their spread.
    spread = np.broadcast_to(np.abs(runs).mean(axes, keepdims=True) / size, runs.shape).reshape(x.shape)
    return unit * gain + bias, EPS * ((16 * np.abs(unit) + 4 * spread) * np.abs(gain) + 2 * np.abs(bias))


def _positioned(heads, positions, head_norm, rotary):
    heads = norm(heads, head_norm)[0] if head_norm else heads
    if rotary is None:
        return heads
    half = len(rotary.frequencies)
    angles = np.outer(positions.astype(np.float32), rotary.frequencies).astype(np.float64)[:, None]
    turned = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * np.exp(1j * angles) * rotary.gain
    return np.concatenate([turned.real, turned.imag, heads[..., 2 * half :]], axis=-1)


def attention(qkv, spec, start=0):
    """One sequence, whose first position is `start`."""
    positions = start + np.arange(len(qkv))
    heads = qkv.astype(np.float64).reshape(len(qkv), -1, spec.head_dim)
    shared = np.arange(spec.heads) * spec.kv_heads // spec.heads
    q = _positioned(heads[:, : spec.heads], positions, spec.query_norm, spec.rotary).transpose(1, 0, 2)
    k = _positioned(heads[:, spec.heads + shared], positions, spec.key_norm, spec.rotary).transpose(1, 2, 0)
    v = heads[:, spec.heads + spec.kv_heads + shared].transpose(1, 0, 2)
    scores, ahead = q @ k * spec.scale, positions[None, :] - positions[:, None]
    if spec.softcap:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    if spec.relative_bias is not None:
        reach = spec.relative_bias.shape[1] // 2
        scores += spec.relative_bias[:, np.clip(ahead + reach, 0, 2 * reach)]
    lookahead = 0 if spec.causal else len(qkv) if spec.lookahead is None else spec.lookahead
    seen = (ahead <= lookahead) & (-ahead < (spec.window or len(qkv)))
    scores = np.where(seen, scores, -np.inf)
    sinks = np.full(spec.heads, -np.inf) if spec.sinks is None else spec.sinks
    scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))], axis=2)
    weights = np.exp(scores - scores.max(2, keepdims=True))
    weights = (weights / weights.sum(2, keepdims=True))[..., :-1]
    score_size = (np.abs(q) @ np.abs(k)).max(2, keepdims=True) * abs(spec.scale)
    bound = sum_error((weights @ np.abs(v)) * (1 + score_size), len(qkv))
    return tuple(z.transpose(1, 0, 2).reshape(len(qkv), -1) for z in (weights @ v, bound))
