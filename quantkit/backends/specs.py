"""Layers as a backend receives them: host arrays and settings, checked once here for every backend.

`path` and `paths` name the checkpoint's tensors, for exports.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.base.errors import InputError, check_choice, check_count
from quantkit.quant import InputPlan, QTensor
from quantkit.quant.arrays import WEIGHT_DTYPES
from quantkit.quant.matrices import Weight, per_output

ACTIVATION_FUNCTIONS = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "quick_gelu")
TOKEN_POOLINGS = ("first", "last", "mean", "max", "mean_sqrt_len", "weighted_mean")

IntPair = tuple[int, int]


def _prepare_weight(spec: LinearSpec | TableSpec | ConvSpec, rank: int) -> None:
    """Check a spec's weight, and expand a quantized one's scales to each output channel."""
    weight = spec.weight
    if weight.ndim != rank or 0 in weight.shape:
        raise InputError(f"This layer needs a weight with {rank} axes, none empty, not shape {list(weight.shape)}.")
    spec.plan.check_width(weight.shape[1])
    if isinstance(weight, QTensor):
        object.__setattr__(spec, "weight", per_output(weight.to("cpu")))
    elif weight.dtype not in WEIGHT_DTYPES or spec.plan != InputPlan():
        raise InputError("A float weight is f32, f16 or bf16, and takes plain float inputs.")


def _check_vector(what: str, vector: np.ndarray | None, size: int) -> None:
    if vector is not None and (vector.shape != (size,) or vector.dtype != np.float32):
        raise InputError(f"{what} must be {size} float32 values, not {vector.dtype} of shape {list(vector.shape)}.")


def _check_accumulator(weight: Weight, plan: InputPlan) -> None:
    if not isinstance(weight, QTensor) or plan.activations == "float":
        return
    terms = math.prod(map(min, weight.shape[1:], weight.block_shape[1:]))
    if terms * (255 if plan.affine else 127) * (255 if weight.scheme.affine else 128) >= 2**31:
        raise InputError(f"A sum of {terms:,} products could overflow int32. Quantize this layer in blocks.")
    if plan.affine and (weight.scheme.granularity == "block" or math.prod(weight.scales.shape[1:]) > 1):
        raise InputError("Affine activations need weights with one scale per tensor or per channel.")


@dataclass(frozen=True, eq=False)
class LinearSpec:
    """A linear layer. `weight` is [out, in]. If it has blocks of (1, n), activations are quantized in those too.

    A `gated` weight stacks the gate and up projections, as in SwiGLU: the result is activation(gate) * up.
    With `input_block`, a multiple of n, that many activations share a scale. A weight with offsets needs int8 ones.
    """

    weight: Weight
    bias: np.ndarray | None = None
    plan: InputPlan = field(default_factory=InputPlan)
    gated: bool = False
    paths: tuple[str, ...] = ()
    input_block: int | None = None

    def __post_init__(self) -> None:
        _prepare_weight(self, 2)
        _check_vector("A bias", self.bias, self.weight.shape[0])
        _check_accumulator(self.weight, self.plan)
        if self.gated and self.weight.shape[0] % 2:
            raise InputError("A gated layer needs an even number of outputs.")
        if self.has_offsets and self.plan.activations == "float":
            raise InputError("A weight with offsets needs int8 activations.")

    @property
    def has_offsets(self) -> bool:
        return isinstance(self.weight, QTensor) and self.weight.offsets is not None

    @property
    def shared_blocks(self) -> int:
        """How many of the weight's blocks share one scale of the activations."""
        is_shared = self.input_block and self.plan.activations == "dynamic"
        return (
            (self.input_block or 1) // self.weight.block_shape[1]
            if is_shared and isinstance(self.weight, QTensor)
            else 1
        )

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.weight.shape[0] // (2 if self.gated else 1))


@dataclass(frozen=True, eq=False)
class TableSpec:
    """An embedding. `weight` is [rows, width], often memory-mapped. A lookup undoes `plan`'s transforms."""

    weight: Weight
    plan: InputPlan = field(default_factory=InputPlan)
    path: str = ""

    def __post_init__(self) -> None:
        _prepare_weight(self, 2)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape, self.weight.shape[1])


@dataclass(frozen=True, eq=False)
class ConvSpec:
    """A convolution. `weight` is [out, in / groups, height, width], and `padding` is (top, bottom, left, right).

    A quantized weight is either `blocked`, with blocks of (1, n, 1, 1) and one activation scale per pixel and block, or
    per channel, with one activation scale per image. Scales may be negative. Input transforms act on each pixel's
    channels, and need groups = 1.
    """

    weight: Weight
    bias: np.ndarray | None = None
    plan: InputPlan = field(default_factory=InputPlan)
    stride: IntPair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: IntPair = (1, 1)
    groups: int = 1
    path: str = ""

    def __post_init__(self) -> None:
        _prepare_weight(self, 4)
        weight = self.weight
        _check_vector("A bias", self.bias, weight.shape[0])
        _check_accumulator(weight, self.plan)
        _check_window(self.stride + self.dilation, self.padding)
        if weight.shape[0] % check_count("groups", self.groups):
            raise InputError(f"{self.groups} groups do not divide {weight.shape[0]} outputs.")
        if self.plan.transforms and self.groups > 1:
            raise InputError("A grouped convolution cannot take SmoothQuant or a Hadamard rotation.")
        if isinstance(weight, QTensor):
            fits = weight.block_shape[2:] == (1, 1) if self.blocked else math.prod(weight.scales.shape[1:]) == 1
            if not fits:
                raise InputError("A kernel's blocks must run over its input channels. Quantize it with nn.quantize.")

    @property
    def blocked(self) -> bool:
        return isinstance(self.weight, QTensor) and self.weight.scheme.granularity == "block"

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        """The NHWC output shape for an NHWC input. An input that does not fit is refused."""
        out, channels, height, width = self.weight.shape
        if len(shape) != 4 or shape[3] != channels * self.groups:
            raise InputError(f"This convolution takes images of {channels * self.groups} channels.")
        return (shape[0], *_checked_output_size(shape, (height, width), self.stride, self.padding, self.dilation), out)


@dataclass(frozen=True, eq=False)
class ExpertsSpec:
    """`nn.Experts`, with each expert's two packed matmuls and its scale."""

    gate_ups: Sequence[Any]
    downs: Sequence[Any]
    activation: str | None
    top_k: int
    normalize: bool
    scales: np.ndarray


@dataclass(frozen=True)
class PoolSpec:
    """A "max" or "average" pooling, which is global if `kernel` is None. An average counts padding as zeros."""

    kind: str
    kernel: IntPair | None = None
    stride: IntPair = (1, 1)
    padding: IntPair = (0, 0)

    def __post_init__(self) -> None:
        check_choice("A pooling", self.kind, ("max", "average"))
        kernel = self.kernel or (1, 1)
        _check_window(self.stride + kernel, self.padding)
        if any(2 * padding > size for padding, size in zip(self.padding, kernel, strict=True)):
            raise InputError("A pooling's padding can be at most half its kernel.")

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        if len(shape) != 4:
            raise InputError(f"Pooling takes a batch of images, not shape {list(shape)}.")
        rows, columns = self.padding
        kernel = self.kernel or (max(shape[1], 1), max(shape[2], 1))
        return (
            shape[0],
            *_checked_output_size(shape, kernel, self.stride, (rows, rows, columns, columns), (1, 1)),
            shape[3],
        )


def _check_window(steps: tuple[int, ...], padding: tuple[int, ...]) -> None:
    for step in steps:
        check_count("A stride, dilation or kernel size", step, high=2**15)
    for size in padding:
        check_count("Padding", size, low=0, high=2**15)


def output_size(
    shape: Any, kernel: IntPair, stride: IntPair, padding: tuple[int, ...], dilation: IntPair = (1, 1)
) -> IntPair:
    """The output height and width of a convolution or pooling over an NHWC `shape`, which may be symbolic."""
    rows, columns = (
        (size + (sum(padding[2 * axis : 2 * axis + 2]) - dilation[axis] * (kernel[axis] - 1) - 1 + stride[axis]))
        // stride[axis]
        for axis, size in enumerate(shape[1:3])
    )
    return rows, columns


def _checked_output_size(
    shape: Any, kernel: IntPair, stride: IntPair, padding: tuple[int, ...], dilation: IntPair
) -> IntPair:
    rows, columns = output_size(shape, kernel, stride, padding, dilation)
    if min(rows, columns, shape[1], shape[2]) < 1:
        raise InputError(f"An input of {shape[1]} x {shape[2]} is smaller than a window of {kernel[0]} x {kernel[1]}.")
    return rows, columns


@dataclass(frozen=True, eq=False)
class NormSpec:
    """A normalization. "layer", "rms" and "l2", which is x / max(|x|, eps), run over the last axis.

    "group" is GroupNorm over [batch, any axes, channels].
    """

    kind: str
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    eps: float = 1e-5
    groups: int = 1
    path: str = ""

    def __post_init__(self) -> None:
        check_choice("A norm", self.kind, ("layer", "rms", "l2", "group"))
        check_count("num_groups", self.groups)
        if not 0 <= self.eps < math.inf:
            raise InputError(f"A norm's epsilon must be finite and not negative, not {self.eps}.")
        if self.width is not None:
            _check_vector("A norm's weight", self.weight, self.width)
            _check_vector("A norm's bias", self.bias, self.width)
            self.check_channels(self.width)

    @property
    def width(self) -> int | None:
        return next((vector.size for vector in (self.weight, self.bias) if vector is not None), None)

    def check_channels(self, channels: int) -> None:
        if self.width not in (None, channels):
            raise InputError(f"This norm takes {self.width} channels, not {channels}.")
        if channels % self.groups or not channels:
            raise InputError(f"{self.groups} groups do not divide {channels} channels.")


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE: elements i and i + n of a head rotate by float32(position * frequencies[i]), for n float32 frequencies.

    Sines and cosines are multiplied by `gain`. Elements past 2n are left alone.
    """

    frequencies: np.ndarray
    gain: float = 1.0


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """Softmax attention within each sequence, over rows laid out as [queries, keys, values].

    A query at position p attends to no key past p if `causal`, and to none at or before p - `window`. Each head's
    queries and keys go through their RMS norms and then `rotary`. `relative_bias` is [heads, 2r + 1]: its entry
    r + clamp(key position - query position, -r, r) is added to each score.

    With a `lookahead`, a query also attends to no key past p + `lookahead`. `softcap` turns each scaled score s into
    softcap * tanh(s / softcap). `sinks` has one more score for each head, which joins the softmax and has no value.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    causal: bool = False
    window: int | None = None
    rotary: Rotary | None = None
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    relative_bias: np.ndarray | None = None
    lookahead: int | None = None
    softcap: float | None = None
    sinks: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_count("head_dim", self.head_dim, high=4096)
        if check_count("heads", self.heads) % check_count("KV heads", self.kv_heads):
            raise InputError(f"{self.kv_heads} KV heads do not divide {self.heads} heads.")
        if self.window is not None:
            check_count("A sliding window", self.window)
        if self.lookahead is not None:
            check_count("A lookahead", self.lookahead, low=0, high=2**30)
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise InputError(f"A soft cap must be positive and finite, not {self.softcap}.")
        _check_vector("The sinks", self.sinks, self.heads)
        if self.rotary:
            _check_vector("Rotary frequencies", self.rotary.frequencies, self.rotary.frequencies.size)
            check_count("The rotary width", 2 * self.rotary.frequencies.size, high=self.head_dim)
        for norm in filter(None, (self.query_norm, self.key_norm)):
            check_choice("A query or key norm", norm.kind, ("rms",))
            norm.check_channels(self.head_dim)
        bias = self.relative_bias
        if bias is not None and (bias.ndim != 2 or len(bias) != self.heads or bias.shape[1] % 2 == 0):
            raise InputError(f"A relative bias must be [heads, an odd number], not {list(bias.shape)}.")

    @property
    def input_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], self.heads * self.head_dim)


@dataclass(frozen=True, eq=False)
class DeltaNetSpec:
    """The gated delta net (arXiv:2412.06464), over rows laid out as [queries, keys, values, z].

    Queries, keys and values go through the causal depthwise convolution `conv`, [taps, channels], and SiLU. Each query
    and key is scaled to unit length, and serves consecutive value heads. With a token's gates [b, a], a value head's
    [key_dim, value_dim] state S decays by exp(-decay_rate * softplus(a + dt_bias)), and then gains
    sigmoid(b) k (v - S^T k)^T. The output is the RMS norm of S^T q / sqrt(key_dim), times silu(z).
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: np.ndarray
    decay_rates: np.ndarray
    dt_bias: np.ndarray
    norm_weight: np.ndarray
    eps: float

    def __post_init__(self) -> None:
        check_count("key_dim", self.key_dim, high=1024)
        check_count("value_dim", self.value_dim, high=1024)
        if check_count("value heads", self.value_heads) % check_count("key heads", self.key_heads):
            raise InputError(f"{self.key_heads} key heads do not divide {self.value_heads} value heads.")
        check_count("The number of taps", len(self.conv))
        _check_vector("Each tap", self.conv[0], self.channels)
        _check_vector("The decay rates", self.decay_rates, self.value_heads)
        _check_vector("dt_bias", self.dt_bias, self.value_heads)
        self.norm.check_channels(self.value_dim)

    @property
    def norm(self) -> NormSpec:
        return NormSpec("rms", self.norm_weight, eps=self.eps)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def input_width(self) -> int:
        return self.channels + self.value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        """The values that a sequence carries on: the convolution's last inputs, and then each head's state."""
        return (len(self.conv) - 1) * self.channels + self.value_heads * self.key_dim * self.value_dim

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], self.value_heads * self.value_dim)
