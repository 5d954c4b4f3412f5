"""The gated delta net, one sequence and one token at a time."""

from __future__ import annotations

import numpy as np

from quantkit.backends.reference.floats import ACTIVATIONS, norm
from quantkit.backends.specs import DeltaNetSpec


def delta_net(x: np.ndarray, gates: np.ndarray, spec: DeltaNetSpec, state: np.ndarray) -> np.ndarray:
    """One sequence's outputs. `state` is updated in place."""
    tokens, silu, kept = len(x), ACTIVATIONS["silu"], len(spec.conv) - 1
    history, memory = np.split(state, [kept * spec.channels])
    inputs = np.concatenate([history.reshape(kept, spec.channels), x[:, : spec.channels]])
    history[:] = inputs[tokens:].ravel()
    mixed = silu(np.sum([inputs[tap : tap + tokens] * weights for tap, weights in enumerate(spec.conv)], axis=0))
    pairs, values = np.split(mixed, [2 * spec.key_heads * spec.key_dim], axis=1)
    pairs, values = pairs.reshape(tokens, 2, -1, spec.key_dim), values.reshape(tokens, -1, spec.value_dim)
    pairs = pairs / np.sqrt(np.square(pairs).sum(axis=3, keepdims=True) + 1e-6)
    queries, keys = pairs.repeat(spec.value_heads // spec.key_heads, axis=2).swapaxes(0, 1)
    b, a = np.split(gates, 2, axis=1)
    decays, betas = np.exp(-spec.decay_rates * np.logaddexp(a + spec.dt_bias, 0)), ACTIVATIONS["sigmoid"](b)
    memory, y = memory.reshape(-1, spec.key_dim, spec.value_dim), np.empty_like(values)
    for token in range(tokens):
        memory *= decays[token, :, None, None]
        delta = (values[token] - np.einsum("hk,hkv->hv", keys[token], memory)) * betas[token, :, None]
        memory += keys[token, :, :, None] * delta[:, None]
        y[token] = np.einsum("hk,hkv->hv", queries[token], memory) * spec.key_dim**-0.5
    return norm(y, spec.norm).reshape(tokens, -1) * silu(x[:, spec.channels :])
