"""Plans for BERT and its relatives under each head, with the tensor names that transformers saves."""

from support import tiny_tokenizers
from support.tiny_plan import Plan, labelled

FAMILIES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "distilbert": "DistilBert",
    "mpnet": "MPNet",
}
HEADS = {
    "embeddings": ("Model", {}),
    "classifier": ("ForSequenceClassification", labelled("negative", "positive")),
    "reranker": ("ForSequenceClassification", labelled("LABEL_0")),
    "masked-lm": ("ForMaskedLM", {}),
    "tagger": ("ForTokenClassification", labelled("O", "B-PER", "I-PER", "B-LOC", "I-LOC")),
    "answers": ("ForQuestionAnswering", {}),
}
_FEED_FORWARD = "intermediate.dense output.dense"
_LAYERS = {
    "bert": "attention.self.query attention.self.key attention.self.value attention.output.dense "
    f"{_FEED_FORWARD} attention.output.LayerNorm output.LayerNorm",
    "mpnet": "attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
    f"{_FEED_FORWARD} attention.LayerNorm output.LayerNorm",
    "distilbert": "attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
    "ffn.lin1 ffn.lin2 sa_layer_norm output_layer_norm",
}
_POOLING_KEYS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


def _config(family):
    shared = {"model_type": family, "vocab_size": tiny_tokenizers.VOCABULARY, "max_position_embeddings": 128}
    if family == "distilbert":
        return shared | {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 4, "activation": "gelu"}
    shared |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family == "bert":
        return shared | {"type_vocab_size": 2, "layer_norm_eps": 1e-12, "pad_token_id": 0}
    own = {"relative_attention_num_buckets": 32} if family == "mpnet" else {"type_vocab_size": 1}
    return shared | own | {"max_position_embeddings": 130, "layer_norm_eps": 1e-5, "pad_token_id": 1}


def _tokenizer(family):
    if "roberta" in family:
        return tiny_tokenizers.roberta() if family == "roberta" else tiny_tokenizers.unigram()
    return tiny_tokenizers.word_pieces(f"{FAMILIES[family]}Tokenizer")


def encoder(family, head, overrides):
    """An embedding model also takes `pooling`, `dense`, `normalize` and `extras`, as `add_pipeline` does."""
    ending, labels = HEADS[head or "embeddings"]
    pipeline = {key: overrides.pop(key) for key in ("pooling", "dense", "normalize", "extras") if key in overrides}
    config = {"architectures": [FAMILIES[family] + ending]} | _config(family) | labels | overrides
    plan = Plan(config, _tokenizer(family))
    width = config.get("dim") or config["hidden_size"]
    prefix = "" if ending == "Model" else f"{family.removeprefix('xlm-')}."
    _body(plan, family, prefix, config, width)
    if family != "distilbert" and (not prefix or (family == "bert" and ending == "ForSequenceClassification")):
        plan.layer(f"{prefix}pooler.dense", width, width)
    if head == "embeddings":
        add_pipeline(plan, width, **pipeline)
    elif head == "masked-lm":
        _language_head(plan, family, config, width)
    elif head == "answers":
        plan.layer("qa_outputs", 2, width, gain=2)
    elif head:
        pooled = {"bert": None, "distilbert": "pre_classifier"}.get(family, "classifier.dense")
        if head != "tagger" and pooled:
            plan.layer(pooled, width, width)
        last = "classifier.out_proj" if head != "tagger" and pooled == "classifier.dense" else "classifier"
        plan.layer(last, len(config["id2label"]), width, gain=2)
    return plan


def _body(plan, family, prefix, config, width):
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    for name, key in tables.items():
        if key in config:
            plan.layer(
                f"{prefix}embeddings.{name}_embeddings",
                config[key],
                width,
                bias=False,
                gain=2 if name == "word" else 0.7,
            )
    plan.norm(f"{prefix}embeddings.LayerNorm", width)
    if family == "mpnet":
        shape = (config["relative_attention_num_buckets"], config["num_attention_heads"])
        plan.tensor(f"{prefix}encoder.relative_attention_bias.weight", shape, 1)
    stack, layers, hidden = (
        ("transformer", "n_layers", "hidden_dim")
        if family == "distilbert"
        else ("encoder", "num_hidden_layers", "intermediate_size")
    )
    for index in range(config[layers]):
        plan.encoder_layer(
            f"{prefix}{stack}.layer.{index}", _LAYERS.get(family, _LAYERS["bert"]), width, config[hidden]
        )


def _language_head(plan, family, config, width):
    dense, norm, decoder, bias = {
        "bert": [f"cls.predictions.{name}" for name in ("transform.dense", "transform.LayerNorm", "decoder", "bias")],
        "distilbert": ["vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"],
    }.get(family, [f"lm_head.{name}" for name in ("dense", "layer_norm", "decoder", "bias")])
    plan.layer(dense, width, width)
    plan.norm(norm, width)
    plan.tensor(bias, (config["vocab_size"],), 0.5)
    if not config.get("tie_word_embeddings", True):
        plan.layer(decoder, config["vocab_size"], width, gain=2)


def modernbert(head, overrides):
    ending, labels = HEADS[head]
    config = {"architectures": [f"ModernBert{ending}"]} | _config("roberta") | {"model_type": "modernbert"} | labels
    config |= dict.fromkeys(("bos_token_id", "cls_token_id"), 0) | dict.fromkeys(("eos_token_id", "sep_token_id"), 2)
    config |= {"num_hidden_layers": 3, "local_attention": 8, "global_attn_every_n_layers": 2} | overrides
    plan, width, inner = Plan(config, tiny_tokenizers.roberta()), config["hidden_size"], config["intermediate_size"]
    prefix, norms = "" if ending == "Model" else "model.", ["embeddings.norm", "final_norm"]
    attention_bias, mlp_bias, norm_bias = (config.get(f"{key}_bias", False) for key in ("attention", "mlp", "norm"))
    plan.layer(f"{prefix}embeddings.tok_embeddings", config["vocab_size"], width, bias=False, gain=2)
    for index in range(config["num_hidden_layers"]):
        path = f"{prefix}layers.{index}"
        plan.layer(f"{path}.attn.Wqkv", 3 * width, width, bias=attention_bias)
        plan.layer(f"{path}.attn.Wo", width, width, bias=attention_bias)
        plan.layer(f"{path}.mlp.Wi", 2 * inner, width, bias=mlp_bias)
        plan.layer(f"{path}.mlp.Wo", width, inner, bias=mlp_bias)
        norms += [f"layers.{index}.{name}_norm" for name in ("mlp", "attn")[: 1 + bool(index)]]
    for name in norms:
        plan.norm(prefix + name, width, norm_bias)
    if head == "embeddings":
        add_pipeline(plan, width)
        return plan
    plan.layer("head.dense", width, width, bias=config.get("classifier_bias", False))
    plan.norm("head.norm", width, norm_bias)
    if head == "masked-lm":
        plan.tensor("decoder.bias", (config["vocab_size"],), 0.5)
    else:
        plan.layer("classifier", len(config.get("id2label", "ab")), width, gain=2)
    return plan


def add_pipeline(plan, width, pooling=("mean_tokens",), dense=None, normalize=True, extras=False):
    """The files of sentence-transformers. `pooling` names its modes, and `dense` is a Dense module's width.

    `extras` gives that module a residual, and adds a LayerNorm, a Dropout and truncation.
    """
    modes = {f"pooling_mode_{key}": key in pooling for key in _POOLING_KEYS}
    plan.files["1_Pooling/config.json"] = {"word_embedding_dimension": width, **modes}
    plan.files["sentence_bert_config.json"] = {"max_seq_length": 96, "do_lower_case": False}
    if dense:
        sizes = {"in_features": width * len(pooling), "out_features": dense, "bias": True}
        plan.files["2_Dense/config.json"] = sizes | {"activation_function": "torch.nn.modules.activation.Tanh"}
        plan.parts["2_Dense"] = Plan()
        plan.parts["2_Dense"].layer("linear", dense, width * len(pooling))
    if extras:
        plan.files["2_Dense/config.json"] |= {"use_residual": True, "activation_function": "torch.nn.GELU"}
        plan.parts["2_Dense"].layer("residual", dense, width * len(pooling), bias=False)
        plan.files["3_LayerNorm/config.json"], plan.files["4_Dropout/config.json"] = (
            {"dimension": dense},
            {"dropout": 0.2},
        )
        plan.parts["3_LayerNorm"] = Plan()
        plan.parts["3_LayerNorm"].norm("norm", dense)
        plan.files["config_sentence_transformers.json"] = {"truncate_dim": dense // 2}
    kinds = [
        "Transformer",
        "Pooling",
        *["Dense"] * bool(dense),
        *["LayerNorm", "Dropout"] * extras,
        *["Normalize"] * normalize,
    ]
    plan.files["modules.json"] = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
