"""Attention, one sequence and one tile of queries at a time."""

from __future__ import annotations

import numpy as np

from quantkit.backends.reference.floats import norm
from quantkit.backends.specs import AttentionSpec, NormSpec, Rotary
from quantkit.execution.blas import single_threaded

_QUERY_TILE = 128


def _norm_and_rope(
    heads: np.ndarray, positions: np.ndarray, head_norm: NormSpec | None, rotary: Rotary | None
) -> np.ndarray:
    """Apply the QK norm and RoPE to queries or keys of [tokens, heads, head_dim]."""
    if head_norm:
        heads = norm(heads, head_norm)
    if not rotary:
        return heads
    half = len(rotary.frequencies)
    angles = (positions.astype(np.float32)[:, None, None] * rotary.frequencies).astype(np.float64)
    cos, sin = (np.cos(angles) * rotary.gain).astype(np.float32), (np.sin(angles) * rotary.gain).astype(np.float32)
    first, second, rest = np.split(heads, [half, 2 * half], axis=2)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)


def attend(
    qkv: np.ndarray, positions: np.ndarray, spec: AttentionSpec, kv_cache: np.ndarray | None, key_count: int | None
) -> np.ndarray:
    """Attention over one sequence. `kv_cache` is [2, capacity, kv_heads, head_dim], with keys before values."""
    heads = qkv.reshape(len(qkv), -1, spec.head_dim)
    queries, keys, values = np.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    queries = _norm_and_rope(queries, positions, spec.query_norm, spec.rotary)
    keys = _norm_and_rope(keys, positions, spec.key_norm, spec.rotary)
    keys, values, key_positions = keys[:key_count], values[:key_count], positions[:key_count]
    if kv_cache is not None:
        kv_cache[0, positions], kv_cache[1, positions] = keys, values
        key_positions = np.arange(positions[-1] + 1)
        keys, values = kv_cache[:, : len(key_positions)]
    keys, values = (np.repeat(array, spec.heads // spec.kv_heads, axis=1) for array in (keys, values))
    result = np.empty(queries.shape, np.float32)
    for start in range(0, len(qkv), _QUERY_TILE):
        tile = slice(start, start + _QUERY_TILE)
        distance = key_positions - positions[tile, None]
        with single_threaded():
            scores = queries[tile].transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * np.float32(spec.scale)
            if spec.softcap:
                scores = np.tanh(scores / spec.softcap) * spec.softcap
            if spec.relative_bias is not None:
                max_distance = spec.relative_bias.shape[1] // 2
                scores += spec.relative_bias[:, max_distance + np.clip(distance, -max_distance, max_distance)]
            masked = (spec.causal & (distance > 0)) | (distance <= -(spec.window or np.inf))
            scores[:, masked if spec.lookahead is None else masked | (distance > spec.lookahead)] = -np.inf
            weights = np.exp(scores - (peaks := scores.max(axis=2, keepdims=True)))
            sinks = 0 if spec.sinks is None else np.exp(spec.sinks[:, None, None] - peaks)
            weights /= weights.sum(axis=2, keepdims=True) + sinks
            result[tile] = (weights @ values.transpose(1, 0, 2)).transpose(1, 0, 2)
    return result.reshape(len(qkv), -1)
