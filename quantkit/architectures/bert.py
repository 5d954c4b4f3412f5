"""BERT and its relatives: RoBERTa, XLM-R, CamemBERT, DistilBERT and MPNet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.blocks import BlockConfig, BlockNames, read_blocks
from quantkit.architectures.config import Config
from quantkit.architectures.heads import ENCODER_TASKS, TaskHead, classifier, is_multi_label, named_task
from quantkit.architectures.model_type import GgufMapping, ModelType, require_for_gguf
from quantkit.architectures.pipeline import embedding_head, has_pipeline
from quantkit.architectures.traits import Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.backends.checks import check_indices
from quantkit.base.errors import InputError
from quantkit.quant import QTensor
from quantkit.quant.matrices import Weight

_TASKS = {
    **ENCODER_TASKS,
    "ForPreTraining": "masked-lm",
    **dict.fromkeys(("BertModel", "bertModel", "RobertaModel", "MPNetModel"), "embeddings"),
}


@dataclass(frozen=True)
class MaskedLmNames:
    dense: str
    norm: str
    decoder: str
    bias_owner: str


@dataclass(frozen=True)
class BertVariant:
    """The tensor names and defaults of one model type."""

    prefix: str
    vocab_size: int  # where the config gives none
    stack: str
    block: BlockNames
    pooler: str  # the layer between the class token and the classifier
    pooler_activation: str
    classifier: str
    masked_lm: MaskedLmNames


BERT = BertVariant(
    prefix="bert.",
    vocab_size=30522,
    stack="encoder.layer",
    block=BlockNames(
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        mlp_norm="output.LayerNorm",
    ),
    pooler="pooler.dense",
    pooler_activation="tanh",
    classifier="classifier",
    masked_lm=MaskedLmNames(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions",
    ),
)
ROBERTA = replace(
    BERT,
    prefix="roberta.",
    vocab_size=50265,
    pooler="classifier.dense",
    classifier="classifier.out_proj",
    masked_lm=MaskedLmNames("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head"),
)
MPNET = replace(
    ROBERTA,
    prefix="mpnet.",
    vocab_size=30527,
    block=replace(
        BERT.block,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
)
DISTILBERT = replace(
    BERT,
    prefix="distilbert.",
    stack="transformer.layer",
    block=BlockNames(
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
    pooler="pre_classifier",
    pooler_activation="relu",
    masked_lm=MaskedLmNames("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector"),
)


class ReindexedEmbedding(nn.Embedding):
    """An embedding whose row i is the stored row `rows[i]`, so that positions index it with no offset."""

    def __init__(self, embedding: nn.Embedding, rows: np.ndarray) -> None:
        super().__init__(embedding.source, path=embedding.path)
        self.rows = rows

    def load_weight(self, mapped: bool = False) -> Weight:
        weight = super().load_weight()
        return weight.take(self.rows, 0) if isinstance(weight, QTensor) else weight[self.rows]


class Bert(Architecture):
    def __init__(self, config: Config, weights: Weights, variant: BertVariant) -> None:
        weights.optional_prefixes(variant.prefix)
        task, c = _task(config, weights, variant), _block_config(config, weights, variant)
        shape = (config.count("vocab_size", variant.vocab_size), c.hidden_size)
        if task == "masked-lm":
            tied = config.flag("tie_word_embeddings", True)
            decoder, owner = variant.masked_lm.decoder, variant.masked_lm.bias_owner
            own_bias = weights.has(f"{decoder}.bias") and not (tied and weights.has(f"{owner}.bias"))
            bias = weights.bias(decoder if own_bias else owner, shape[0])
            self.embedding, self.head = weights.table_and_head("embeddings.word_embeddings", decoder, shape, tied, bias)
        else:
            self.embedding = weights.embedding("embeddings.word_embeddings", *shape)
        max_tokens, typed = self._read_positions_and_types(config, weights, variant, c.hidden_size)
        self.norm = weights.layer_norm("embeddings.LayerNorm", c.hidden_size, c.layer_norm_eps)
        self.blocks = read_blocks(c, weights, variant.stack, variant.block)
        self.task_head, labels = _task_head(config, weights, variant, c, task)
        inputs = ("input_ids", "attention_mask", *["token_type_ids"] * typed)
        multi_label = task == "text-classification" and is_multi_label(config)
        padding = None if self.padding_id is None else (self.padding_id, self.positions.outputs - 1)
        self.traits = Traits(task, inputs, shape[0], max_tokens, labels, multi_label, padding_position=padding)

    def _read_positions_and_types(
        self, config: Config, weights: Weights, variant: BertVariant, width: int
    ) -> tuple[int, bool]:
        """Read the position and token type embeddings. Return the longest sequence, and whether types are an input."""
        count = config.count("max_position_embeddings", 512)
        self.positions = weights.embedding("embeddings.position_embeddings", count, width)
        self.padding_id: int | None = None
        skipped = 0
        if variant not in (BERT, DISTILBERT):
            # Positions are counted from just past the padding's id, whose own row comes last here.
            self.padding_id = 1 if variant is MPNET else config.count("pad_token_id", 1, low=0, high=count - 2)
            skipped = self.padding_id + 1
            self.positions = ReindexedEmbedding(self.positions, np.roll(np.arange(count), -skipped))
        types = 0 if variant in (DISTILBERT, MPNET) else config.count("type_vocab_size", 2)
        self.types = weights.embedding("embeddings.token_type_embeddings", types, width) if types else None
        if self.types is not None and types == 1:
            self.types = ReindexedEmbedding(self.types, np.zeros(count, int))
        return count - skipped, types > 1

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        batch = super().prepare(ops, inputs)
        if self.types is not None and "token_type_ids" in inputs:
            check_indices(inputs["token_type_ids"][batch.mask], self.types.outputs, "Token type")
        return batch

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        positions = batch.sequences.positions if batch.positions is None else batch.positions
        x = self.embedding.forward(ops, batch.values)
        if self.types is not None:
            types = positions if isinstance(self.types, ReindexedEmbedding) else batch.token_types
            x = ops.add(x, self.types.forward(ops, types))
        return self.norm.forward(ops, ops.add(x, self.positions.forward(ops, positions)))

    def finish(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        return self.task_head.forward(ops, x, batch)


def _task(config: Config, weights: Weights, variant: BertVariant) -> str:
    if task := "embeddings" if has_pipeline(config) else named_task(config, _TASKS):
        return task
    if weights.has("classifier.weight") or weights.has(f"{variant.classifier}.weight"):
        raise InputError(
            f"{config.where}: lacks 'architectures', which must say whether the classifier is for sequences or tokens."
        )
    return "masked-lm" if weights.has(f"{variant.masked_lm.dense}.weight") else "embeddings"


def _block_config(config: Config, weights: Weights, variant: BertVariant) -> BlockConfig:
    config.choice("position_embedding_type", ("absolute",), "absolute")
    config.must_be_off("is_decoder", "add_cross_attention", "pruned_heads")
    if variant is DISTILBERT:
        width = config.count("dim", 768)
        sizes = (config.count("hidden_dim", 3072), config.divisor("n_heads", width, 12))
        return BlockConfig(
            config.layer_count("n_layers", 6), width, *sizes, 1e-12, config.activation("activation", "gelu")
        )
    c = BlockConfig.read(config, eps=1e-12)
    if variant is not MPNET:
        return c
    shape = (config.count("relative_attention_num_buckets", 32, low=32), c.num_attention_heads)
    embedding = weights.array("encoder.relative_attention_bias.weight", shape)
    return replace(c, relative_bias=np.ascontiguousarray(embedding[_distance_buckets()].T))


def _distance_buckets() -> np.ndarray:
    """MPNet's bucket for each key position - query position from -128 to 128.

    Each side has 16: one for each distance below 8, and then two for each doubling.
    """
    offsets = np.arange(-128, 129)
    distances = np.abs(offsets)
    doublings = np.searchsorted(64 * 2 ** np.arange(1, 8), distances**2, side="right")
    return np.where(distances < 8, distances, 8 + doublings) + 16 * (offsets > 0)


def _task_head(
    config: Config, weights: Weights, variant: BertVariant, c: BlockConfig, task: str
) -> tuple[TaskHead, tuple[str, ...]]:
    if task == "embeddings":
        return embedding_head(config, c.hidden_size), ()
    if task == "masked-lm":
        dense = weights.linear(variant.masked_lm.dense, c.hidden_size, c.hidden_size)
        activation = nn.Activation(c.hidden_act if variant in (BERT, DISTILBERT) else "gelu")
        return TaskHead(
            (), dense, activation, weights.layer_norm(variant.masked_lm.norm, c.hidden_size, c.layer_norm_eps)
        ), ()
    if task == "question-answering":
        return TaskHead((), weights.linear("qa_outputs", 2, c.hidden_size)), ()
    if task == "token-classification":
        last, labels = classifier(config, weights, "classifier", c.hidden_size)
        return TaskHead((), last), labels
    pooler = weights.linear(variant.pooler, c.hidden_size, c.hidden_size)
    last, labels = classifier(config, weights, variant.classifier, c.hidden_size)
    return TaskHead(["first"], pooler, nn.Activation(variant.pooler_activation), last), labels


def _gguf_hyperparameters(config: Config) -> dict[str, Any]:
    c = BlockConfig.read(config, eps=1e-12)
    require_for_gguf(config, c.hidden_act in ("gelu", "gelu_tanh"), f"the activation {c.hidden_act}")
    require_for_gguf(config, config.count("type_vocab_size", 2) > 1, "a single token type")
    return {
        "embedding_length": c.hidden_size,
        "feed_forward_length": c.intermediate_size,
        "attention.layer_norm_epsilon": c.layer_norm_eps,
        "attention.causal": False,
    }


_GGUF_NAMES = {
    "word_embeddings": "token_embd", "position_embeddings": "position_embd", "token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm", "query": "attn_q", "key": "attn_k", "value": "attn_v",
    "attention.output.dense": "attn_output", "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up", "output.dense": "ffn_down", "output.LayerNorm": "layer_output_norm",
}  # fmt: skip
_GGUF = GgufMapping("bert", _GGUF_NAMES, _gguf_hyperparameters, tokenizer_model="bert", tasks=("embeddings",))


def _model_type(family: str, variant: BertVariant, tokenizer_class: str) -> ModelType:
    signature_tensor = f"layer.0.{variant.block.qkv[0]}.weight"
    return ModelType(family, partial(Bert, variant=variant), signature_tensor, tokenizer_class=tokenizer_class)


MODEL_TYPES = {
    "bert": replace(_model_type("BERT or RoBERTa", BERT, "Bert"), gguf=_GGUF),
    "roberta": _model_type("BERT or RoBERTa", ROBERTA, "Roberta"),
    "xlm-roberta": _model_type("BERT or RoBERTa", replace(ROBERTA, vocab_size=30522), "XLMRoberta"),
    "camembert": _model_type("BERT or RoBERTa", replace(ROBERTA, vocab_size=30522), "Camembert"),
    "distilbert": _model_type("DistilBERT", DISTILBERT, "DistilBert"),
    "mpnet": _model_type("MPNet", MPNET, "MPNet"),
}
