"""DINOv2: a ViT with LayerScale, whose position embedding is resized to each image."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, leave_to_tracing
from quantkit.architectures.batch import Batch, image_batch
from quantkit.architectures.blocks import TransformerBlock
from quantkit.architectures.config import Config
from quantkit.architectures.heads import classifier, is_multi_label, named_task
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.traits import Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Sequences, Tensor
from quantkit.base.errors import InputError

_TASKS = {"ForImageClassification": "image-classification", "Model": "embeddings"}
_PUBLISHED = ("attention.query", "attention.key", "attention.value", "output.dense")
_VERSION_5 = ("q_proj", "k_proj", "v_proj", "o_proj")  # transformers 5's names in memory


class Dinov2(Architecture):
    def __init__(self, config: Config, weights: Weights) -> None:
        weights.optional_prefixes("dinov2.")
        weights.ignore(re.compile(r"embeddings\.mask_token$"))
        task, width = named_task(config, _TASKS) or "embeddings", config.count("hidden_size", 768)
        self.channels, self.patch = config.count("num_channels", 3), config.pair("patch_size", 14)
        rows, columns = (size // patch for size, patch in zip(config.pair("image_size", 224), self.patch, strict=True))
        leave_to_tracing("an image_size that is not a square of patches", rows != columns)
        shape = (width, self.channels, *self.patch)
        self.patches = weights.conv("embeddings.patch_embeddings.projection", shape, stride=self.patch)
        self.class_token = nn.Constant(weights.array("embeddings.cls_token", (1, 1, width))[0, 0])
        self.positions = weights.array("embeddings.position_embeddings", (1, 1 + rows * columns, width))[0]
        depth = config.layer_count("num_hidden_layers", 12)
        self.blocks = [_block(config, weights, f"encoder.layer.{index}", width) for index in range(depth)]
        self.norm = weights.layer_norm("layernorm", width, config.number("layer_norm_eps", 1e-6))
        self.classifier: nn.Linear | None
        self.classifier, labels = (
            (None, ()) if task == "embeddings" else classifier(config, weights, "classifier", 2 * width)
        )
        self.traits = Traits(task, ("pixel_values",), labels=labels, multi_label=is_multi_label(config))

    def _grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of patches. Asking for them makes a graph for each image size."""
        return int(shape[2]) // self.patch[0], int(shape[3]) // self.patch[1]

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        batch = image_batch(ops, inputs, self.channels)
        rows, columns = self._grid(shape := inputs["pixel_values"].shape)
        if not rows * columns:
            raise InputError(f"An image of {shape[2]} x {shape[3]} is smaller than one patch.")
        return replace(batch, sequences=Sequences.of(ops, [1 + rows * columns] * shape[0]))

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        side = round((len(self.positions) - 1) ** 0.5)
        down, across = (_bicubic_weights(side, size) for size in self._grid(batch.values.shape))
        grid = np.einsum(
            "ci,rid->rcd", across, np.einsum("ri,icd->rcd", down, self.positions[1:].reshape(side, side, -1))
        )
        positions = ops.upload(np.concatenate([self.positions[:1], *grid]))
        x = ops.prepend_row(self.patches.forward(ops, ops.to_nhwc(batch.values)), self.class_token.forward(ops))
        return ops.add(x, ops.take_rows(positions, batch.sequences.positions))

    def finish(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        """A classifier reads the class token and the mean of the patches."""
        assert batch.sequences is not None
        x, (rows, columns) = self.norm.forward(ops, x), self._grid(batch.values.shape)
        first, patches = ops.pool_tokens(x, batch.sequences, "first"), rows * columns
        if self.classifier is None:
            return first
        with_first = ops.scale(ops.pool_tokens(x, batch.sequences, "mean"), (patches + 1) / patches)
        return self.classifier.forward(ops, ops.concat([first, ops.add(with_first, ops.scale(first, -1 / patches))]))


def _block(config: Config, weights: Weights, path: str, width: int) -> TransformerBlock:
    def layer_scaled(layer: nn.Linear, number: int) -> nn.Linear:
        gain = weights.array(f"{path}.layer_scale{number}.lambda1", (width,))
        return layer.copy_with(gain=gain, bias=gain * np.asarray(layer.bias))

    *qkv, output = (
        f"{path}.attention.{name}"
        for name in (_VERSION_5 if weights.has(f"{path}.attention.q_proj.weight") else _PUBLISHED)
    )
    attention = nn.MultiHeadAttention(
        nn.Fused([weights.linear(name, width, width, config.flag("qkv_bias", True)) for name in qkv]),
        layer_scaled(weights.linear(output, width, width), 1),
        config.divisor("num_attention_heads", width, 12),
    )
    inner, activation = (
        int(width * config.number("mlp_ratio", 4, positive=True)),
        config.activation("hidden_act", "gelu"),
    )
    up: nn.Linear | nn.Fused
    if config.flag("use_swiglu_ffn", False):
        leave_to_tracing("a SwiGLU with no weights_in", not weights.has(f"{path}.mlp.weights_in.weight"))
        inner, activation, down = (int(inner * 2 / 3) + 7) // 8 * 8, "silu", "weights_out"
        up = nn.Fused([weights.linear(f"{path}.mlp.weights_in", 2 * inner, width)], gated=True)
    else:
        up, down = weights.linear(f"{path}.mlp.fc1", inner, width), "fc2"
    first, second = (
        weights.layer_norm(f"{path}.norm{n}", width, config.number("layer_norm_eps", 1e-6)) for n in (1, 2)
    )
    scaled_down = layer_scaled(weights.linear(f"{path}.mlp.{down}", width, inner), 2)
    return TransformerBlock(nn.TransformerLayer(attention, first, up, scaled_down, second, activation, True))


def _bicubic_weights(source: int, target: int) -> np.ndarray:
    """The [target, source] matrix that resizes an axis as torch does: Keys' cubic at a = -0.75, with no antialias."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    x, a = np.abs(centres[:, None] - taps), -0.75
    values = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    weights = np.zeros((target, source))
    np.add.at(weights, (np.arange(target)[:, None], taps.clip(0, source - 1).astype(int)), values)
    return weights


MODEL_TYPES = {"dinov2": ModelType("DINOv2", Dinov2, "layer.0.layer_scale1.lambda1", image_processor_class="Bit")}
