"""Norms and activation functions, in float."""

from __future__ import annotations

import numpy as np

from quantkit.backends.specs import NormSpec
from quantkit.formats.onnx.builder import GraphBuilder

_ONE_NODE = {"relu": "Relu", "gelu": "Gelu", "tanh": "Tanh", "sigmoid": "Sigmoid"}


def activate(g: GraphBuilder, x: str, activation: str | None) -> str:
    if activation == "gelu_tanh":
        return g("Gelu", x, approximate="tanh")
    if activation == "silu":
        return g("Mul", x, g("Sigmoid", x))
    if activation == "quick_gelu":
        return g("Mul", x, g("Sigmoid", g("Mul", x, 1.702)))
    return x if activation is None else g(_ONE_NODE[activation], x)


def norm(g: GraphBuilder, x: str, spec: NormSpec, channels: int) -> str:
    eps = float(spec.eps)
    if spec.kind == "layer":
        weight = np.ones(channels, np.float32) if spec.weight is None else spec.weight
        return g("LayerNormalization", x, weight, "" if spec.bias is None else spec.bias, epsilon=eps)
    if spec.kind == "l2":
        y = g("Div", x, g("Max", g("ReduceL2", x, [-1]), eps))
    elif spec.kind == "rms":
        y = _over_root_mean_square(g, x, [-1], eps)
    else:
        runs = g("Reshape", x, [0, -1, spec.groups, channels // spec.groups])
        centred = g("Sub", runs, g("ReduceMean", runs, [1, 3]))
        y = g("Reshape", _over_root_mean_square(g, centred, [1, 3], eps), g("Shape", x))
    y = y if spec.weight is None else g("Mul", y, spec.weight)
    return y if spec.bias is None else g("Add", y, spec.bias)


def _over_root_mean_square(g: GraphBuilder, x: str, axes: list[int], eps: float) -> str:
    return g("Div", x, g("Sqrt", g("Add", g("ReduceMean", g("Mul", x, x), axes), eps)))
