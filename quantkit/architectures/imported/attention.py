"""Finding self-attention among an imported graph's nodes, and running it on the fused kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.architectures.imported.program import Operator, Program
from quantkit.architectures.imported.steps import Region, Step
from quantkit.backends import Backend, Packed, Sequences, Tensor
from quantkit.backends.specs import AttentionSpec
from quantkit.quant.arrays import namespace

_HEADS_FIRST, _KEYS_TRANSPOSED = [0, 2, 1, 3], [0, 2, 3, 1]
_MASKED = -1e4  # so far below the other scores that float32's softmax gives such a key no weight


class SelfAttention(Step):
    """Attention on q, k and v of [batch, tokens, heads, head size]. Its inputs are those of `fallback`.

    `fallback` has the original nodes. They run where the kernel cannot: for cross-attention, or a mask that differs
    from one query to the next.
    """

    def __init__(self, fallback: Region, operands: Sequence[str], factors: Sequence[tuple[str | float, int]]) -> None:
        self.fallback, self.inputs, self.outputs = fallback, fallback.inputs, fallback.outputs
        self.operands, self.factors = tuple(operands), tuple(factors)  # q, k, v and any mask; scales and their powers

    def pack(self, ops: Backend) -> Packed:
        return {}  # the kernel's settings, by heads, head size and scale

    def forward(self, ops: Backend, *inputs: Any) -> Tensor:
        values = dict(zip(self.fallback.inputs, inputs, strict=True))
        q, k, v, *mask = (values[name] for name in self.operands)
        factors = [(np.asarray(ops.download(values[f]) if isinstance(f, str) else f), n) for f, n in self.factors]
        fits = len(q.shape) == 4 and q.shape == k.shape == v.shape and 0 not in q.shape
        fits = fits and all(f.size == 1 and f.ndim <= 4 and 1e-6 < f.item() < 1e6 for f, _ in factors)
        visible = _visible_keys(ops, mask[0] if mask else None, q.shape) if fits else None
        if visible is None:
            return self.fallback.forward(ops, *inputs)
        scale, (batch, tokens, heads, size) = math.prod(f.item() ** n for f, n in factors), q.shape
        if not visible.all():  # one more dimension of each head adds the mask to the scores
            xp = namespace(q)
            bias = xp.asarray(np.where(visible, 0, 100 * _MASKED / scale).astype(np.float32))[:, :, None, None]
            added = (xp.broadcast_to(xp.asarray(x, xp.float32), (*q.shape[:3], 1)) for x in (1, bias, 0))
            q, k, v = (xp.concatenate(pair, axis=3) for pair in zip((q, k, v), added, strict=True))
        kernels, key = self.packed(ops), (heads, q.shape[3], scale)
        if key not in kernels:
            kernels[key] = ops.pack_attention(AttentionSpec(heads, heads, q.shape[3], scale))
        qkv = ops.concat([ops.reshape(x, (batch * tokens, -1)) for x in (q, k, v)])
        y = ops.reshape(ops.attention(qkv, kernels[key], Sequences.of(ops, [tokens] * batch)), q.shape)
        return namespace(y).ascontiguousarray(y[..., :size])


def _visible_keys(ops: Backend, mask: Tensor | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Which of [batch, tokens] keys an additive mask leaves visible. None unless it only hides keys from all queries."""
    batch, tokens, heads, _ = shape
    values = np.zeros(1) if mask is None else ops.download(mask)
    if values.ndim > 4:
        return None
    values = values.reshape((1,) * (4 - values.ndim) + values.shape)
    if any(size not in (1, whole) for size, whole in zip(values.shape, (batch, heads, tokens, tokens), strict=True)):
        return None
    first = values[:, :1, :1]
    visible = np.broadcast_to(first[:, 0, 0] == 0, (batch, tokens))
    plain = ((first == 0) | (first <= _MASKED)).all() and (values == first).all() and visible.any(axis=1).all()
    return visible if plain else None


def fuse_attention(program: Program, last: Step) -> list[Step] | None:
    """Match Transpose(MatMul(Softmax(MatMul(q, k) * scale + mask), v)), with each operand transposed to heads first."""
    if not isinstance(last, Operator) or last.op != "Transpose" or last.get("perm") != _HEADS_FIRST:
        return None
    mix = program.operator(last.input(0), "MatMul")
    softmax = mix and program.operator(mix.input(0), "Softmax")
    if not mix or not softmax or softmax.get("axis", -1 if program.graph.opset >= 13 else 1) not in (-1, 3):
        return None
    factors: list[tuple[str | float, int]] = []

    def unscaled(name: str) -> str:
        while (node := program.operator(name, "Mul", "Div")) and program.graph.dims(node.input(1)) in ((), (1,)):
            factor = program.scalar(node.input(1))
            factors.append((node.input(1) if factor is None else factor, 1 if node.op == "Mul" else -1))
            name = node.input(0)
        return name

    add = program.operator(softmax.input(0), "Add")
    if not (scores := program.operator(unscaled(add.input(0) if add else softmax.input(0)), "MatMul")):
        return None
    wanted = zip(
        (*map(unscaled, scores.inputs), mix.input(1)), (_HEADS_FIRST, _KEYS_TRANSPOSED, _HEADS_FIRST), strict=True
    )
    operands = [_before_transposes(program, name, order) for name, order in wanted] + ([add.input(1)] if add else [])
    computed = [factor for factor, _ in factors if isinstance(factor, str)]
    if not all(operands) or not program.graph.is_float(last.outputs[0]):
        return None
    fallback = program.region(program.ancestors(last.outputs, stop=[*operands, *computed]), last.outputs)
    return [SelfAttention(fallback, operands, factors)] if {*operands, *computed} <= {*fallback.inputs} else None


def _before_transposes(program: Program, name: str, wanted: list[int]) -> str:
    """The value that becomes this one if its axes are put in the `wanted` order. It is empty if there is none."""
    order = list(range(4))
    while (node := program.operator(name, "Transpose")) and len(perm := node.get("perm", ())) == 4:
        name, order = node.input(0), [perm[axis] for axis in order]
        if order == wanted:
            return name
    return ""
