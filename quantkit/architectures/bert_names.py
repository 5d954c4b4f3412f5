"""Where BERT and each of its relatives keep their tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantkit.architectures.blocks import BlockNames


@dataclass(frozen=True)
class LanguageHead:
    dense: str
    norm: str
    decoder: str
    bias_owner: str


@dataclass(frozen=True)
class Member:
    prefix: str
    vocabulary: int  # where the config gives none
    stack: str
    block: BlockNames
    pooler: str  # the layer between the class token and the classifier
    pooler_activation: str
    classifier: str
    masked_lm: LanguageHead


BERT = Member(
    prefix="bert.",
    vocabulary=30522,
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
    masked_lm=LanguageHead(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions",
    ),
)
ROBERTA = replace(
    BERT,
    prefix="roberta.",
    vocabulary=50265,
    pooler="classifier.dense",
    classifier="classifier.out_proj",
    masked_lm=LanguageHead("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head"),
)
MPNET = replace(
    ROBERTA,
    prefix="mpnet.",
    vocabulary=30527,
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
    masked_lm=LanguageHead("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector"),
)
MEMBERS = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, vocabulary=30522),
    "camembert": replace(ROBERTA, vocabulary=30522),
    "distilbert": DISTILBERT,
    "mpnet": MPNET,
}
