"""What a family's file declares for each of its model types. The layers above know a family only through this."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from quantkit.architectures.base import Architecture
from quantkit.architectures.config import Config
from quantkit.architectures.custom import Factory
from quantkit.base.errors import InputError, brief


class GgufOrder(NamedTuple):
    """For each row of a GGUF matrix, and for each run of its columns, the place in the checkpoint's matrix."""

    rows: np.ndarray | None = None  # it repeats, if it is shorter than the matrix
    column_runs: np.ndarray | None = None


@dataclass(frozen=True)
class GgufMapping:
    """How llama.cpp stores a model type. Layer count, head count, context length and RoPE are read from the network."""

    architecture: str  # general.architecture
    tensor_names: Mapping[str, str]  # by the end of a layer's path, as in "q_proj": "attn_q"; with no "blk.N."
    hyperparameters: Callable[[Config], dict[str, Any]]  # metadata, by key without the architecture's prefix
    permuted: tuple[str, ...] = ()  # tensors whose rows are interleaved, for RoPE on adjacent pairs and not on halves
    rope_factors: bool = False  # whether llama.cpp reads rope_freqs.weight for this architecture
    longrope: bool = False  # whether `constants` has the factors of LongRoPE
    truncates_yarn: bool = True  # the `truncate` of YaRN that the architecture is meant for
    # Small tensors that no layer holds by name, such as attention sinks, by their whole GGUF names.
    constants: Callable[[Config, Architecture], dict[str, np.ndarray]] = lambda config, network: {}
    orders: Callable[[Config], dict[str, GgufOrder]] = lambda config: {}  # of tensors that are permuted otherwise
    attention_scale: Callable[[Config], float] | None = None  # llama.cpp's, by default 1 / sqrt(head_dim)
    rope_config: Callable[[Config], Config] = lambda config: config  # the config with full attention's RoPE
    window_period: int | None = None  # by default, every nth layer has no sliding window. None if it ignores windows
    merged: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # a tensor that other writers make of two
    tokenizer_model: str | None = None  # tokenizer.ggml.model, where the architecture has its own
    tasks: tuple[str, ...] = ("causal-lm",)
    tied_head: bool | None = None  # True if llama.cpp always reads the head from the embedding, and False if never


@dataclass(frozen=True)
class VllmMapping:
    """The names under which vLLM and transformers load a model type."""

    tensor_name: Callable[[str], str]  # from the stored name, which may lack the base model's prefix
    embedding: str
    head: str
    experts_in_transformers: bool = True  # whether transformers too loads its experts, quantized one by one


@dataclass(frozen=True)
class ModelType:
    """One value of config.json's `model_type`."""

    family: str  # as messages name it
    factory: Factory
    signature_tensor: str  # the end of a tensor name that suggests this family where the config is missing
    gguf: GgufMapping | None = None
    vllm: VllmMapping | None = None
    tokenizer_class: str = ""  # transformers' class where the files name none, such as "Bert" for BertTokenizer
    generic_tokenizer: bool = False  # transformers ignores the tokenizer class that the files name
    image_processor_class: str = ""  # transformers' class where the processor's file names none
    imagenet_preprocessing: bool = True  # with no processor file, use torchvision's defaults and not that class's
    traced_for_onnx: bool = False  # `--target onnx` traces it with transformers, as the export cannot write its network


def require_for_gguf(config: Config, supported: bool, feature: str) -> None:
    """Refuse a model with a feature that llama.cpp would silently run differently."""
    if not supported:
        kind = brief(config.get("model_type"))
        raise InputError(f"{config.where}: llama.cpp cannot run a {kind} model with {feature}, so GGUF cannot hold it.")
