"""Layers built from tensors, float or quantized. They take and return NumPy arrays, and run on any backend."""

from quantkit.nn.attention import Attention
from quantkit.nn.conv import Conv1d, Conv2d
from quantkit.nn.linear import Embedding, Fused, Linear
from quantkit.nn.module import Module
from quantkit.nn.norms import LayerNorm, RMSNorm
from quantkit.nn.weighted import Weighted, observe, quantize

__all__ = [
    "Attention",
    "Conv1d",
    "Conv2d",
    "Embedding",
    "Fused",
    "LayerNorm",
    "Linear",
    "Module",
    "RMSNorm",
    "Weighted",
    "observe",
    "quantize",
]
