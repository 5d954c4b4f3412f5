"""Finding self-attention among an imported graph's nodes, and running it on the fused kernel."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.imported.program import Operator, Program
from quantkit.architectures.imported.steps import Dense, Region, Reshape, Step, check_rows
from quantkit.backends import Backend, Packed, Sequences, Tensor
from quantkit.backends.specs import AttentionSpec
from quantkit.quant.arrays import namespace

_HEADS_FIRST, _KEYS_TRANSPOSED = [0, 2, 1, 3], [0, 2, 3, 1]
_MASKED = -1e4  # so far below the other scores that float32's softmax gives such a key no weight


class SelfAttention(Step):
    """Attention on q, k and v of [batch, tokens, heads, head size].

    Its inputs are those of `fallback`, and then any matrix that has q, k and v side by side already. `fallback` has the
    original nodes. They run where the kernel cannot: for cross-attention, or a mask that hides more than padding.
    """

    def __init__(self, fallback: Region, operands: Sequence[str], factors: Sequence[tuple[str | float, int]]) -> None:
        self.fallback, self.inputs, self.outputs = fallback, fallback.inputs, fallback.outputs
        self.operands, self.factors = tuple(operands), tuple(factors)  # q, k, v and any mask; scales and their powers

    def pack(self, ops: Backend) -> Packed:
        return functools.lru_cache(maxsize=4)(functools.partial(_kernel_and_sequences, ops))

    def forward(self, ops: Backend, *inputs: Any) -> Tensor:
        values = dict(zip(self.fallback.inputs, inputs, strict=False))
        q, k, v, *mask = (values[name] for name in self.operands)
        factors = [(ops.download(values[f]) if isinstance(f, str) else np.float64(f), n) for f, n in self.factors]
        fits = len(q.shape) == 4 and q.shape == k.shape == v.shape and 0 not in q.shape
        fits = fits and all(f.size == 1 and 1e-6 < f.item() < 1e6 for f, _ in factors)
        counts = _key_counts(ops.download(mask[0]) if mask else np.zeros(1), q.shape) if fits else None
        if counts is None:
            return self.fallback.forward(ops, *inputs[: len(values)])
        (batch, tokens, heads, size), scale = q.shape, math.prod(f.item() ** n for f, n in factors)
        kernel, sequences = self.packed(ops)(q.shape, scale)
        if counts.min() < tokens:
            sequences = replace(sequences, key_counts=ops.upload(counts))
        qkv = inputs[-1]
        if len(inputs) == len(values) or qkv.shape != (batch * tokens, 3 * heads * size):
            qkv = ops.concat([namespace(x).ascontiguousarray(x).reshape(batch * tokens, -1) for x in (q, k, v)])
        return ops.reshape(ops.attention(qkv, kernel, sequences), q.shape)


class QkvProjection(Step):
    """Three linear layers on one input as one matmul. Its outputs are that matrix, and a view of each layer's part."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self.layer = nn.Fused(layers)

    def forward(self, ops: Backend, x: Tensor) -> tuple[Tensor, ...]:
        first = self.layer.layers[0]
        check_rows(first, x)
        qkv = self.layer.forward(ops, ops.reshape(x, (-1, first.inputs)))
        parts = qkv.reshape(*x.shape[:-1], 3, first.outputs)
        return qkv, *(parts[..., index, :] for index in range(3))


def _kernel_and_sequences(ops: Backend, shape: tuple[int, ...], scale: float) -> tuple[Packed, Sequences]:
    batch, tokens, heads, size = shape
    return ops.pack_attention(AttentionSpec(heads, heads, size, scale)), Sequences.of(ops, [tokens] * batch)


def _key_counts(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """How many keys an additive mask leaves each sequence. None unless it hides just the last, from all queries."""
    batch, tokens, heads, _ = shape
    mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    if mask.ndim > 4 or any(
        n not in (1, whole) for n, whole in zip(mask.shape, (batch, heads, tokens, tokens), strict=True)
    ):
        return None
    if not mask.any():
        return np.full(batch, tokens)
    first = np.broadcast_to(mask[:, 0, 0], (batch, tokens))
    counts = (first == 0).sum(axis=1)
    is_padding = ((first <= _MASKED) == (np.arange(tokens) >= counts[:, None])).all() and counts.all()
    return counts if is_padding and (mask == mask[:, :1, :1]).all() else None


def fuse_projections(program: Program) -> None:
    """Make one matmul of each attention's q, k and v layers, if they share an input and feed no other kernel."""
    kernel_reads = Counter(name for step in program.steps if not isinstance(step, Operator) for name in step.inputs)
    changes: dict[Step, list[Step]] = {}
    for step in (step for step in program.steps if isinstance(step, SelfAttention)):
        reshapes = [each for name in step.operands[:3] if isinstance(each := program.producers.get(name), Reshape)]
        layers = [each for one in reshapes if isinstance(each := program.producers.get(one.inputs[0]), Dense)]
        forms = {(each.inputs, each.layer.inputs, each.layer.outputs, each.activation) for each in layers}
        if len(set(layers)) != 3 or len(forms) != 1 or len(layers[0].inputs) != 1 or layers[0].activation:
            continue
        names = [each.outputs[0] for each in (*layers, *reshapes)]
        if all(kernel_reads[name] == 1 and name not in program.outputs for name in names):  # kernels take no views
            fused = QkvProjection([each.layer for each in layers]).at(
                layers[0].inputs, [program.new_name(), *names[:3]]
            )
            changes |= {each: [fused] for each in layers} | {
                step: [step.at([*step.inputs, fused.outputs[0]], step.outputs)]
            }
    program.steps = list(dict.fromkeys(new for old in program.steps for new in changes.get(old, [old])))
    program.remove_unused()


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
