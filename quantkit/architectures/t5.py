"""T5 and Flan-T5. Attention is not scaled, and has a bias for each bucket of distances."""

from __future__ import annotations

import math
import re

import numpy as np

from quantkit import nn
from quantkit.architectures.batch import Batch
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
from quantkit.architectures.heads import named_task
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.traits import DECODER_INPUTS, Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.backends.specs import AttentionSpec

_TASKS = dict.fromkeys(("ForConditionalGeneration", "WithLMHeadModel"), "seq2seq-lm")
_UNUSED = re.compile(r"EncDecAttention\.relative_attention_bias")  # in the first checkpoints


class _Layers:
    """Reads a model's layers, by the sizes in its config."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.weights, self.d_model, self.d_ff = weights, config.count("d_model", 512), config.count("d_ff", 2048)
        self.num_heads, self.d_kv = config.count("num_heads", 8), config.count("d_kv", 64, high=4096)
        self.eps = config.number("layer_norm_epsilon", 1e-6)
        self.buckets = config.count("relative_attention_num_buckets", 32, low=4, high=4096)
        self.max_distance = config.count("relative_attention_max_distance", 128, low=self.buckets // 2 + 1, high=2**16)
        kind = str(config.get("feed_forward_proj", "relu"))
        self.gated = kind.startswith("gated-")
        function = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        self.activation = config.activation("dense_act_fn", function)

    def norm(self, path: str) -> nn.RMSNorm:
        return self.weights.rms_norm(path, self.d_model, self.eps)

    def _projections(self, path: str) -> list[nn.Linear]:
        inner = self.num_heads * self.d_kv
        qkv = [self.weights.linear(f"{path}.{name}", inner, self.d_model, False) for name in "qkv"]
        return [*qkv, self.weights.linear(f"{path}.o", self.d_model, inner, False)]

    def attention_spec(self, stack: str) -> AttentionSpec:
        """All of a stack's layers take the relative bias of its first."""
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table, causal = self.weights.array(name, (self.buckets, self.num_heads)), stack == "decoder"
        bias = np.ascontiguousarray(table[_distance_buckets(self.buckets, self.max_distance, causal)].T)
        return AttentionSpec(self.num_heads, self.num_heads, self.d_kv, 1.0, causal, relative_bias=bias)

    def self_attention(self, path: str, spec: AttentionSpec) -> Sublayer:
        *qkv, output = self._projections(f"{path}.SelfAttention")
        return Sublayer(SelfAttention(nn.Fused(qkv), nn.Attention(spec), output), self.norm(f"{path}.layer_norm"), True)

    def cross_attention(self, path: str, index: int) -> Sublayer:
        query, *key_value, output = self._projections(f"{path}.EncDecAttention")
        layer = CrossAttention(query, nn.Fused(key_value), output, self.num_heads, 1.0, index)
        return Sublayer(layer, self.norm(f"{path}.layer_norm"), True)

    def mlp(self, path: str) -> Sublayer:
        names = ("wi_0", "wi_1") if self.gated else ("wi",)
        ups = [self.weights.linear(f"{path}.DenseReluDense.{name}", self.d_ff, self.d_model, False) for name in names]
        down = self.weights.linear(f"{path}.DenseReluDense.wo", self.d_model, self.d_ff, False)
        layer = Mlp(nn.Fused(ups, gated=True) if self.gated else ups[0], down, self.activation)
        return Sublayer(layer, self.norm(f"{path}.layer_norm"), True)


class T5(EncoderDecoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        named_task(config, _TASKS)
        weights.ignore(_UNUSED)
        read, depth = _Layers(config, weights), config.layer_count("num_layers", 6)
        shape = (config.count("vocab_size", 32128), read.d_model)
        # Only the models whose head is tied to the embedding scale its input.
        is_scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
        table = weights.shared(("shared", "encoder.embed_tokens", "decoder.embed_tokens"), shape)
        self.embedding, self.head = weights.table_and_head(
            table, "lm_head", shape, is_scaled or not weights.has("lm_head.weight")
        )
        spec, paths = read.attention_spec("encoder"), (f"encoder.block.{index}.layer" for index in range(depth))
        encoder = [EncoderBlock(read.self_attention(f"{path}.0", spec), read.mlp(f"{path}.1")) for path in paths]
        spec, decoder = read.attention_spec("decoder"), []
        for index in range(config.layer_count("num_decoder_layers", depth)):
            path = f"decoder.block.{index}.layer"
            attentions = read.self_attention(f"{path}.0", spec), read.cross_attention(f"{path}.1", index)
            decoder.append(CrossDecoderBlock(*attentions, read.mlp(f"{path}.2")))
        self.set_blocks(encoder, read.norm("encoder.final_layer_norm"), decoder)
        self.norm, self.output_multiplier = (
            read.norm("decoder.final_layer_norm"),
            read.d_model**-0.5 if is_scaled else 1,
        )
        self.traits = Traits(
            "seq2seq-lm",
            ("input_ids", "attention_mask", *DECODER_INPUTS),
            shape[0],
            eos_tokens=config.eos_tokens() or (1,),
            decoding=read_decoding(config, shape[0], None, start_token=0),
        )

    def embed_source(self, ops: Backend, source: Batch) -> Tensor:
        return self.embedding.forward(ops, source.values)

    def embed_target(self, ops: Backend, batch: Batch) -> Tensor:
        return self.embedding.forward(ops, batch.values)

    def finish(self, ops: Backend, x: State, batch: Batch) -> Tensor:
        return scaled(ops, self.norm.forward(ops, x[0]), self.output_multiplier)


def _distance_buckets(count: int, max_distance: int, causal: bool) -> np.ndarray:
    """The bucket of each key position - query position, from -max_distance to max_distance.

    Half of a side's buckets hold one distance each, and the others grow geometrically. The logarithms are float32, as
    in training, since some fall on the border of a bucket.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    side, distances = (count, np.maximum(-offsets, 0)) if causal else (count // 2, np.abs(offsets))
    exact = side // 2
    logarithms = np.log((np.maximum(distances, exact).astype(np.float32) / exact).astype(np.float64)).astype(np.float32)
    far = exact + (logarithms / math.log(max_distance / exact) * (side - exact)).astype(int)
    return np.where(distances < exact, distances, np.minimum(far, side - 1)) + (0 if causal else side * (offsets > 0))


MODEL_TYPES = {"t5": ModelType("T5", T5, "layer.0.SelfAttention.q.weight", tokenizer_class="T5", traced_for_onnx=True)}
