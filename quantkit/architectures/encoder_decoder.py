"""What T5, BART and Whisper share: cross-attention, and an encoder and a decoder as one list of blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture
from quantkit.architectures.batch import Batch, token_batch
from quantkit.architectures.config import Config
from quantkit.architectures.decoder_block import SelfAttention
from quantkit.architectures.traits import DECODER_INPUTS, Decoding, Traits
from quantkit.backends import Backend, Tensor
from quantkit.base.errors import InputError
from quantkit.graph import primitives

State = tuple[Tensor, Tensor]
"""The hidden states of the encoder and of the decoder, with those that the current blocks work on first."""


class Mlp(nn.Module):
    def __init__(self, up: nn.Linear | nn.Fused, down: nn.Linear, activation: str) -> None:
        self.up, self.down, self.activation = up, down, activation

    def forward(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down.forward(ops, self.up.forward(ops, x, self.activation), residual=residual)


class CrossAttention(nn.Module):
    """`index` counts the decoder's layers."""

    def __init__(
        self, query: nn.Linear, key_value: nn.Fused, output: nn.Linear, heads: int, scale: float, index: int
    ) -> None:
        self.query, self.key_value, self.output, self.scale, self.index = query, key_value, output, scale, index
        self.head_shape = (-1, heads, query.outputs // heads)

    def keys_and_values(self, ops: Backend, encoded: Tensor) -> list[Tensor]:
        halves = primitives.split(ops, self.key_value.forward(ops, encoded), [self.query.outputs] * 2)
        return [ops.reshape(half, self.head_shape) for half in halves]

    def forward(self, ops: Backend, x: Tensor, encoded: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert batch.sequences is not None and batch.source is not None and batch.source.sequences is not None
        keys, values = batch.memory[2 * self.index : 2 * self.index + 2] or self.keys_and_values(ops, encoded)
        queries = ops.reshape(self.query.forward(ops, x), self.head_shape)
        offsets = batch.sequences.offsets, batch.source.sequences.offsets
        attended = primitives.attention(ops, queries, keys, values, *offsets, self.scale)
        return self.output.forward(ops, ops.reshape(attended, (-1, self.query.outputs)), residual=residual)


class Sublayer(nn.Module):
    """A layer that is added to the residual stream, with a norm before the layer or after the sum."""

    def __init__(self, layer: SelfAttention | CrossAttention | Mlp, norm: nn.LayerNorm, norm_first: bool) -> None:
        self.layer, self.norm, self.norm_first = layer, norm, norm_first

    def forward(self, ops: Backend, x: Tensor, *arguments: Any) -> Tensor:
        layer: nn.Module = self.layer
        if self.norm_first:
            return layer.forward(ops, self.norm.forward(ops, x), *arguments, residual=x)
        return self.norm.forward(ops, layer.forward(ops, x, *arguments, residual=x))


class EncoderBlock(nn.Module):
    """The last one has `finish`, the encoder's final norm if any, and hands over to the decoder."""

    finish: nn.Module | None = None

    def __init__(self, attention: Sublayer, mlp: Sublayer) -> None:
        self.attention, self.mlp = attention, mlp

    def forward(self, ops: Backend, state: State, batch: Batch) -> State:
        x, decoder_x = state
        if not batch.memory:
            x = self.mlp.forward(ops, self.attention.forward(ops, x, batch.source))
            x = self.finish.forward(ops, x) if self.finish else x
        return (decoder_x, x) if self.finish else (x, decoder_x)


class CrossDecoderBlock(nn.Module):
    def __init__(self, attention: Sublayer, cross_attention: Sublayer, mlp: Sublayer) -> None:
        self.attention, self.cross_attention, self.mlp = attention, cross_attention, mlp

    def forward(self, ops: Backend, state: State, batch: Batch) -> State:
        x, encoded = state
        x = self.cross_attention.forward(ops, self.attention.forward(ops, x, batch), encoded, batch)
        return self.mlp.forward(ops, x), encoded


class EncoderDecoder(Architecture):
    """A subclass calls `set_blocks`, and defines `embed_source`, `embed_target` and `finish`."""

    def set_blocks(
        self, encoder: Sequence[EncoderBlock], final_norm: nn.LayerNorm | None, decoder: Sequence[CrossDecoderBlock]
    ) -> None:
        self.blocks = [*encoder[:-1], encoder[-1].copy_with(finish=final_norm or nn.Sequential()), *decoder]

    def embed_source(self, ops: Backend, source: Batch) -> Tensor:
        raise NotImplementedError

    def embed_target(self, ops: Backend, batch: Batch) -> Tensor:
        raise NotImplementedError

    def prepare_source(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        return token_batch(ops, inputs, self.traits)

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        """With no `decoder_input_ids`, the decoder reads its start token."""
        traits, decoding = self.traits, self.traits.decoding
        assert decoding is not None
        source = self.prepare_source(ops, {name: inputs[name] for name in inputs if name not in DECODER_INPUTS})
        count = len(inputs[traits.inputs[0]])
        target = {"input_ids": np.full((count, 1), decoding.start_token)}
        target |= {name.removeprefix("decoder_"): inputs[name] for name in DECODER_INPUTS if name in inputs}
        try:
            batch = token_batch(
                ops, target, Traits("causal-lm", vocabulary=traits.vocabulary, max_tokens=decoding.max_tokens)
            )
        except InputError as error:
            raise InputError(f"The decoder's inputs: {error}") from None
        if len(target["input_ids"]) != count:
            raise InputError(
                f"decoder_input_ids has {len(target['input_ids'])} rows, and {traits.inputs[0]} has {count}."
            )
        return replace(batch, source=source)

    def begin(self, ops: Backend, batch: Batch) -> State:
        assert batch.source is not None
        return None if batch.memory else self.embed_source(ops, batch.source), self.embed_target(ops, batch)

    def encoded(self, ops: Backend, batch: Batch) -> Batch:
        state = self.begin(ops, batch)
        for block in (block for block in self.blocks if isinstance(block, EncoderBlock)):
            state = block.forward(ops, state, batch)
        layers = (module for module in self.modules() if isinstance(module, CrossAttention))
        return replace(batch, memory=tuple(part for layer in layers for part in layer.keys_and_values(ops, state[1])))


def generation_config(config: Config) -> Config:
    """generation_config.json, or an older model's config.json, which has the same keys."""
    own = config.sibling("generation_config.json")
    return (
        own.with_defaults({key: config.get(key) for key in ("decoder_start_token_id", "eos_token_id")})
        if own.values
        else config
    )


def read_decoding(config: Config, vocabulary: int, positions: int | None, start_token: int) -> Decoding:
    """The settings that say which tokens may come. Those of beam search and its penalties are not read."""
    settings, ids = generation_config(config), {"low": 0, "high": vocabulary - 1}
    return Decoding(
        settings.count("decoder_start_token_id", start_token, **ids),
        positions,
        tuple((token,) for token in settings.counts("forced_bos_token_id", (), **ids)),
        settings.counts("suppress_tokens", (), low=0),
        settings.counts("begin_suppress_tokens", (), low=0),
    )
