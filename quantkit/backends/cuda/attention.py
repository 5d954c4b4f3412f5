"""Attention and its KV cache. The structs mirror those of kernels/cuda/attention.cuh and attention.cu."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from quantkit.backends.checks import check_indices, check_key_counts, check_matrix, check_shape
from quantkit.backends.cuda import graphs
from quantkit.backends.cuda.driver import card, ceil_div, launch, launch_flat
from quantkit.backends.cuda.memory import contiguous, empty, on_device, zeros
from quantkit.backends.protocol import Sequences, Tensor
from quantkit.backends.specs import AttentionSpec, NormSpec
from quantkit.base.errors import InputError

_FEW_QUERIES = 8  # in a sequence; a tile of 64 would be mostly idle
_TILE_WIDTHS = (32, 64, 128, 256)
_SLICE = 128  # elements of a head that one thread block computes
_SPLITS = 16  # thread blocks that share one query's keys in decoding, so that a single sequence fills the card


class _Layer(NamedTuple):
    relative_bias: Tensor
    sinks: Tensor
    heads: int
    kv_heads: int
    head_dim: int
    window: int
    max_distance: int
    lookahead: int
    scale: float
    softcap: float


class _Batch(NamedTuple):
    offsets: Tensor
    positions: Tensor
    key_counts: Tensor
    cache: Tensor
    sequences: int
    capacity: int


def _head_norm(norm: NormSpec | None) -> tuple[Tensor, Tensor, bool, float]:
    if norm is None:
        return None, None, False, 0.0
    return on_device(norm.weight), on_device(norm.bias), True, float(norm.eps)


def _tile_bytes(width: int) -> int:
    """The size of `Shared` in tiled_attention.cu."""
    return 4 * ((64 + 32) * (width + 16) + 32 * (min(width, _SLICE) + 4))


def _check_offsets(offsets: np.ndarray, count: int, longest: int, tokens: int) -> None:
    lengths = np.diff(offsets)
    if len(lengths) != count or offsets[0] != 0 or offsets[-1] != tokens or ((lengths < 1) | (lengths > longest)).any():
        raise InputError(f"The sequences do not cover these {tokens} tokens.")


def check_sequences(sequences: Sequences, tokens: int) -> None:
    graphs.verify(_check_offsets, sequences.offsets, sequences.count, sequences.longest, tokens)


class Attention:
    def __init__(self, spec: AttentionSpec) -> None:
        bias, rotary = spec.relative_bias, spec.rotary
        self.width, self.masked = int(spec.input_width), bool(spec.causal or spec.window)
        self.layer = _Layer(
            on_device(bias),
            on_device(spec.sinks),
            int(spec.heads),
            int(spec.kv_heads),
            int(spec.head_dim),
            int(spec.window or 0),
            0 if bias is None else bias.shape[1] // 2,
            0 if spec.causal else -1 if spec.lookahead is None else int(spec.lookahead),
            float(spec.scale),
            float(spec.softcap or 0),
        )
        rope = (
            (on_device(rotary.frequencies), rotary.frequencies.size, float(rotary.gain)) if rotary else (None, 0, 1.0)
        )
        self.head_transforms = rope, _head_norm(spec.query_norm), _head_norm(spec.key_norm)
        self.changes_heads = bool(rotary or spec.query_norm or spec.key_norm)
        fitting = (n for n in _TILE_WIDTHS if spec.head_dim <= n and _tile_bytes(n) <= card().shared_bytes)
        self.tile_width = None if spec.head_dim % 4 else next(fitting, None)

    def new_cache(self, sequences: int, capacity: int) -> Tensor:
        return zeros((sequences, 2, capacity, self.layer.kv_heads, self.layer.head_dim))

    def _batch(self, qkv: Tensor, sequences: Sequences, cache: Tensor) -> _Batch:
        check_matrix(qkv, self.width)
        check_shape(sequences.positions, qkv.shape[:1])
        check_sequences(sequences, len(qkv))
        if cache is not None:
            if len(cache) != sequences.count:
                raise InputError(f"This cache holds {len(cache)} sequences, not {sequences.count}.")
            if cache.shape[3:] != (self.layer.kv_heads, self.layer.head_dim):
                raise InputError("This cache was made for a layer with other heads.")
            graphs.verify(check_indices, sequences.positions, cache.shape[2], "Position")
        check_key_counts(sequences.key_counts, sequences.count, cache is None and not self.masked)
        offsets, positions = contiguous(sequences.offsets, np.int32), contiguous(sequences.positions, np.int32)
        key_counts = None if sequences.key_counts is None else contiguous(sequences.key_counts, np.int32)
        return _Batch(offsets, positions, key_counts, cache, sequences.count, 0 if cache is None else cache.shape[2])

    def __call__(self, qkv: Tensor, sequences: Sequences, cache: Tensor) -> Tensor:
        batch, layer, tokens = self._batch(qkv, sequences, cache), self.layer, len(qkv)
        placed = qkv = contiguous(qkv)
        if self.changes_heads or cache is not None:
            placed, warps = empty(qkv.shape), qkv.size // layer.head_dim
            launch_flat("attention.norm_and_rope", 32 * warps, qkv, placed, tokens, layer, batch, *self.head_transforms)
        y, slices = empty((tokens, layer.heads * layer.head_dim)), ceil_div(layer.head_dim, _SLICE)
        if self.tile_width and sequences.longest > _FEW_QUERIES:
            grid = ceil_div(sequences.longest, 64) * sequences.count * layer.heads, slices, 1
            kernel = f"tiled_attention.attend_{self.tile_width}"
            launch(kernel, grid, 128, placed, y, layer, batch, shared_bytes=_tile_bytes(self.tile_width))
        else:
            queries = tokens * layer.heads
            splits = _SPLITS if cache is not None and sequences.longest <= _FEW_QUERIES else 1
            partials = empty((queries, slices, splits, 2 + _SLICE))
            if slices == 1 and layer.head_dim % 4 == 0:
                sets = tokens * layer.kv_heads * ceil_div(layer.heads // layer.kv_heads, 4)
                launch("attention.attend_grouped", (sets, splits, 1), 256, placed, partials, layer, batch)
            else:
                launch("attention.attend_split", (queries, slices, splits), _SLICE, placed, partials, layer, batch)
            launch("attention.join_splits", (queries, slices, 1), _SLICE, partials, y, splits, layer)
        return y
