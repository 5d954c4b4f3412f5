"""What transformers and sentence-transformers make of a model's folder, in float32. It needs them and torch."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file


def reference_model(folder):
    """A function from a dict of arrays to the array that `quantkit.load(folder)` should give."""
    path = folder / "config.json"
    config = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    name = config.get("architectures", [""])[0]
    if "model_type" not in config:
        model = plain_resnet(load_file(folder / "model.safetensors"))
    elif (folder / "modules.json").is_file() or (
        name.endswith("Model") and not name.startswith(("ViT", "ResNet", "GPT2", "Dinov2", "CLIP", "Siglip"))
    ):
        model = sentence_model(folder)
    else:
        model = transformers_model(folder, name)

    def run(inputs):
        tensors = {key: torch.as_tensor(value) for key, value in inputs.items()}
        with torch.inference_mode():
            if not isinstance(model, transformers.PreTrainedModel):
                return model(tensors)["sentence_embedding"][:, : model.truncate_dim].numpy()
            output = model(**tensors)
        if "logits_per_image" in output:
            return output.logits_per_image.numpy()
        if "start_logits" in output:
            output["logits"] = torch.stack([output.start_logits, output.end_logits], dim=-1)
        if "logits" not in output:
            return (output.last_hidden_state[:, 0] if name == "ViTModel" else output.pooler_output.flatten(1)).numpy()
        logits, mask = output["logits"], tensors.get("decoder_attention_mask", tensors.get("attention_mask"))
        return (logits * mask[..., None] if logits.ndim == 3 and mask is not None else logits).numpy()

    run.model = model
    return run


def transformers_model(folder, name):
    """Attention is eager, as the fused kind leaves out Gemma 2's soft cap."""
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = getattr(transformers, name).from_pretrained(folder, **settings)
    unused = "masked_spec_embed|vision|visual|projector|connector"
    assert not [key for key in loading["missing_keys"] if not re.search(unused, key)], loading
    return model.eval()


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32}).eval()


def plain_resnet(tensors):
    """transformers' ResNet, holding weights that have torchvision's names."""
    bottleneck = "layer1.0.conv3.weight" in tensors
    config = transformers.ResNetConfig(
        embedding_size=len(tensors["conv1.weight"]),
        hidden_sizes=[len(tensors[f"layer{stage}.0.conv{2 + bottleneck}.weight"]) for stage in (1, 2, 3, 4)],
        depths=[
            sum(bool(re.fullmatch(rf"layer{stage}\.\d+\.conv1\.weight", n)) for n in tensors) for stage in (1, 2, 3, 4)
        ],
        layer_type="bottleneck" if bottleneck else "basic",
        num_labels=len(tensors.get("fc.bias", "ab")),
    )
    model = transformers.ResNetForImageClassification(config)
    if "fc.bias" not in tensors:
        model.classifier = torch.nn.Flatten()
    state = {_transformers_name(name): tensor for name, tensor in tensors.items()}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d):  # transformers has no ResNeXt, but its layers can be given groups
            layer.groups = layer.in_channels // state[f"{name}.weight"].shape[1]
            layer.weight = torch.nn.Parameter(state[f"{name}.weight"])
    model.load_state_dict(state)
    return model.eval()


def _transformers_name(name):
    name = re.sub(r"^layer(\d)\.", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers.", name)
    for short, index, kind in (("conv", 0, "convolution"), ("bn", 1, "normalization")):
        name = re.sub(rf"^{short}1", f"resnet.embedder.embedder.{kind}", name)
        name = re.sub(rf"\.{short}(\d)", lambda found, kind=kind: f".layer.{int(found[1]) - 1}.{kind}", name)
        name = name.replace(f"downsample.{index}", f"shortcut.{kind}")
    return name.replace("fc.", "classifier.1.")


def greedy_ids(model, prompt, count):
    """By whole passes with no cache, and with no end token."""
    ids = torch.as_tensor(prompt)[None]
    with torch.inference_mode():
        for _ in range(count):
            ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    return ids[0, len(prompt) :].numpy()


def generated_ids(model, first_input, mask, count):
    """The first ids after an encoder-decoder's start token, by its own `generate`, which is made not to stop."""
    masks = {} if mask is None else {"attention_mask": torch.as_tensor(mask)}
    settings = {
        "max_new_tokens": count,
        "num_beams": 1,
        "use_cache": False,
        "eos_token_id": None,
        "return_dict_in_generate": True,
    }
    return model.generate(torch.as_tensor(first_input), **masks, **settings)["sequences"][:, 1 : 1 + count].numpy()
