"""Seeded models of transformers and timm that no built-in family runs, saved as those libraries save them."""

import json
import shutil

import timm
import torch
import transformers as tf
from safetensors.torch import save_file

_LABELS = {"num_labels": 10}
_TEXT = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 512}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 32, "share_att_key": True}
CLASSES = {
    "deberta-v2": (
        "DebertaV2ForSequenceClassification",
        {**_TEXT, **_RELATIVE, **_LABELS, "pooler_hidden_size": 128, "norm_rel_ebd": "layer_norm"},
    ),
    "opt": ("OPTForCausalLM", {**_TEXT, "ffn_dim": 512, "word_embed_proj_dim": 128}),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 112, "embed_dim": 64, "depths": [2, 2, 2], "num_heads": [2, 4, 8], **_LABELS},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [64, 96, 128, 256], "depths": [1, 1, 2, 1], **_LABELS},
    ),
    "efficientnet": (
        "EfficientNetForImageClassification",
        {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 112, **_LABELS},
    ),
}
PROCESSORS = {
    "swin": ("ViTImageProcessor", {"size": {"height": 112, "width": 112}}),
    "convnext": ("ConvNextImageProcessor", {"size": {"shortest_edge": 112}}),
    "efficientnet": ("EfficientNetImageProcessor", {"size": {"height": 112, "width": 112}}),
}
TIMM = {"mobilenetv3": "mobilenetv3_large_100", "timm-efficientnet": "efficientnet_b0"}
NAMES = (*CLASSES, *TIMM)


def save(name, folder, tokenizer=None, pixels=None):
    """Write the model, and return its module. `tokenizer` is a folder; `pixels` set the batch norms' statistics."""
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    if name in TIMM:
        module = _with_statistics(timm.create_model(TIMM[name], num_classes=10), pixels)
        settings = {key: module.pretrained_cfg[key] for key in ("mean", "std", "crop_pct", "interpolation")}
        config = {
            "architecture": TIMM[name],
            "num_classes": 10,
            "pretrained_cfg": settings | {"input_size": [3, 112, 112]},
        }
        (folder / "config.json").write_text(json.dumps(config))
        save_file(module.state_dict(), folder / "model.safetensors")
        return module
    class_name, settings = CLASSES[name]
    kind = getattr(tf, class_name)
    if name in PROCESSORS:
        getattr(tf, PROCESSORS[name][0])(**PROCESSORS[name][1]).save_pretrained(folder)
    else:
        settings = settings | {
            "vocab_size": tf.PreTrainedTokenizerFast.from_pretrained(tokenizer).backend_tokenizer.get_vocab_size()
        }
        for file in tokenizer.glob("tokenizer*.json"):
            shutil.copyfile(file, folder / file.name)
    module = kind(kind.config_class(**settings))
    module = _with_statistics(module, pixels) if name in PROCESSORS else module.eval()
    module.save_pretrained(folder)
    return module


def _with_statistics(module, pixels):
    """As initialized, a deep network's activations vanish. Batch norms that have seen data keep them alive."""
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            torch.nn.init.ones_(norm.weight)
    with torch.no_grad():
        module.train()(torch.randn(8, 3, 112, 112) if pixels is None else torch.tensor(pixels))
    return module.eval()
