"""The gated delta net. The tuple `layer` mirrors the struct of kernels/cuda/delta_net.cu."""

from __future__ import annotations

import numpy as np

from quantkit.backends.checks import check_matrix, check_shape
from quantkit.backends.cuda.attention import check_sequences
from quantkit.backends.cuda.driver import launch, launch_flat, threads_for
from quantkit.backends.cuda.memory import contiguous, empty, on_device, zeros
from quantkit.backends.protocol import Sequences, Tensor
from quantkit.backends.specs import DeltaNetSpec


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec) -> None:
        arrays = map(on_device, (spec.conv, spec.decay_rates, spec.dt_bias, spec.norm_weight))
        sizes = map(int, (spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, len(spec.conv)))
        self.spec, self.layer = spec, (*arrays, *sizes, float(spec.eps))

    def __call__(self, x: Tensor, gates: Tensor, sequences: Sequences, state: Tensor) -> Tensor:
        spec, count = self.spec, sequences.count
        check_matrix(x, spec.input_width)
        check_shape(gates, (len(x), 2 * spec.value_heads))
        check_shape(state, (count, spec.state_size))
        check_sequences(sequences, len(x))
        x, gates, offsets = contiguous(x), contiguous(gates), contiguous(sequences.offsets, np.int32)
        state = zeros((count, spec.state_size)) if state is None else state
        mixed, y = empty((len(x), spec.channels)), empty(spec.output_shape(x.shape))
        launch_flat("delta_net.convolve", count * spec.channels, x, mixed, state, offsets, count, self.layer)
        blocks, threads = count * spec.value_heads, threads_for(spec.value_dim)
        launch("delta_net.recur", blocks, threads, x, gates, mixed, y, state, offsets, self.layer)
        return y
