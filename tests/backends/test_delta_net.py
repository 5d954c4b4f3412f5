"""The gated delta net, against its definition in float64 with each head's state written out as a matrix."""

import numpy as np
import pytest

from quantkit.backends import Sequences
from quantkit.backends.specs import DeltaNetSpec
from quantkit.base.errors import InputError
from support.formulas import ACTIVATIONS
from support.operands import normal

SIZES = [(1, 1, 1, 1, 1), (2, 4, 16, 16, 4), (3, 3, 13, 21, 2), (1, 2, 128, 128, 4), (2, 2, 8, 83, 9)]


def spec_of(key_heads, value_heads, key_dim, value_dim, taps):
    conv = normal(taps, 2 * key_heads * key_dim + value_heads * value_dim, seed=1, deviation=0.6)
    vectors = np.exp(normal(value_heads, seed=2) - 2), normal(value_heads, seed=3), 1 + normal(value_dim, seed=4) / 4
    return DeltaNetSpec(key_heads, value_heads, key_dim, value_dim, conv, *vectors, 1e-4)


def by_definition(x, gates, spec):
    x, silu, size = x.astype(float), ACTIVATIONS["silu"], spec.key_dim
    columns = [np.convolve(x[:, channel], spec.conv[::-1, channel])[: len(x)] for channel in range(spec.channels)]
    q, k, v = np.split(silu(np.stack(columns, axis=1)), [spec.key_heads * size, 2 * spec.key_heads * size], axis=1)
    y = np.zeros((len(x), spec.value_heads, spec.value_dim))
    for head in range(spec.value_heads):
        state, shared = np.zeros((size, spec.value_dim)), head * spec.key_heads // spec.value_heads
        for t, (b, a) in enumerate(gates[:, head :: spec.value_heads].astype(float)):
            query, key = (u / np.sqrt(u @ u + 1e-6) for u in (each[t].reshape(-1, size)[shared] for each in (q, k)))
            beta, decay = 1 / (1 + np.exp(-b)), (1 + np.exp(a + spec.dt_bias[head])) ** -spec.decay_rates[head]
            value = v[t].reshape(-1, spec.value_dim)[head]
            state = decay * (np.eye(size) - beta * np.outer(key, key)) @ state + beta * np.outer(key, value)
            y[t, head] = query @ state / np.sqrt(size)
    y = y / np.sqrt((y * y).mean(axis=2, keepdims=True) + spec.eps) * spec.norm_weight
    return y.reshape(len(x), -1) * silu(x[:, spec.channels :])


def mixed(ops, x, gates, spec, lengths, state=None):
    tensors = ops.upload(x), ops.upload(gates), ops.pack_delta_net(spec), Sequences.of(ops, lengths), state
    return ops.download(ops.delta_net(*tensors))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_each_sequence_starts_from_zeros(ops, sizes):
    spec, lengths = spec_of(*sizes), [2, 40, 1, 7]
    x, gates, ends = normal(50, spec.input_width), normal(50, 2 * spec.value_heads, seed=5), np.cumsum(lengths)[:-1]
    expected = [by_definition(*pair, spec) for pair in zip(np.split(x, ends), np.split(gates, ends), strict=True)]
    np.testing.assert_allclose(mixed(ops, x, gates, spec, lengths), np.concatenate(expected), atol=2e-4)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_state_carries_two_sequences_on(ops, sizes):
    spec = spec_of(*sizes)
    x, gates = normal(2, 16, spec.input_width), normal(2, 16, 2 * spec.value_heads, seed=5)
    state, parts = ops.upload(np.zeros((2, spec.state_size), np.float32)), []
    for part, own in zip(*(np.split(each, [2, 3, 14, 15], axis=1) for each in (x, gates)), strict=True):
        y = mixed(ops, np.concatenate(part), np.concatenate(own), spec, [part.shape[1]] * 2, state)
        parts.append(y.reshape(2, part.shape[1], -1))
    expected = [by_definition(*pair, spec) for pair in zip(x, gates, strict=True)]
    np.testing.assert_allclose(np.concatenate(parts, axis=1), expected, atol=2e-4)


def test_bad_shapes_are_refused(ops):
    spec = spec_of(*SIZES[1])
    x, gates = normal(4, spec.input_width), normal(4, 8)
    for arguments in (
        (normal(4, 5), gates, spec, [4]),
        (x, normal(4, 4), spec, [4]),
        (x, gates, spec, [3]),
        (x, gates, spec, [2, 2], ops.upload(np.zeros((1, spec.state_size), np.float32))),
    ):
        with pytest.raises(InputError):
            mixed(ops, *arguments)
