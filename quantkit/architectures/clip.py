"""CLIP and SigLIP. A batch is of images or of texts, and passes over the blocks of the other tower."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, leave_to_tracing
from quantkit.architectures.batch import Batch, image_batch, token_batch
from quantkit.architectures.blocks import BlockConfig, BlockNames, TransformerBlock, read_blocks
from quantkit.architectures.config import Config
from quantkit.architectures.heads import TaskHead, named_task
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.traits import Similarity, Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Sequences, Tensor
from quantkit.base.errors import InputError
from quantkit.graph import primitives

_TASK = "zero-shot-image-classification"
_NAMES = BlockNames(
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    "layer_norm1",
    "mlp.fc1",
    "mlp.fc2",
    "layer_norm2",
)
# transformers' defaults, where they are not BERT-base's: those of both towers, and then of the text and vision towers.
_CLIP = (
    {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "vocab_size": 49408,
        "max_position_embeddings": 77,
    },
    {"patch_size": 32},
)
_SIGLIP = (
    {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    {"vocab_size": 32000, "max_position_embeddings": 64},
    {"patch_size": 16},
)


def _is_text(batch: Batch) -> bool:
    return len(batch.values.shape) == 1


class TowerBlock(nn.Module):
    def __init__(self, block: TransformerBlock, for_text: bool) -> None:
        self.block, self.for_text = block, for_text

    def forward(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        return self.block.forward(ops, x, batch) if _is_text(batch) == self.for_text else x


class AttentionPooling(nn.Module):
    """SigLIP's head: one learned query attends to the patches. Its projections are stored as one, which stays float."""

    def __init__(self, c: BlockConfig, weights: Weights, path: str) -> None:
        width, self.heads, self.activation = c.hidden_size, c.num_attention_heads, c.hidden_act
        matrix = weights.array(f"{path}.attention.in_proj_weight", (3 * width, width))
        bias = weights.array(f"{path}.attention.in_proj_bias", (3 * width,))
        query = np.einsum("oi,i->o", matrix[:width], weights.array(f"{path}.probe", (1, 1, width))[0, 0]) + bias[:width]
        self.query = nn.Constant(query.reshape(self.heads, 1, -1) * (width // self.heads) ** -0.5)
        self.key_value = nn.Linear(matrix[width:], bias[width:], path=f"{path}.attention.key_value")
        self.output = weights.linear(f"{path}.attention.out_proj", width, width)
        self.norm = weights.layer_norm(f"{path}.layernorm", width, c.layer_norm_eps)
        self.up = weights.linear(f"{path}.mlp.fc1", c.intermediate_size, width)
        self.down = weights.linear(f"{path}.mlp.fc2", width, c.intermediate_size)

    def forward(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        width = self.output.inputs
        shape = (batch.sequences.count, -1, self.heads, width // self.heads)
        keys, values = (
            ops.reshape(half, shape) for half in primitives.split(ops, self.key_value.forward(ops, x), [width] * 2)
        )
        scores = primitives.matmul(ops, self.query.forward(ops), primitives.transpose(ops, keys, (0, 2, 3, 1)))
        attended = primitives.matmul(
            ops, primitives.softmax(ops, scores), primitives.transpose(ops, values, (0, 2, 1, 3))
        )
        x = self.output.forward(ops, ops.reshape(attended, (-1, width)))
        return self.down.forward(ops, self.up.forward(ops, self.norm.forward(ops, x), self.activation), residual=x)


class VisionTower(nn.Module):
    def __init__(self, config: Config, c: BlockConfig, weights: Weights, projection_dim: int | None) -> None:
        """`projection_dim` is CLIP's, and None for SigLIP."""
        width, path, is_clip = c.hidden_size, "vision_model", projection_dim is not None
        self.channels, self.size, patch = (
            config.count("num_channels", 3),
            config.pair("image_size", 224),
            config.pair("patch_size", 1),
        )
        self.tokens = is_clip + (self.size[0] // patch[0]) * (self.size[1] // patch[1])
        self.patches = weights.conv(
            f"{path}.embeddings.patch_embedding", (width, self.channels, *patch), not is_clip, patch
        )
        self.positions = weights.embedding(f"{path}.embeddings.position_embedding", self.tokens, width)
        self.norm = weights.layer_norm(f"{path}.post_layernorm", width, c.layer_norm_eps)
        self.class_token, self.first_norm = None, nn.Sequential()
        self.pooling: nn.Module
        if projection_dim is None:
            self.pooling = AttentionPooling(c, weights, f"{path}.head")
            return
        self.class_token = nn.Constant(weights.array(f"{path}.embeddings.class_embedding", (width,)))
        self.first_norm = nn.Sequential(weights.layer_norm(f"{path}.pre_layrnorm", width, c.layer_norm_eps))
        self.pooling = TaskHead(["first"], weights.linear("visual_projection", projection_dim, width, False))

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        batch, (count, _, *size) = image_batch(ops, inputs, self.channels), inputs["pixel_values"].shape
        if tuple(size) != self.size:
            raise InputError(f"This model takes images of {self.size[0]} x {self.size[1]}, not {size[0]} x {size[1]}.")
        return replace(batch, sequences=Sequences.of(ops, [self.tokens] * count))

    def embed(self, ops: Backend, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        x = self.patches.forward(ops, ops.to_nhwc(batch.values))
        x = ops.prepend_row(x, self.class_token.forward(ops)) if self.class_token else ops.reshape(x, (-1, x.shape[-1]))
        return self.first_norm.forward(ops, ops.add(self.positions.forward(ops, batch.sequences.positions), x))


class TextTower(nn.Module):
    def __init__(self, config: Config, c: BlockConfig, weights: Weights, projection_dim: int | None) -> None:
        width, path = c.hidden_size, "text_model"
        self.embedding = weights.embedding(f"{path}.embeddings.token_embedding", config.count("vocab_size"), width)
        self.positions = weights.embedding(
            f"{path}.embeddings.position_embedding", config.count("max_position_embeddings"), width
        )
        self.norm = weights.layer_norm(f"{path}.final_layer_norm", width, c.layer_norm_eps)
        self.end_token = None if projection_dim is None else config.count("eos_token_id", 49407, low=0)
        if projection_dim is None:
            projection = weights.linear(f"{path}.head", config.count("projection_size", width), width)
        else:
            projection = weights.linear("text_projection", projection_dim, width, False)
        self.pooling = TaskHead(["last"], projection)

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray], traits: Traits) -> Batch:
        """CLIP's attention is causal, and its output is that of the first end token, so the text ends there."""
        batch, ids = token_batch(ops, inputs, traits), inputs["input_ids"]
        if self.end_token is None:
            return batch
        assert batch.mask is not None
        # The first configs give 2 as the end token. Theirs has the largest id.
        ends = np.where(batch.mask, ids if self.end_token == 2 else ids == self.end_token, -1).argmax(axis=1)
        mask = batch.mask & (np.arange(ids.shape[1]) <= ends[:, None])
        return token_batch(ops, {"input_ids": ids, "attention_mask": mask}, traits)

    def embed(self, ops: Backend, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        return ops.add(
            self.embedding.forward(ops, batch.values), self.positions.forward(ops, batch.sequences.positions)
        )


class Clip(Architecture):
    def __init__(self, config: Config, weights: Weights, is_siglip: bool) -> None:
        named_task(config, dict.fromkeys(("CLIPModel", "SiglipModel"), _TASK))
        shared, *own = _SIGLIP if is_siglip else _CLIP
        text, vision = (
            config.section(f"{name}_config")
            .with_defaults(shared | defaults)
            .with_values(**config.section(f"{name}_config_dict").values)
            for name, defaults in zip(("text", "vision"), own, strict=True)
        )
        leave_to_tracing("a vision tower with no head", not vision.flag("vision_use_head", True))
        of_text = replace(BlockConfig.read(text, 0), norm_first=True, causal=not is_siglip)
        of_vision = replace(BlockConfig.read(vision, 0), norm_first=True)
        projection_dim = None if is_siglip else config.count("projection_dim", 512)
        self.vision = VisionTower(vision, of_vision, weights, projection_dim)
        self.text = TextTower(text, of_text, weights, projection_dim)
        self.blocks = [
            *(
                TowerBlock(block, False)
                for block in read_blocks(of_vision, weights, "vision_model.encoder.layers", _NAMES)
            ),
            *(TowerBlock(block, True) for block in read_blocks(of_text, weights, "text_model.encoder.layers", _NAMES)),
        ]
        self.unit_length = nn.L2Norm()
        scale, bias = (_scalar(weights, "logit_scale"), _scalar(weights, "logit_bias") if is_siglip else 0.0)
        self.traits = Traits(
            _TASK,
            ("pixel_values", "input_ids", "attention_mask"),
            self.text.embedding.outputs,
            self.text.positions.outputs,
            similarity=Similarity(math.exp(min(scale, 80)), bias, pads_text=is_siglip, has_sigmoid=is_siglip),
        )

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        return (
            self.vision.prepare(ops, inputs)
            if "pixel_values" in inputs
            else self.text.prepare(ops, inputs, self.traits)
        )

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        return (self.text if _is_text(batch) else self.vision).embed(ops, batch)

    def finish(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        tower = self.text if _is_text(batch) else self.vision
        return self.unit_length.forward(ops, tower.pooling.forward(ops, tower.norm.forward(ops, x), batch))


def _scalar(weights: Weights, name: str) -> float:
    return float(weights.array(name, (1,) if weights.shape(name) else ()).item())


def _model_type(family: str, is_siglip: bool, signature_tensor: str) -> ModelType:
    factory = partial(Clip, is_siglip=is_siglip)
    return ModelType(family, factory, signature_tensor, image_processor_class=family, traced_for_onnx=True)


MODEL_TYPES = {
    "clip": _model_type("CLIP", False, "visual_projection.weight"),
    "siglip": _model_type("SigLIP", True, "text_model.head.weight"),
}
