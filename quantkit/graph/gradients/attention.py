"""The gradient of attention. As in FlashAttention, the weights are computed again, a tile of queries at a time."""

from __future__ import annotations

import numpy as np

from quantkit.backends import Backend, Sequences, Tensor
from quantkit.backends.specs import AttentionSpec, NormSpec, Rotary
from quantkit.execution import Threads
from quantkit.execution.blas import single_threaded
from quantkit.graph.gradients.rules import norm_gradient, normalized
from quantkit.quant.arrays import namespace

_QUERY_TILE = {"cpu": 64, "cuda": 1024}


def attention_gradient(
    ops: Backend, dy: Tensor, y: Tensor, qkv: Tensor, spec: AttentionSpec, sequences: Sequences
) -> Tensor:
    xp, offsets, positions = namespace(qkv), ops.download(sequences.offsets), ops.download(sequences.positions)
    key_counts = np.diff(offsets) if sequences.key_counts is None else ops.download(sequences.key_counts).clip(1)

    @np.errstate(all="ignore")
    def of_sequence(index: int) -> Tensor:
        rows = slice(*offsets[index : index + 2])
        heads, places = qkv[rows].reshape(-1, spec.heads + 2 * spec.kv_heads, spec.head_dim), positions[rows]
        q, k, v = xp.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
        queries = _rotated(_normed(q, spec.query_norm), places, spec.rotary, 1)
        keys = _rotated(_normed(k, spec.key_norm), places, spec.rotary, 1)
        upstream, outputs = (each[rows].reshape(q.shape) for each in (dy, y))
        dq, dk, dv = _softmax_attention(
            queries, keys, v, upstream, outputs, spec, int(key_counts[index]), _QUERY_TILE[ops.device]
        )
        dq, dk = (_rotated(each, places, spec.rotary, -1) for each in (dq, dk))
        dq = norm_gradient(dq, q, spec.query_norm) if spec.query_norm else dq
        dk = norm_gradient(dk, k, spec.key_norm) if spec.key_norm else dk
        return xp.concatenate([dq, dk, dv], axis=1).reshape(len(q), -1)

    with single_threaded():
        return xp.concatenate(list(Threads(min(ops.threads, sequences.count)).map(of_sequence, range(sequences.count))))


def _normed(heads: Tensor, spec: NormSpec | None) -> Tensor:
    if spec is None:
        return heads
    xp, unit = namespace(heads), normalized(heads, spec)[0]
    return unit * (1 if spec.weight is None else xp.asarray(spec.weight)) + (
        0 if spec.bias is None else xp.asarray(spec.bias)
    )


def _rotated(heads: Tensor, positions: np.ndarray, rotary: Rotary | None, direction: int) -> Tensor:
    """RoPE, or with a `direction` of -1, its transpose."""
    if rotary is None:
        return heads
    xp, half = namespace(heads), len(rotary.frequencies)
    angles = direction * (positions.astype(np.float32)[:, None, None] * rotary.frequencies).astype(np.float64)
    cos, sin = (xp.asarray(function(angles) * rotary.gain, np.float32) for function in (np.cos, np.sin))
    first, second, rest = xp.split(heads, [half, 2 * half], axis=2)
    return xp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)


def _softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, dy: Tensor, y: Tensor, spec: AttentionSpec, key_count: int, tile: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of one sequence's [tokens, heads, head size] queries, keys and values."""
    xp = namespace(q)
    ahead = 0 if spec.causal else len(q) if spec.lookahead is None else spec.lookahead
    behind = spec.window or len(q)
    keys, values = (xp.ascontiguousarray(each.swapaxes(0, 1)) for each in (k, v))
    dq, dk, dv = xp.zeros(q.shape, np.float32), xp.zeros_like(keys), xp.zeros_like(values)
    means = xp.einsum("thd,thd->th", dy, y)[..., None]  # of the weights' gradients, under those weights

    def by_kv_head(x: Tensor) -> Tensor:
        return x.swapaxes(0, 1).reshape(spec.kv_heads, -1, x.shape[2])

    for start in range(0, len(q), tile):
        rows = slice(start, min(start + tile, len(q)))
        seen = slice(max(start - behind + 1, 0), min(rows.stop + ahead, key_count))
        distance = xp.arange(seen.start, seen.stop) - xp.arange(rows.start, rows.stop)[:, None]
        queries, upstream = by_kv_head(q[rows] * np.float32(spec.scale)), by_kv_head(dy[rows])
        weights = (queries @ keys[:, seen].swapaxes(1, 2)).reshape(spec.heads, *distance.shape)
        if spec.softcap:
            capped = xp.tanh(weights / spec.softcap)
            weights = capped * spec.softcap
        if spec.relative_bias is not None:
            reach = spec.relative_bias.shape[1] // 2
            weights += xp.asarray(spec.relative_bias)[:, reach + distance.clip(-reach, reach)]
        weights += xp.where((distance > ahead) | (distance <= -behind), np.float32(-np.inf), np.float32(0))
        weights -= (peaks := weights.max(axis=2, keepdims=True))
        xp.exp(weights, out=weights)
        sinks = 0 if spec.sinks is None else xp.exp(xp.asarray(spec.sinks)[:, None, None] - peaks)
        weights *= 1 / (weights.sum(axis=2, keepdims=True) + sinks)
        weights = weights.reshape(spec.kv_heads, -1, distance.shape[1])
        dscores = upstream @ values[:, seen].swapaxes(1, 2)
        dscores -= by_kv_head(means[rows])
        dscores *= weights
        if spec.softcap:
            dscores *= 1 - capped.reshape(dscores.shape) ** 2
        dv[:, seen] += weights.swapaxes(1, 2) @ upstream
        dk[:, seen] += dscores.swapaxes(1, 2) @ queries
        dq[rows] = (dscores @ keys[:, seen]).reshape(spec.heads, -1, spec.head_dim).swapaxes(0, 1)
    return dq * np.float32(spec.scale), dk.swapaxes(0, 1), dv.swapaxes(0, 1)
