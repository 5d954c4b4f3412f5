"""ModernBERT: an encoder with RoPE and a gated MLP, whose attention is local in two of three layers."""

from __future__ import annotations

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.config import Config
from quantkit.architectures.decoder_block import DecoderBlock, SelfAttention
from quantkit.architectures.heads import ENCODER_TASKS, TaskHead, classifier, is_multi_label, named_task
from quantkit.architectures.llama import FULL, SLIDING
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.pipeline import embedding_head, has_pipeline
from quantkit.architectures.rotary import of_layer_type, rotary
from quantkit.architectures.traits import Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.backends.specs import AttentionSpec

_THETAS = {FULL: ("global_rope_theta", 160_000.0), SLIDING: ("local_rope_theta", 10_000.0)}


class ModernBert(Architecture):
    def __init__(self, config: Config, weights: Weights) -> None:
        weights.optional_prefixes("model.")
        tasks = ENCODER_TASKS | {"BertModel": "embeddings"}
        task = "embeddings" if has_pipeline(config) else named_task(config, tasks) or "masked-lm"
        shape = vocabulary, width = config.count("vocab_size", 50368), config.count("hidden_size", 768)
        if task == "masked-lm":
            bias = weights.bias("decoder", vocabulary, config.flag("decoder_bias", True))
            tied = config.flag("tie_word_embeddings", True)
            self.embedding, self.head = weights.table_and_head(
                "embeddings.tok_embeddings", "decoder", shape, tied, bias
            )
        else:
            self.embedding = weights.embedding("embeddings.tok_embeddings", *shape)
        self.embedding_norm = _norm(config, weights, "embeddings.norm")
        period, depth = config.count("global_attn_every_n_layers", 3), config.layer_count("num_hidden_layers", 22)
        kinds = config.per_layer(
            "layer_types", _THETAS, [SLIDING if index % period else FULL for index in range(depth)]
        )
        self.blocks = [_block(config, weights, index, kind) for index, kind in enumerate(kinds)]
        self.norm = _norm(config, weights, "final_norm")
        self.task_head, labels = (
            (embedding_head(config, width), ()) if task == "embeddings" else _head(config, weights, task)
        )
        self.traits = Traits(
            task,
            vocabulary=vocabulary,
            max_tokens=config.count("max_position_embeddings", 8192),
            labels=labels,
            multi_label=task == "text-classification" and is_multi_label(config),
        )

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        return self.embedding_norm.forward(ops, self.embedding.forward(ops, batch.values))

    def finish(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        return self.task_head.forward(ops, self.norm.forward(ops, x), batch)


def _norm(config: Config, weights: Weights, path: str) -> nn.LayerNorm:
    return weights.layer_norm(
        path, config.count("hidden_size", 768), config.number("norm_eps", 1e-5), config.flag("norm_bias", False)
    )


def _attention_spec(config: Config, layer_type: str) -> AttentionSpec:
    width = config.count("hidden_size", 768)
    heads = config.divisor("num_attention_heads", width, 12)
    own = of_layer_type(config, layer_type, config.get(*_THETAS[layer_type]), scaled=True)
    rope, _ = rotary(own, width // heads, config.count("max_position_embeddings", 8192))
    reach = config.count("local_attention", 128) // 2 if layer_type == SLIDING else None
    window = None if reach is None else reach + 1
    return AttentionSpec(heads, heads, width // heads, (width // heads) ** -0.5, False, window, rope, lookahead=reach)


def _block(config: Config, weights: Weights, index: int, layer_type: str) -> DecoderBlock:
    path, width, inner = f"layers.{index}", config.count("hidden_size", 768), config.count("intermediate_size", 1152)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    attention = SelfAttention(
        weights.linear(f"{path}.attn.Wqkv", 3 * width, width, attention_bias),
        nn.Attention(_attention_spec(config, layer_type)),
        weights.linear(f"{path}.attn.Wo", width, width, attention_bias),
    )
    mlp = nn.GatedMlp(
        nn.Fused([weights.linear(f"{path}.mlp.Wi", 2 * inner, width, mlp_bias)], gated=True),
        weights.linear(f"{path}.mlp.Wo", width, inner, mlp_bias),
        config.activation("hidden_activation", "gelu"),
    )
    before_attention = _norm(config, weights, f"{path}.attn_norm") if index else None
    return DecoderBlock(attention, mlp, [before_attention, None, _norm(config, weights, f"{path}.mlp_norm"), None])


def _head(config: Config, weights: Weights, task: str) -> tuple[TaskHead, tuple[str, ...]]:
    width = config.count("hidden_size", 768)
    dense = weights.linear("head.dense", width, width, config.flag("classifier_bias", False))
    layers = (
        dense,
        nn.Activation(config.activation("classifier_activation", "gelu")),
        _norm(config, weights, "head.norm"),
    )
    if task == "masked-lm":
        return TaskHead((), *layers), ()
    if task == "question-answering":
        return TaskHead((), *layers, weights.linear("classifier", 2, width)), ()
    last, labels = classifier(config, weights, "classifier", width)
    pooling = "mean" if config.choice("classifier_pooling", ("cls", "mean"), "cls") == "mean" else "first"
    return TaskHead([pooling] if task == "text-classification" else (), *layers, last), labels


MODEL_TYPES = {"modernbert": ModelType("ModernBERT", ModernBert, "layers.0.attn.Wqkv.weight", generic_tokenizer=True)}
