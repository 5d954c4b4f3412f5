"""Attention and pooling. As in the engine, tokens are packed with no padding, so linear layers compute none."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantkit.backends.specs import AttentionSpec, NormSpec, Rotary
from quantkit.formats.onnx.builder import FLOAT, INT64, GraphBuilder, Operand
from quantkit.formats.onnx.norms import norm
from quantkit.graph.tracer import UntraceableError

_MASKED = -1e30


@dataclass(frozen=True)
class PaddedSequences:
    """The sequences as [count, longest], each from the left. A cell past its sequence's end repeats its last token."""

    g: GraphBuilder
    lengths: str
    ragged: bool

    @property
    def ends(self) -> str:
        return self.g("CumSum", self.lengths, 0)

    @property
    def offsets(self) -> str:
        return self.g("Concat", [0], self.ends, axis=0)

    @property
    def columns(self) -> str:
        return self.g("Range", 0, self.g("ReduceMax", self.lengths, keepdims=0), 1)

    @property
    def mask(self) -> str:
        return self.g("Less", self.columns, self.g("Unsqueeze", self.lengths, [1]))

    @property
    def rows(self) -> str:
        """The token in each cell."""
        g = self.g
        starts, lasts = (g("Unsqueeze", g("Sub", self.ends, less), [1]) for less in (self.lengths, 1))
        return g("Min", g("Add", starts, self.columns), lasts)

    def token_index(self, axis: int) -> str:
        """For each token, its sequence (axis 0) or its position (axis 1)."""
        return self.g("Gather", self.g("NonZero", self.mask), axis)


def attention(sequences: PaddedSequences, qkv: str, spec: AttentionSpec) -> str:
    if spec.softcap or spec.sinks is not None:
        raise UntraceableError("This model's attention has a soft cap or sinks, which the ONNX export does not write.")
    g, heads = sequences.g, np.arange(spec.heads)
    vectors = g("Reshape", qkv, [-1, spec.head_dim])
    firsts = g("Unsqueeze", g("Mul", sequences.rows, spec.heads + 2 * spec.kv_heads), [1])
    shared = spec.heads + heads // (spec.heads // spec.kv_heads)
    # One look-up pads, splits and transposes, to [count, heads, longest, head_dim].
    queries, keys, values = (
        g("Gather", vectors, g("Add", firsts, which[:, None])) for which in (heads, shared, shared + spec.kv_heads)
    )
    queries = _norm_and_rope(sequences, queries, spec.query_norm, spec.rotary, spec.head_dim)
    keys = _norm_and_rope(sequences, keys, spec.key_norm, spec.rotary, spec.head_dim)
    scores = g("Mul", g("MatMul", queries, g("Transpose", keys, perm=(0, 1, 3, 2))), float(spec.scale))
    distance = g("Sub", sequences.columns, g("Unsqueeze", sequences.columns, [1]))
    if spec.relative_bias is not None:
        reach = spec.relative_bias.shape[1] // 2
        entries = g("Add", g("Clip", distance, -reach, reach), reach)
        scores = g("Add", scores, g("Gather", spec.relative_bias, entries, axis=1))
    masks = [g("Unsqueeze", sequences.mask, [1, 2])] if sequences.ragged else []
    masks += [g("LessOrEqual", distance, 0)] if spec.causal else []
    masks += [g("Greater", distance, -spec.window)] if spec.window else []
    masks += [] if spec.lookahead is None else [g("LessOrEqual", distance, spec.lookahead)]
    for condition in masks:
        scores = g("Add", scores, g("Where", condition, 0.0, _MASKED))
    attended = g("Reshape", g("MatMul", g("Softmax", scores), values), [-1, spec.head_dim])
    sequence, position = (g("Unsqueeze", sequences.token_index(axis), [1]) for axis in (0, 1))
    back = g("Add", g("Mul", g("Add", g("Mul", sequence, spec.heads), heads), g("Shape", sequences.columns)), position)
    return g("Reshape", g("Gather", attended, back), [-1, spec.heads * spec.head_dim])


def _norm_and_rope(
    sequences: PaddedSequences, x: str, head_norm: NormSpec | None, rotary: Rotary | None, head_dim: int
) -> str:
    g = sequences.g
    if head_norm:
        x = norm(g, x, head_norm, head_dim)
    if not rotary:
        return x
    half = len(rotary.frequencies)
    angles = g("Mul", g("Unsqueeze", g("Cast", sequences.columns, to=FLOAT), [1]), rotary.frequencies)
    cos, sin = (g("Mul", g(op, angles), float(rotary.gain)) for op in ("Cos", "Sin"))
    first, second, rest = (g("Slice", x, [a], [b], [3]) for a, b in ((0, half), (half, 2 * half), (2 * half, head_dim)))
    rotated = (
        g("Sub", g("Mul", first, cos), g("Mul", second, sin)),
        g("Add", g("Mul", second, cos), g("Mul", first, sin)),
    )
    return g("Concat", *rotated, *[rest] * (2 * half < head_dim), axis=3)


def pool_tokens(sequences: PaddedSequences, x: str, mode: str) -> str:
    g = sequences.g
    if mode in ("first", "last"):
        return g("Gather", x, g("Sub", sequences.ends, sequences.lengths if mode == "first" else 1))
    cells = g("Gather", x, sequences.rows)
    if mode == "max":
        return g("ReduceMax", cells, [1], keepdims=0)
    each: Operand = g("Add", sequences.columns, 1) if mode == "weighted_mean" else 1
    weights = g("Cast", g("Mul", g("Cast", sequences.mask, to=INT64), each), to=FLOAT)
    total = g("ReduceSum", weights, [1])
    sums = g("Squeeze", g("MatMul", g("Unsqueeze", weights, [1]), cells), [1])
    return g("Div", sums, g("Sqrt", total) if mode == "mean_sqrt_len" else total)
