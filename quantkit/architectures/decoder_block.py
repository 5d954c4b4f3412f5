"""The layers that Llama and the transformers after it are built from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from quantkit import nn
from quantkit.architectures.base import Batch
from quantkit.backends import Backend, Tensor


class SelfAttention(nn.Module):
    def __init__(self, qkv: nn.Fused | nn.Linear, mix: nn.Attention, output: nn.Linear) -> None:
        self.qkv, self.mix, self.output = qkv, mix, output

    def attend(self, ops: Backend, qkv: Tensor, batch: Batch) -> Tensor:
        """The input of `output`, from the output of `qkv`."""
        assert batch.sequences is not None
        return self.mix.forward(ops, qkv, batch.sequences, batch.caches.get(self.mix))

    def forward(self, ops: Backend, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        return self.output.forward(ops, self.attend(ops, self.qkv.forward(ops, x), batch), residual=residual)


class NormNames(NamedTuple):
    """The names of a block's norms, relative to the block. None stands for a norm that it lacks."""

    before_attention: str | None
    after_attention: str | None
    before_mlp: str | None
    after_mlp: str | None


class DecoderBlock(nn.Module):
    """Attention and then an MLP. Each is added to the residual stream, and may have a norm before it and after it."""

    def __init__(
        self,
        attention: nn.Module,
        mlp: nn.Module,
        norms: Sequence[nn.LayerNorm | None],
        residual_multiplier: float = 1.0,
    ) -> None:
        self.before_attention, self.attention, self.after_attention = norms[0], attention, norms[1]
        self.before_mlp, self.mlp, self.after_mlp = norms[2], mlp, norms[3]
        self.residual_multiplier = residual_multiplier

    def forward(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        def attention(ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
            return self.attention.forward(ops, x, batch, residual)

        x = self._add(ops, x, self.before_attention, attention, self.after_attention)
        return self._add(ops, x, self.before_mlp, self.mlp.forward, self.after_mlp)

    def _add(
        self,
        ops: Backend,
        x: Tensor,
        before: nn.LayerNorm | None,
        layer: Callable[..., Tensor],
        after: nn.LayerNorm | None,
    ) -> Tensor:
        normed = before.forward(ops, x) if before else x
        if after is None and self.residual_multiplier == 1:
            return layer(ops, normed, residual=x)
        y = after.forward(ops, layer(ops, normed)) if after else layer(ops, normed)
        return ops.add(x, scaled(ops, y, self.residual_multiplier))


def scaled(ops: Backend, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
