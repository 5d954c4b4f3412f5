"""Plans for the encoder-decoders, with the tensor names that transformers saves."""

from support import tiny_tokenizers
from support.tiny_plan import Plan, labelled

WHISPER_FRAMES = 100  # of one second
_STACKS = ("encoder", "decoder")
_BART_SIZES = {"vocab_size": tiny_tokenizers.VOCABULARY, "d_model": 64} | {
    f"{stack}_{key}": value
    for stack in _STACKS
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}


def t5(overrides):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "feed_forward_proj": "gated-gelu"}
    config |= {"vocab_size": tiny_tokenizers.VOCABULARY, "d_model": 64, "d_ff": 128, "num_heads": 4, "d_kv": 8}
    config |= {"num_layers": 2, "relative_attention_num_buckets": 32, "tie_word_embeddings": False}
    config |= {"decoder_start_token_id": 1, "pad_token_id": 1, "eos_token_id": 2, **overrides}
    plan, width, inner = Plan(config, tiny_tokenizers.unigram()), config["d_model"], config["d_ff"]
    plan.layer("shared", config["vocab_size"], width, bias=False, gain=4)
    if not config["tie_word_embeddings"]:
        plan.layer("lm_head", config["vocab_size"], width, bias=False, gain=2)
    for stack in _STACKS:
        shape = (config["relative_attention_num_buckets"], config["num_heads"])
        plan.tensor(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", shape, 1)
        plan.norm(f"{stack}.final_layer_norm", width, bias=False)
        for index in range(config.get(f"num_{stack}_layers", config["num_layers"])):
            kinds = ["SelfAttention", *["EncDecAttention"] * (stack == "decoder"), "DenseReluDense"]
            *attentions, mlp = (f"{stack}.block.{index}.layer.{at}.{kind}" for at, kind in enumerate(kinds))
            for path in attentions:
                for name in "qkv":
                    plan.layer(f"{path}.{name}", config["num_heads"] * config["d_kv"], width, bias=False, gain=0.7)
                plan.layer(f"{path}.o", width, config["num_heads"] * config["d_kv"], bias=False)
            for name in ("wi_0", "wi_1") if "gated" in config["feed_forward_proj"] else ("wi",):
                plan.layer(f"{mlp}.{name}", inner, width, bias=False)
            plan.layer(f"{mlp}.wo", width, inner, bias=False)
            for at in range(len(kinds)):
                plan.norm(f"{stack}.block.{index}.layer.{at}.layer_norm", width, bias=False)
    return plan


def _bart_layers(plan, config, key_bias):
    width = config["d_model"]
    for stack in _STACKS:
        for path in (f"model.{stack}.layers.{index}" for index in range(config[f"{stack}_layers"])):
            for attention in ("self_attn", "encoder_attn")[: 1 + (stack == "decoder")]:
                for name in ("q", "k", "v", "out"):
                    plan.layer(f"{path}.{attention}.{name}_proj", width, width, bias=key_bias or name != "k")
                plan.norm(f"{path}.{attention}_layer_norm", width)
            plan.layer(f"{path}.fc1", config[f"{stack}_ffn_dim"], width)
            plan.layer(f"{path}.fc2", width, config[f"{stack}_ffn_dim"])
            plan.norm(f"{path}.final_layer_norm", width)


def bart(classifies, overrides):
    name = "BartForSequenceClassification" if classifies else "BartForConditionalGeneration"
    config = {"model_type": "bart", "architectures": [name], **_BART_SIZES, "max_position_embeddings": 128}
    config |= {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": None}
    config |= (labelled("contradiction", "neutral", "entailment") if classifies else {}) | overrides
    plan, width = Plan(config, tiny_tokenizers.roberta()), config["d_model"]
    plan.layer("model.shared", config["vocab_size"], width, bias=False, gain=2)
    for stack in _STACKS:
        plan.layer(f"model.{stack}.embed_positions", config["max_position_embeddings"] + 2, width, bias=False, gain=2)
        plan.norm(f"model.{stack}.layernorm_embedding", width)
    _bart_layers(plan, config, key_bias=True)
    if classifies:
        plan.layer("classification_head.dense", width, width)
        plan.layer("classification_head.out_proj", len(config["id2label"]), width, gain=2)
    else:
        plan.tensor("final_logits_bias", (1, config["vocab_size"]), 0.5)
    return plan


def whisper(overrides):
    """It hears eight seconds, or with `seconds=` that many. Its special tokens are any of the tokenizer's ids."""
    seconds = overrides.pop("seconds", 8)
    config = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], **_BART_SIZES}
    config |= {"num_mel_bins": 16, "max_source_positions": seconds * WHISPER_FRAMES // 2, "max_target_positions": 40}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    config |= ids | {"begin_suppress_tokens": None} | overrides
    generation = ids | {
        "lang_to_id": {"<|en|>": 300, "<|fr|>": 301},
        "task_to_id": {"transcribe": 302, "translate": 303},
    }
    generation |= {"is_multilingual": True, "no_timestamps_token_id": 319, "forced_decoder_ids": [[1, None], [2, 302]]}
    generation |= {"suppress_tokens": list(range(3, 100)), "begin_suppress_tokens": [0, *range(100, 200)]}
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": seconds}
    extractor |= {"feature_size": config["num_mel_bins"]}
    files = {"generation_config.json": generation, "preprocessor_config.json": extractor}
    plan, width = Plan(config, files | tiny_tokenizers.chat()), config["d_model"]
    plan.layer("model.encoder.conv1", width, config["num_mel_bins"], 3, gain=2)
    plan.layer("model.encoder.conv2", width, width, 3, gain=2)
    plan.layer("model.encoder.embed_positions", config["max_source_positions"], width, bias=False)
    plan.layer("model.decoder.embed_positions", config["max_target_positions"], width, bias=False, gain=8)
    plan.layer("model.decoder.embed_tokens", config["vocab_size"], width, bias=False, gain=2)
    _bart_layers(plan, config, key_bias=False)
    for stack in _STACKS:
        plan.norm(f"model.{stack}.layer_norm", width)
    return plan
