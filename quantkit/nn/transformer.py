"""Self-attention with its projections, and the layers that are built on it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from quantkit.backends import Backend, Cache, Sequences, Tensor
from quantkit.backends.specs import ACTIVATION_FUNCTIONS, AttentionSpec
from quantkit.base.errors import InputError, brief, check_choice, check_count, suggestion
from quantkit.nn.attention import Attention, SequenceModule
from quantkit.nn.linear import Fused, Linear
from quantkit.nn.module import float_vector
from quantkit.nn.norms import LayerNorm


class MultiHeadAttention(SequenceModule):
    """Multi-head self-attention. `qkv` projects to packed q, k and v. `relative_bias` is as in `AttentionSpec`."""

    def __init__(
        self,
        qkv: Linear | Fused,
        output: Linear,
        heads: int,
        causal: bool = False,
        *,
        scale: float | None = None,
        relative_bias: Any = None,
    ) -> None:
        self.qkv, self.output, self.heads, self.causal = qkv, output, heads, causal
        self.scale, self.relative_bias = scale, float_vector(relative_bias)
        width = output.inputs
        if width % check_count("heads", heads):
            raise InputError(f"{heads} heads do not divide a width of {width}.")
        if qkv.outputs != 3 * width:
            raise InputError(f"Queries, keys and values must be {3 * width} wide together, not {qkv.outputs}.")
        head_dim = width // heads
        factor = head_dim**-0.5 if scale is None else float(scale)
        self.mix = Attention(AttentionSpec(heads, heads, head_dim, factor, causal, relative_bias=self.relative_bias))

    def forward(
        self, ops: Backend, x: Tensor, sequences: Sequences, cache: Cache | None = None, residual: Tensor | None = None
    ) -> Tensor:
        attended = self.mix.forward(ops, self.qkv.forward(ops, x), sequences, cache)
        return self.output.forward(ops, attended, residual=residual)


class TransformerLayer(SequenceModule):
    """Attention and then an MLP, each with a residual. It is pre-norm if `norm_first`, and otherwise post-norm."""

    def __init__(
        self,
        attention: MultiHeadAttention,
        attention_norm: LayerNorm,
        up: Linear | Fused,
        down: Linear,
        mlp_norm: LayerNorm,
        activation: str = "gelu",
        norm_first: bool = False,
    ) -> None:
        check_choice("An activation", activation, ACTIVATION_FUNCTIONS)
        self.attention, self.attention_norm = attention, attention_norm
        self.up, self.down, self.mlp_norm = up, down, mlp_norm
        self.activation, self.norm_first = activation, norm_first

    def forward(self, ops: Backend, x: Tensor, sequences: Sequences, cache: Cache | None = None) -> Tensor:
        if self.norm_first:
            x = self.attention.forward(ops, self.attention_norm.forward(ops, x), sequences, cache, residual=x)
            return self._mlp(ops, self.mlp_norm.forward(ops, x), x)
        x = self.attention_norm.forward(ops, self.attention.forward(ops, x, sequences, cache, residual=x))
        return self.mlp_norm.forward(ops, self._mlp(ops, x, x))

    def _mlp(self, ops: Backend, x: Tensor, residual: Tensor) -> Tensor:
        return self.down.forward(ops, self.up.forward(ops, x, self.activation), residual=residual)


class TransformerEncoder(SequenceModule):
    def __init__(self, layers: Sequence[TransformerLayer], norm: LayerNorm | None = None) -> None:
        self.layers, self.norm = tuple(layers), norm

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, Any],
        heads: int,
        activation: str = "relu",
        norm_first: bool = False,
        eps: float = 1e-5,
    ) -> Self:
        """Build from the state dict of a torch.nn.TransformerEncoder. The defaults are torch's."""
        rest = dict(arrays)

        def take(stem: str) -> tuple[Any, Any]:
            if f"{stem}weight" not in rest:
                raise InputError(f"The arrays lack {stem}weight.{suggestion(f'{stem}weight', rest)}")
            return rest.pop(f"{stem}weight"), rest.pop(f"{stem}bias", None)

        def layer(at: str) -> TransformerLayer:
            names = ("self_attn.in_proj_", "self_attn.out_proj.", "linear1.", "linear2.")
            qkv, output, up, down = (Linear(*take(at + name)) for name in names)
            first, second = (LayerNorm(*take(at + name), eps) for name in ("norm1.", "norm2."))
            attention = MultiHeadAttention(qkv, output, heads)
            return TransformerLayer(attention, first, up, down, second, activation, norm_first)

        count = next(at for at in itertools.count(1) if not any(name.startswith(f"layers.{at}.") for name in rest))
        layers = [layer(f"layers.{index}.") for index in range(count)]
        norm = LayerNorm(*take("norm."), eps) if "norm.weight" in rest else None
        if rest:
            raise InputError(f"A TransformerEncoder has no place for the array {brief(next(iter(rest)))}.")
        return cls(layers, norm)

    @classmethod
    def seeded(
        cls,
        width: int,
        hidden: int,
        heads: int,
        layers: int,
        activation: str = "relu",
        norm_first: bool = False,
        seed: int = 0,
    ) -> Self:
        """Build with random weights and biases, uniform in +-1/sqrt(inputs). `hidden` is the MLP's inner width."""
        for name, size in (("width", width), ("hidden", hidden), ("layers", layers)):
            check_count(name, size)
        random = np.random.default_rng(seed)

        def linear(outputs: int, inputs: int) -> Linear:
            values = random.uniform(-(inputs**-0.5), inputs**-0.5, (outputs, inputs + 1))
            return Linear(values[:, :-1], values[:, -1])

        def layer() -> TransformerLayer:
            attention = MultiHeadAttention(linear(3 * width, width), linear(width, width), heads)
            first, second = (LayerNorm(np.ones(width), np.zeros(width)) for _ in range(2))
            up, down = linear(hidden, width), linear(width, hidden)
            return TransformerLayer(attention, first, up, down, second, activation, norm_first)

        return cls([layer() for _ in range(layers)])

    def forward(self, ops: Backend, x: Tensor, sequences: Sequences) -> Tensor:
        for layer in self.layers:
            x = layer.forward(ops, x, sequences)
        return x if self.norm is None else self.norm.forward(ops, x)
