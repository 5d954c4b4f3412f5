"""The built-in families, by config.json's `model_type`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from quantkit.architectures import (
    bart,
    bert,
    clip,
    dinov2,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mixtral,
    modernbert,
    olmo,
    phi,
    qwen,
    qwen3_5,
    resnet,
    smollm3,
    t5,
    vit,
    wav2vec2,
    whisper,
)
from quantkit.architectures.base import UnknownArchitectureError
from quantkit.architectures.config import Config
from quantkit.architectures.custom import Factory
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.wrappers import language_model_config
from quantkit.base.errors import brief, warn

MODEL_TYPES: dict[str, ModelType] = {
    **llama.MODEL_TYPES,
    **qwen.MODEL_TYPES,
    **qwen3_5.MODEL_TYPES,
    **gemma.MODEL_TYPES,
    **gemma4.MODEL_TYPES,
    **phi.MODEL_TYPES,
    **olmo.MODEL_TYPES,
    **granite.MODEL_TYPES,
    **smollm3.MODEL_TYPES,
    **mixtral.MODEL_TYPES,
    **gpt_oss.MODEL_TYPES,
    **gpt2.MODEL_TYPES,
    **bert.MODEL_TYPES,
    **modernbert.MODEL_TYPES,
    **t5.MODEL_TYPES,
    **bart.MODEL_TYPES,
    **whisper.MODEL_TYPES,
    **clip.MODEL_TYPES,
    **dinov2.MODEL_TYPES,
    **vit.MODEL_TYPES,
    **resnet.MODEL_TYPES,
    **wav2vec2.MODEL_TYPES,
}


def model_type_of(config: Mapping[str, Any] | None) -> ModelType | None:
    """The entry for a config.json, or None where no family has its `model_type`. A wrapper has its language model's."""
    return MODEL_TYPES.get(str(language_model_config(Config(config or {})).get("model_type")))


def is_timm(config: Config) -> bool:
    """timm's config has an `architecture` in place of a `model_type`."""
    return bool(config.get("model_type", "timm_wrapper" if config.get("architecture") else None) == "timm_wrapper")


def factory_for(config: Config | None) -> Factory:
    """torchvision saves no config."""
    if config is None:
        return resnet.from_torchvision
    name = "timm_wrapper" if is_timm(config) else config.get("model_type")
    if name is None:
        raise UnknownArchitectureError("its config.json names no model_type")
    if (found := MODEL_TYPES.get(str(name))) is None:
        raise UnknownArchitectureError(f"quantkit does not know the model type {brief(name)}")
    if config.get("auto_map"):
        warn(f"{config.where} names code of its own, which is not run. This is taken for plain {found.family}.")
    return found.factory


def likely_family(tensor_names: Iterable[str]) -> str | None:
    """The family whose signature tensor is among these names."""
    types = MODEL_TYPES.values()
    return next((each.family for name in tensor_names for each in types if name.endswith(each.signature_tensor)), None)
