"""The operations that a backend offers. The reference backend defines the right answer for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from quantkit.backends.specs import (
    AttentionSpec,
    ConvSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LinearSpec,
    NormSpec,
    PoolSpec,
    TableSpec,
)
from quantkit.quant import InputPlan

Tensor = Any
"""A backend's own contiguous array: float32, or int32 for indices. A model reads nothing of it but `.shape`."""

Packed = Any
"""A layer's weights, prepacked in the backend's own layout. It is read-only, so threads may share it."""

Cache = Any
"""One attention layer's KV cache, or a delta net's state."""


@dataclass(frozen=True, eq=False)
class Sequences:
    """The boundaries of variable-length sequences packed into one [tokens, width] tensor, with no padding."""

    offsets: Tensor  # [count + 1]; FlashAttention's cu_seqlens. No sequence is empty
    positions: Tensor  # [tokens]; consecutive in a sequence, from 0 unless a KV cache holds earlier tokens
    count: int
    longest: int
    # [count]; for padded sequences, how many of each one's first tokens are keys, from 1 to all. Only attention that
    # has no cache, causal mask or window takes it.
    key_counts: Tensor | None = None

    @classmethod
    def of(cls, ops: Backend, lengths: Sequence[int], starts: Sequence[int] | None = None) -> Sequences:
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        firsts = np.zeros(len(lengths), int) if starts is None else np.asarray(starts)
        positions = np.arange(offsets[-1]) + np.repeat(firsts - offsets[:-1], lengths)
        return cls(ops.upload(offsets), ops.upload(positions), len(lengths), int(max(lengths)))


@dataclass(frozen=True, eq=False)
class Int8Images:
    """Images that stay quantized from one convolution to the next, with the static scale of `plan`. All are finite."""

    codes: np.ndarray
    plan: InputPlan

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def dequantize(self) -> np.ndarray:
        return (self.codes.astype(np.float32) - np.float32(self.plan.zero_point)) * np.float32(self.plan.scale)


class LogitComparison(NamedTuple):
    """Per-row results of `compare_logits`, as host arrays. A row with NaN or infinity has a NaN `kl` and loss."""

    kl: np.ndarray  # float64: KL(expected, actual) in nats, accurate to 1e-7 + 0.1%
    expected_loss: np.ndarray  # float64: -log p(target)
    actual_loss: np.ndarray
    expected_top: np.ndarray  # the argmax, the first one in a tie
    actual_top: np.ndarray


def on_backend(ops: Backend, value: Any) -> Any:
    """A value of an imported graph as it is passed on: a tensor if it is float32, and otherwise still on the host."""
    return ops.upload(value) if isinstance(value, np.ndarray) and value.dtype == np.float32 else value


def on_host(ops: Backend, value: Any) -> Any:
    """A tensor as an array. A value that is on the host already is returned as it is."""
    return value if isinstance(value, np.ndarray | list) else ops.download(value)


class Backend(Protocol):
    """The operations that models run on. None changes its inputs, except `write`, a cache and an in-place residual.

    A bad shape or index raises InputError. Results are deterministic for any number of threads, and NaN propagates.
    `activation` is None or one of `specs.ACTIVATION_FUNCTIONS`. Each `pack_*` method prepacks a layer's weights.
    """

    name: str
    kernels: str  # the name of the instruction set or the GPU
    threads: int
    device: str  # "cpu", where tensors are NumPy arrays, or "cuda", where they are CuPy arrays

    def upload(self, array: np.ndarray) -> Tensor:
        """Make a tensor: int32 from integers, and float32 from all else. It may share the array's memory."""

    def download(self, x: Tensor) -> np.ndarray: ...

    def write(self, x: Tensor, array: np.ndarray) -> None:
        """Replace an uploaded tensor's values, so that a recorded step sees new inputs."""

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `step`, as a CUDA graph does, and return a function that replays it on its inputs' current values.

        `step` calls tensor operations only, on layers that are already packed, and may run while it is recorded.
        A result is valid until the next call.
        """

    def pack_linear(self, spec: LinearSpec) -> Packed: ...

    def linear(self, x: Tensor, layer: Packed, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias + residual), for x of [rows, in]. A gated layer takes no residual."""

    def grouped_linear(
        self, x: Tensor, layers: Sequence[Packed], offsets: np.ndarray, rows: Tensor, activation: str | None = None
    ) -> Tensor:
        """A grouped matmul, as for experts: `linear` of x[rows], where layer i takes those from offsets[i] to the next.

        The layers have one shape, and each has a row. `offsets` is on the host.
        """

    def pack_table(self, spec: TableSpec) -> Packed:
        """Prepack an embedding."""

    def embed(self, ids: Tensor, table: Packed) -> Tensor:
        """Look up embeddings: [tokens] to [tokens, width]."""

    def pack_conv(self, spec: ConvSpec) -> Packed: ...

    def conv(
        self,
        x: Tensor,
        layer: Packed,
        activation: str | None = None,
        residual: Tensor | None = None,
        spend: bool = False,
    ) -> Tensor:
        """activation(convolution + bias + residual), NHWC in and out.

        `spend` allows an in-place residual: the output may overwrite `residual`, which must not be read afterwards.
        """

    def conv_with_ranges(
        self,
        x: Tensor,
        layer: Packed,
        activation: str | None,
        residual: Tensor | None,
        in_place: bool,
        ranges: Tensor | None,
        output_plan: InputPlan | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`conv`, which also returns each output image's minimum and maximum if the backend computes them, or None.

        Passed on as the `ranges` of `x`, they save the next convolution a pass for its dynamic activation scale. With
        `in_place`, the output may overwrite `residual`.

        `output_plan` says that every reader quantizes the output so. The backend may then return `Int8Images`, and
        takes those here, as `x` or `residual`, and in a max pooling.
        """

    def pack_norm(self, spec: NormSpec) -> Packed: ...

    def norm(self, x: Tensor, layer: Packed) -> Tensor: ...

    def group_norm_backward(self, x: Tensor, dy: Tensor, layer: Packed) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of a "group" norm's input, weight and bias, with channels last."""

    def pack_attention(self, spec: AttentionSpec) -> Packed: ...

    def new_cache(self, layer: Packed, sequences: int, capacity: int) -> Cache:
        """Allocate a KV cache for positions 0 to capacity - 1 of each sequence."""

    def attention(self, qkv: Tensor, layer: Packed, sequences: Sequences, cache: Cache | None = None) -> Tensor:
        """Self-attention over packed q, k and v: [tokens, input_width] to [tokens, heads * head_dim].

        With a cache, each token's key and value are stored at its position, and it attends to all earlier ones.
        """

    def pack_delta_net(self, spec: DeltaNetSpec) -> Packed: ...

    def delta_net(self, x: Tensor, gates: Tensor, layer: Packed, sequences: Sequences, state: Cache = None) -> Tensor:
        """The gated delta net. Each sequence starts from its row of `state`, [count, state_size], and updates it.

        With no state, each starts from zeros.
        """

    def pool_tokens(self, x: Tensor, sequences: Sequences, mode: str) -> Tensor:
        """Pool each sequence by one of `specs.TOKEN_POOLINGS`: [tokens, width] to [count, width]."""

    def pool_pixels(self, x: Tensor, spec: PoolSpec) -> Tensor:
        """Max or average pooling, NHWC in and out."""

    def activate(self, x: Tensor, activation: str) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """The elementwise sum of two tensors of the same shape."""

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        """The elementwise product of two tensors of the same shape."""

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate matrices along the last axis."""

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def sum_rows(self, x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """For `rows` and `weights` of [count, terms], the `count` weighted sums of those rows of `x`."""

    def prepend_row(self, x: Tensor, row: Tensor) -> Tensor:
        """Put `row`, such as a class token, before each sample's rows: [batch, any axes, width] to [tokens, width]."""

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A view of `x` with another shape. One size may be -1."""

    def to_nhwc(self, x: Tensor) -> Tensor: ...

    def to_nchw(self, x: Tensor) -> Tensor: ...

    def argmax(self, x: Tensor) -> Tensor:
        """For each row, the first index of its largest value."""

    def compare_logits(self, expected: Tensor, actual: Tensor, targets: Tensor) -> LogitComparison:
        """The KL divergence, losses and argmax of two [rows, classes] tensors, given each row's target class."""


class DecodingKernels(Protocol):
    """Operations that the native backend adds, so that a recorded decode step need not return to Python."""

    def pack_experts(self, spec: ExpertsSpec) -> Packed: ...

    def experts(self, x: Tensor, logits: Tensor, layer: Packed) -> Tensor:
        """`nn.Experts.forward`, bit for bit."""

    def cross_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, key_offsets: Tensor, scale: float
    ) -> Tensor:
        """The `attention` primitive, where each sequence has one query."""


def decoding_kernels(ops: Backend) -> DecodingKernels | None:
    return cast(DecodingKernels, ops) if ops.name == "native" else None
