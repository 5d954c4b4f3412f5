"""Plans for DINOv2, CLIP and SigLIP, with the tensor names that transformers saves."""

from support import tiny_tokenizers
from support.tiny_plan import Plan, labelled

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_CLIP_LAYER = (
    "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj mlp.fc1 mlp.fc2 layer_norm1 layer_norm2"
)
_DINOV2_LAYER = (
    "attention.attention.query attention.attention.key attention.attention.value attention.output.dense "
    "mlp.fc1 mlp.fc2 norm1 norm2"
)


def dinov2(overrides):
    """Its position embedding is for larger images than its processor makes, as in the published models."""
    config = {"model_type": "dinov2", "architectures": ["Dinov2Model"], **_SIZES, "mlp_ratio": 2}
    config |= {"image_size": 56, "patch_size": 8, **labelled("cat", "dog", "bird"), **overrides}
    processor = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 36}, "do_center_crop": True}
    plan = Plan(config, {"preprocessor_config.json": processor | {"crop_size": {"height": 32, "width": 32}}})
    width, classifies = config["hidden_size"], config["architectures"] != ["Dinov2Model"]
    prefix = "dinov2." * classifies
    plan.tensor(f"{prefix}embeddings.cls_token", (1, 1, width), 0.2)
    plan.tensor(f"{prefix}embeddings.mask_token", (1, width), 0.2)
    plan.tensor(f"{prefix}embeddings.position_embeddings", (1, 1 + (config["image_size"] // 8) ** 2, width), 0.5)
    plan.layer(f"{prefix}embeddings.patch_embeddings.projection", width, 3, 8, 8)
    for path in (f"{prefix}encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        plan.encoder_layer(path, _DINOV2_LAYER, width, 2 * width, config.get("qkv_bias", True))
        for number in (1, 2):
            plan.tensor(f"{path}.layer_scale{number}.lambda1", (width,), 0.5, mean=0.5)
        if config.get("use_swiglu_ffn"):
            plan.draws = {name: draw for name, draw in plan.draws.items() if ".mlp.fc" not in name}
            plan.layer(f"{path}.mlp.weights_in", 2 * 88, width)
            plan.layer(f"{path}.mlp.weights_out", width, 88)
    plan.norm(f"{prefix}layernorm", width)
    if classifies:
        plan.layer("classifier", 3, 2 * width, gain=2)
    return plan


def clip(kind, overrides):
    """`kind` is "clip" or "siglip". `text=` changes the text tower's config."""
    is_clip, width = kind == "clip", _SIZES["hidden_size"]
    text = {**_SIZES, "intermediate_size": 128, "vocab_size": tiny_tokenizers.VOCABULARY, "max_position_embeddings": 40}
    text |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, **overrides.pop("text", {})}
    vision = {**_SIZES, "intermediate_size": 96, "image_size": 32, "patch_size": 8}
    name = "CLIP" if is_clip else "Siglip"
    config = {"model_type": kind, "architectures": [f"{name}Model"], "text_config": text, "vision_config": vision}
    size = {"size": {"shortest_edge": 32}, "crop_size": 32} if is_clip else {"size": {"height": 32, "width": 32}}
    files = {"preprocessor_config.json": {"image_processor_type": f"{name}ImageProcessor", **size}}
    plan = Plan(config | ({"projection_dim": 32} if is_clip else {}) | overrides, files | tiny_tokenizers.roberta())
    plan.layer("text_model.embeddings.token_embedding", text["vocab_size"], width, bias=False, gain=4)
    plan.layer("text_model.embeddings.position_embedding", text["max_position_embeddings"], width, bias=False)
    plan.layer("vision_model.embeddings.patch_embedding", width, 3, 8, 8, bias=not is_clip)
    plan.layer("vision_model.embeddings.position_embedding", 16 + is_clip, width, bias=False)
    for tower, own in {"text_model": text, "vision_model": vision}.items():
        for index in range(own["num_hidden_layers"]):
            plan.encoder_layer(f"{tower}.encoder.layers.{index}", _CLIP_LAYER, width, own["intermediate_size"])
    plan.norm("text_model.final_layer_norm", width)
    plan.norm("vision_model.post_layernorm", width)
    plan.tensor("logit_scale", () if is_clip else (1,), 0, mean=2.5)
    if is_clip:
        plan.tensor("vision_model.embeddings.class_embedding", (width,), 0.2)
        plan.norm("vision_model.pre_layrnorm", width)
        for projection in ("text_projection", "visual_projection"):
            plan.layer(projection, 32, width, bias=False)
        return plan
    plan.tensor("logit_bias", (1,), 0, mean=-1.5)
    plan.tensor("vision_model.head.probe", (1, 1, width), 1)
    plan.tensor("vision_model.head.attention.in_proj_weight", (3 * width, width), width**-0.5)
    plan.tensor("vision_model.head.attention.in_proj_bias", (3 * width,), 0.1)
    plan.norm("vision_model.head.layernorm", width)
    plan.layer("vision_model.head.attention.out_proj", width, width)
    plan.layer("vision_model.head.mlp.fc1", vision["intermediate_size"], width)
    plan.layer("vision_model.head.mlp.fc2", width, vision["intermediate_size"])
    plan.layer("text_model.head", width, width)
    return plan
