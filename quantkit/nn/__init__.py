"""Layers built from tensors, float or quantized. They take and return NumPy arrays, and run on any backend."""

from quantkit.graph.observers import observe
from quantkit.nn.attention import Attention, DeltaNet
from quantkit.nn.conv import Conv1d, Conv2d
from quantkit.nn.experts import Experts, GatedMlp
from quantkit.nn.linear import Embedding, Fused, Linear
from quantkit.nn.module import Constant, Module
from quantkit.nn.norms import GroupNorm, L2Norm, LayerNorm, RMSNorm
from quantkit.nn.pooling import AvgPool2d, GlobalAvgPool, MaxPool2d
from quantkit.nn.saving import load, save
from quantkit.nn.sequential import Activation, Flatten, Sequential
from quantkit.nn.transformer import MultiHeadAttention, TransformerEncoder, TransformerLayer
from quantkit.nn.weighted import Weighted, quantize

__all__ = [
    "Activation",
    "Attention",
    "AvgPool2d",
    "Constant",
    "Conv1d",
    "Conv2d",
    "DeltaNet",
    "Embedding",
    "Experts",
    "Flatten",
    "Fused",
    "GatedMlp",
    "GlobalAvgPool",
    "GroupNorm",
    "L2Norm",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "Sequential",
    "TransformerEncoder",
    "TransformerLayer",
    "Weighted",
    "load",
    "observe",
    "quantize",
    "save",
]
