"""Plans for the language, vision and speech families, with the tensor names of their published checkpoints."""

from support import tiny_encoders, tiny_tokenizers
from support.tiny_plan import Plan, labelled

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_ANIMALS = ("ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "owl", "yak")
_MEAN, _DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_LLAMAS = {
    "llama": {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True},
    "mistral": {"architectures": ["MistralForCausalLM"], "tie_word_embeddings": False, "sliding_window": 8},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": False},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True, "head_dim": 32},
}


def _decoder_head(plan, head, width, tied):
    """`head` is None for a language model, or "classifier" or "embeddings"."""
    config = plan.files["config.json"]
    if head == "classifier":
        name = config["architectures"][0].removesuffix("ForCausalLM").removesuffix("LMHeadModel")
        config |= {"architectures": [f"{name}ForSequenceClassification"], "pad_token_id": 0, **labelled("a", "b", "c")}
        plan.layer("score", 3, width, bias=False)
    elif head == "embeddings":
        tiny_encoders.add_pipeline(plan, width, pooling=("lasttoken",))
    elif not tied:
        plan.layer("lm_head", config["vocab_size"], width, bias=False, gain=2)


def llama(kind, overrides):
    head = overrides.pop("head", None)
    config = {
        "model_type": kind,
        "vocab_size": tiny_tokenizers.VOCABULARY,
        **_SIZES,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **_LLAMAS[kind],
        **overrides,
    }
    plan = Plan(config, tiny_tokenizers.chat())
    width, hidden, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim, kv_heads = config.get("head_dim") or width // heads, config["num_key_value_heads"] or heads
    biased, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    plan.layer("model.embed_tokens", config["vocab_size"], width, bias=False, gain=2)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            plan.layer(f"{layer}.self_attn.{name}_proj", count * head_dim, width, bias=biased or kind == "qwen2")
            if kind == "qwen3" and name != "v":
                plan.norm(f"{layer}.self_attn.{name}_norm", head_dim, bias=False)
        plan.layer(f"{layer}.self_attn.o_proj", width, heads * head_dim, bias=biased)
        plan.layer(f"{layer}.mlp.gate_proj", hidden, width, bias=mlp_bias)
        plan.layer(f"{layer}.mlp.up_proj", hidden, width, bias=mlp_bias)
        plan.layer(f"{layer}.mlp.down_proj", width, hidden, bias=mlp_bias)
        plan.norm(f"{layer}.input_layernorm", width, bias=False)
        plan.norm(f"{layer}.post_attention_layernorm", width, bias=False)
    plan.norm("model.norm", width, bias=False)
    _decoder_head(plan, head, width, config["tie_word_embeddings"])
    return plan


def gpt2(overrides):
    head = overrides.pop("head", None)
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": tiny_tokenizers.VOCABULARY,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **overrides,
    }
    plan, width = Plan(config, tiny_tokenizers.gpt2()), config["n_embd"]
    hidden = config.get("n_inner") or 4 * width
    shapes = {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, hidden),
        "mlp.c_proj": (hidden, width),
    }
    plan.layer("transformer.wte", config["vocab_size"], width, bias=False, gain=2)
    plan.layer("transformer.wpe", config["n_positions"], width, bias=False)
    for layer in (f"transformer.h.{index}" for index in range(config["n_layer"])):
        for name, shape in shapes.items():
            plan.tensor(f"{layer}.{name}.weight", shape, shape[0] ** -0.5)
            plan.tensor(f"{layer}.{name}.bias", shape[1:], 0.1)
        plan.norm(f"{layer}.ln_1", width)
        plan.norm(f"{layer}.ln_2", width)
    plan.norm("transformer.ln_f", width)
    _decoder_head(plan, head, width, config.get("tie_word_embeddings", True))
    return plan


def _pair(size):
    return list(size) if isinstance(size, list | tuple) else [size, size]


def vit(overrides):
    config = {"model_type": "vit", "architectures": ["ViTForImageClassification"], **_SIZES, **labelled(*_ANIMALS)}
    config |= {"image_size": 32, "patch_size": 8, "num_channels": 3, "layer_norm_eps": 1e-12, **overrides}
    image, patch, width = _pair(config["image_size"]), _pair(config["patch_size"]), config["hidden_size"]
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": image[0], "width": image[1]}}
    processor |= {"do_resize": True, "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    plan = Plan(config, {"preprocessor_config.json": processor})
    bare = config["architectures"] == ["ViTModel"]
    prefix = "" if bare else "vit."
    tokens = 1 + (image[0] // patch[0]) * (image[1] // patch[1])
    plan.tensor(f"{prefix}embeddings.cls_token", (1, 1, width), 0.2)
    plan.tensor(f"{prefix}embeddings.position_embeddings", (1, tokens, width), 0.2)
    plan.layer(f"{prefix}embeddings.patch_embeddings.projection", width, config["num_channels"], *patch)
    names = (
        "attention.attention.query attention.attention.key attention.attention.value attention.output.dense "
        "intermediate.dense output.dense layernorm_before layernorm_after"
    )
    for index in range(config["num_hidden_layers"]):
        layer = f"{prefix}encoder.layer.{index}"
        plan.encoder_layer(layer, names, width, config["intermediate_size"], config.get("qkv_bias", True))
    plan.norm(f"{prefix}layernorm", width)
    plan.layer("pooler.dense" if bare else "classifier", width if bare else len(config["id2label"]), width, gain=2)
    return plan


def _residual_blocks(config):
    """For each block: its stage, its index, its kernels' shapes, and the shape of its shortcut's if it has one."""
    inputs, groups = config["embedding_size"], config.get("groups", 1)
    for stage, (outputs, depth) in enumerate(zip(config["hidden_sizes"], config["depths"], strict=True)):
        for index in range(depth):
            inner = outputs // 4
            kernels = [(inner, inputs, 1, 1), (inner, inner // groups, 3, 3), (outputs, inner, 1, 1)]
            if config["layer_type"] == "basic":
                kernels = [(outputs, inputs, 3, 3), (outputs, outputs, 3, 3)]
            strided = index == 0 and (stage > 0 or config.get("downsample_in_first_stage"))
            yield stage, index, kernels, (outputs, inputs, 1, 1) if strided or inputs != outputs else None
            inputs = outputs


def resnet(overrides):
    config = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"], **labelled(*_ANIMALS)}
    config |= {"num_channels": 3, "embedding_size": 32, "hidden_sizes": [128, 128], "depths": [1, 2]}
    config |= {"layer_type": "bottleneck", "hidden_act": "relu", **overrides}
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}, "crop_pct": 0.875}
    processor |= {"resample": 3, "do_resize": True, "do_normalize": True, "image_mean": _MEAN, "image_std": _DEVIATION}
    plan = Plan(config, {"preprocessor_config.json": processor})
    prefix = "" if config["architectures"] == ["ResNetModel"] else "resnet."

    def unit(path, shape):
        plan.layer(f"{prefix}{path}.convolution", *shape, bias=False)
        plan.batch_norm(f"{prefix}{path}.normalization", shape[0])

    unit("embedder.embedder", (config["embedding_size"], config["num_channels"], 7, 7))
    for stage, index, kernels, shortcut in _residual_blocks(config):
        for step, shape in enumerate(kernels):
            unit(f"encoder.stages.{stage}.layers.{index}.layer.{step}", shape)
        if shortcut:
            unit(f"encoder.stages.{stage}.layers.{index}.shortcut", shortcut)
    if prefix:
        plan.layer("classifier.1", len(config["id2label"]), config["hidden_sizes"][-1], gain=2)
    return plan


def plain_resnet(timm, overrides):
    """ResNet-18's layout at small widths, under torchvision's names. It takes the sizes of transformers' config."""
    sizes = {
        "embedding_size": 32,
        "hidden_sizes": [32, 32, 32, 64],
        "depths": [2] * 4,
        "layer_type": "basic",
        "groups": 1,
    }
    sizes |= {key: overrides.pop(key) for key in sizes if key in overrides}
    processing = {"input_size": [3, 64, 64], "interpolation": "bicubic", "crop_pct": 0.95, "crop_mode": "center"}
    config = {"architecture": "resnet18", "num_classes": len(_ANIMALS), "label_names": list(_ANIMALS)}
    config |= {"pretrained_cfg": processing | {"mean": _MEAN, "std": _DEVIATION}, **overrides}
    plan = Plan(config if timm else None)

    def unit(convolution, norm, shape):
        plan.layer(convolution, *shape, bias=False)
        plan.batch_norm(norm, shape[0])

    unit("conv1", "bn1", (sizes["embedding_size"], 3, 7, 7))
    for stage, index, kernels, shortcut in _residual_blocks(sizes):
        block = f"layer{stage + 1}.{index}"
        for step, shape in enumerate(kernels, 1):
            unit(f"{block}.conv{step}", f"{block}.bn{step}", shape)
        if shortcut:
            unit(f"{block}.downsample.0", f"{block}.downsample.1", shortcut)
    if config["num_classes"]:
        plan.layer("fc", config["num_classes"], sizes["hidden_sizes"][-1], gain=0.5)
    return plan


def wav2vec2(overrides):
    """With `parametrized=True`, the weight norm has torch's newer names."""
    gain, direction = "weight_g", "weight_v"
    if overrides.pop("parametrized", False):
        gain, direction = "parametrizations.weight.original0", "parametrizations.weight.original1"
    config = {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"], "vocab_size": 32, "pad_token_id": 0}
    config |= {"conv_dim": [32, 32, 32], "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8], "conv_bias": False}
    config |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2, "feat_extract_norm": "group"}
    config |= {**_SIZES, "mask_time_prob": 0.0, **overrides}
    extractor = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": True, "sampling_rate": 16000}
    extractor |= {"feature_size": 1, "padding_value": 0.0, "return_attention_mask": False}
    plan = Plan(config, {"preprocessor_config.json": extractor, **tiny_tokenizers.letters()})
    width, channels, taps = config["hidden_size"], 1, config["num_conv_pos_embeddings"]
    for index, (outputs, kernel) in enumerate(zip(config["conv_dim"], config["conv_kernel"], strict=True)):
        layer = f"wav2vec2.feature_extractor.conv_layers.{index}"
        plan.layer(f"{layer}.conv", outputs, channels, kernel, bias=config["conv_bias"], gain=1.5)
        if index == 0 or config["feat_extract_norm"] == "layer":
            plan.norm(f"{layer}.layer_norm", outputs)
        channels = outputs
    plan.norm("wav2vec2.feature_projection.layer_norm", channels)
    plan.layer("wav2vec2.feature_projection.projection", width, channels)
    positions = "wav2vec2.encoder.pos_conv_embed.conv"
    plan.tensor(f"{positions}.{gain}", (1, 1, taps), 0.3, mean=(width / taps) ** 0.5)
    plan.tensor(f"{positions}.{direction}", (width, width // config["num_conv_pos_embedding_groups"], taps), 0.3)
    plan.tensor(f"{positions}.bias", (width,), 0.1)
    plan.norm("wav2vec2.encoder.layer_norm", width)
    names = (
        "attention.q_proj attention.k_proj attention.v_proj attention.out_proj "
        "feed_forward.intermediate_dense feed_forward.output_dense layer_norm final_layer_norm"
    )
    for index in range(config["num_hidden_layers"]):
        plan.encoder_layer(f"wav2vec2.encoder.layers.{index}", names, width, config["intermediate_size"])
    plan.layer("lm_head", config["vocab_size"], width, gain=2)
    return plan
