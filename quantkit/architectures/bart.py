"""BART, which generates or classifies. Whisper has the same layers, with their norms first."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit import nn
from quantkit.architectures.batch import Batch, token_batch
from quantkit.architectures.bert import ReindexedEmbedding
from quantkit.architectures.config import Config
from quantkit.architectures.decoder_block import SelfAttention, scaled
from quantkit.architectures.encoder_decoder import (
    CrossAttention,
    CrossDecoderBlock,
    EncoderBlock,
    EncoderDecoder,
    Mlp,
    State,
    Sublayer,
    read_decoding,
)
from quantkit.architectures.heads import TaskHead, classifier, is_multi_label, named_task
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.traits import DECODER_INPUTS, Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.backends.specs import AttentionSpec
from quantkit.base.errors import InputError

_TASKS = {"ForConditionalGeneration": "seq2seq-lm", "ForSequenceClassification": "text-classification"}
_POSITION_OFFSET = 2


class BartLayers:
    """Reads the layers of the "encoder" or the "decoder", by the sizes in the config."""

    def __init__(self, config: Config, weights: Weights, stack: str, norm_first: bool, key_bias: bool = True) -> None:
        self.weights, self.stack, self.norm_first, self.key_bias = weights, stack, norm_first, key_bias
        self.d_model, self.ffn_dim = config.count("d_model"), config.count(f"{stack}_ffn_dim")
        self.heads = config.divisor(f"{stack}_attention_heads", self.d_model)
        self.head_dim, self.activation = self.d_model // self.heads, config.activation("activation_function", "gelu")
        self.paths = [f"{stack}.layers.{index}" for index in range(config.layer_count(f"{stack}_layers"))]

    def norm(self, path: str) -> nn.LayerNorm:
        return self.weights.layer_norm(path, self.d_model, 1e-5)

    def _projections(self, path: str) -> list[nn.Linear]:
        size, names = self.d_model, ("q", "k", "v", "out")
        return [self.weights.linear(f"{path}.{n}_proj", size, size, self.key_bias or n != "k") for n in names]

    def _self_attention(self, path: str) -> Sublayer:
        *qkv, output = self._projections(f"{path}.self_attn")
        spec = AttentionSpec(self.heads, self.heads, self.head_dim, self.head_dim**-0.5, self.stack == "decoder")
        layer = SelfAttention(nn.Fused(qkv), nn.Attention(spec), output)
        return Sublayer(layer, self.norm(f"{path}.self_attn_layer_norm"), self.norm_first)

    def _cross_attention(self, path: str, index: int) -> Sublayer:
        query, *key_value, output = self._projections(f"{path}.encoder_attn")
        layer = CrossAttention(query, nn.Fused(key_value), output, self.heads, self.head_dim**-0.5, index)
        return Sublayer(layer, self.norm(f"{path}.encoder_attn_layer_norm"), self.norm_first)

    def _mlp(self, path: str) -> Sublayer:
        up = self.weights.linear(f"{path}.fc1", self.ffn_dim, self.d_model)
        layer = Mlp(up, self.weights.linear(f"{path}.fc2", self.d_model, self.ffn_dim), self.activation)
        return Sublayer(layer, self.norm(f"{path}.final_layer_norm"), self.norm_first)

    def encoder_blocks(self) -> list[EncoderBlock]:
        return [EncoderBlock(self._self_attention(path), self._mlp(path)) for path in self.paths]

    def decoder_blocks(self) -> list[CrossDecoderBlock]:
        return [
            CrossDecoderBlock(self._self_attention(path), self._cross_attention(path, index), self._mlp(path))
            for index, path in enumerate(self.paths)
        ]


class _Positions(nn.Module):
    """Adds a stack's position embedding to the tokens', and normalizes the sum."""

    def __init__(self, read: BartLayers, count: int) -> None:
        stored = read.weights.embedding(f"{read.stack}.embed_positions", count + _POSITION_OFFSET, read.d_model)
        self.embedding = ReindexedEmbedding(stored, np.roll(np.arange(stored.outputs), -_POSITION_OFFSET))
        self.norm = read.norm(f"{read.stack}.layernorm_embedding")

    def forward(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        return self.norm.forward(ops, ops.add(x, self.embedding.forward(ops, batch.sequences.positions)))


class Bart(EncoderDecoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        task = named_task(config, _TASKS) or "seq2seq-lm"
        weights.optional_prefixes("model.")
        weights.ignore(re.compile(r"coder\.version$"))
        encoder, decoder = (BartLayers(config, weights, stack, norm_first=False) for stack in ("encoder", "decoder"))
        shape, positions = (
            (config.count("vocab_size", 50265), encoder.d_model),
            config.count("max_position_embeddings", 1024),
        )
        table = weights.shared(("shared", "encoder.embed_tokens", "decoder.embed_tokens"), shape)
        decoding = read_decoding(config, shape[0], positions, start_token=2)
        self.traits = Traits(task, vocabulary=shape[0], max_tokens=positions, eos_tokens=config.eos_tokens() or (2,))
        if task == "seq2seq-lm":
            bias = weights.array("final_logits_bias", (1, shape[0]))[0] if weights.has("final_logits_bias") else None
            tied = config.flag("tie_word_embeddings", True)
            self.embedding, self.head = weights.table_and_head(table, "lm_head", shape, tied, bias)
            self.task_head = TaskHead(())
            self.traits = replace(self.traits, inputs=(*self.traits.inputs, *DECODER_INPUTS), decoding=decoding)
        else:
            self.embedding = weights.embedding(table, *shape)
            last, labels = classifier(config, weights, "classification_head.out_proj", shape[1])
            dense = weights.linear("classification_head.dense", shape[1], shape[1])
            self.task_head = TaskHead(["last"], dense, nn.Activation("tanh"), last)
            self.traits = replace(self.traits, labels=labels, multi_label=is_multi_label(config))
        self.start_token = decoding.start_token
        self.embedding_multiplier = shape[1] ** 0.5 if config.flag("scale_embedding", False) else 1
        self.source_positions, self.target_positions = _Positions(encoder, positions), _Positions(decoder, positions)
        self.set_blocks(encoder.encoder_blocks(), None, decoder.decoder_blocks())

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        """A classifier's decoder reads the text again, one token behind, and is read at the text's end token."""
        if self.traits.decoding:
            return super().prepare(ops, inputs)
        source = token_batch(ops, inputs, self.traits)
        assert source.mask is not None
        ids, ends = inputs["input_ids"][source.mask], source.mask.sum(axis=1).cumsum()
        if not np.isin(ids[ends - 1], self.traits.eos_tokens).all():
            raise InputError(
                f"Each row must end with the end token, {self.traits.eos_tokens[0]}, and any padding be masked."
            )
        ids[ends - 1] = self.start_token
        return replace(source, values=ops.upload(np.roll(ids, 1)), source=source)

    def _embed(self, ops: Backend, batch: Batch, positions: _Positions) -> Tensor:
        return positions.forward(
            ops, scaled(ops, self.embedding.forward(ops, batch.values), self.embedding_multiplier), batch
        )

    def embed_source(self, ops: Backend, source: Batch) -> Tensor:
        return self._embed(ops, source, self.source_positions)

    def embed_target(self, ops: Backend, batch: Batch) -> Tensor:
        return self._embed(ops, batch, self.target_positions)

    def finish(self, ops: Backend, x: State, batch: Batch) -> Tensor:
        return self.task_head.forward(ops, x[0], batch)


MODEL_TYPES = {
    "bart": ModelType(
        "BART", Bart, "encoder.layernorm_embedding.weight", tokenizer_class="Roberta", traced_for_onnx=True
    )
}
