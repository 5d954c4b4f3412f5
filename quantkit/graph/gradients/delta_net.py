"""The gradient of the gated delta net, by backpropagation through time. `DeltaNetSpec` defines the operation."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from quantkit.backends import Backend, Sequences, Tensor
from quantkit.backends.specs import DeltaNetSpec, NormSpec
from quantkit.graph.gradients.rules import norm_gradient, normalized, slope
from quantkit.quant.arrays import namespace

_CHECKPOINT_TOKENS = 32  # the state is kept after so many tokens, and computed again for those between
_UNIT_EPS = 1e-6


def delta_net_gradient(
    ops: Backend, dy: Tensor, x: Tensor, gates: Tensor, spec: DeltaNetSpec, sequences: Sequences
) -> list[Tensor]:
    spans = itertools.starmap(slice, itertools.pairwise(ops.download(sequences.offsets).tolist()))
    parts = [_of_sequence(ops, dy[rows], x[rows], gates[rows], spec) for rows in spans]
    return [namespace(x).concatenate(each) for each in zip(*parts, strict=True)]


def _of_sequence(ops: Backend, dy: Tensor, x: Tensor, gates: Tensor, spec: DeltaNetSpec) -> tuple[Tensor, Tensor]:
    xp, tokens, kept = namespace(x), len(x), len(spec.conv) - 1
    conv, rates, z = xp.asarray(spec.conv), xp.asarray(spec.decay_rates), xp.ascontiguousarray(x[:, spec.channels :])
    inputs = xp.pad(x[:, : spec.channels], ((kept, 0), (0, 0)))
    convolved = sum(inputs[tap : tap + tokens] * weights for tap, weights in enumerate(conv))
    mixed, gate = ops.activate(convolved, "silu"), ops.activate(z, "silu")
    pairs, values = xp.split(mixed, [2 * spec.key_heads * spec.key_dim], axis=1)
    pairs, values = pairs.reshape(tokens, 2, -1, spec.key_dim), values.reshape(tokens, -1, spec.value_dim)
    # Scaling to unit length is an RMS norm with a gain.
    unit, gain = NormSpec("rms", eps=_UNIT_EPS / spec.key_dim), spec.key_dim**-0.5
    queries, keys = (
        (normalized(pairs, unit)[0] * gain).repeat(spec.value_heads // spec.key_heads, axis=2).swapaxes(0, 1)
    )
    b, a = xp.split(gates, 2, axis=1)
    a = a + xp.asarray(spec.dt_bias)
    decays, betas = xp.exp(-rates * xp.logaddexp(a, np.float32(0))), 1 / (1 + xp.exp(-b))
    rule = _DeltaRule(queries * gain, keys, values, decays, betas)
    normed = (normalized(rule.outputs, spec.norm)[0] * xp.asarray(spec.norm_weight)).reshape(tokens, -1)
    doutputs = norm_gradient((dy * gate).reshape(values.shape), rule.outputs, spec.norm)
    dqueries, dkeys, dvalues, ddecays, dbetas = rule.gradients(doutputs)
    dunits = xp.stack([dqueries * gain, dkeys], axis=1).reshape(*pairs.shape[:3], -1, spec.key_dim).sum(axis=3)
    dmixed = [each.reshape(tokens, -1) for each in (norm_gradient(dunits * gain, pairs, unit), dvalues)]
    dconvolved = xp.pad(xp.concatenate(dmixed, axis=1) * slope(ops, "silu", convolved, mixed), ((0, kept), (0, 0)))
    dinputs = sum(dconvolved[kept - tap : kept - tap + tokens] * weights for tap, weights in enumerate(conv))
    dgates = [dbetas * betas * (1 - betas), ddecays * decays * -rates / (1 + xp.exp(-a))]
    return xp.concatenate([dinputs, dy * normed * slope(ops, "silu", z, gate)], axis=1), xp.concatenate(dgates, axis=1)


class _DeltaRule:
    """The recurrence alone. Its arrays are [tokens, value heads, ...]."""

    def __init__(self, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, betas: Tensor) -> None:
        self._xp = xp = namespace(values)
        self._inputs = queries, keys, values, decays, betas
        self._checkpoints = [xp.zeros((*keys.shape[1:], values.shape[2]), np.float32)]
        self.outputs = xp.empty(values.shape, np.float32)
        for start in range(0, len(values), _CHECKPOINT_TOKENS):
            for token, _, _, state in self._steps(start):
                self.outputs[token] = xp.einsum("hk,hkv->hv", queries[token], state)
            self._checkpoints.append(state)

    def _steps(self, start: int) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """From a checkpoint to the next: each token, the state before it, its value's error, and the state after it."""
        (_, keys, values, decays, betas), state = self._inputs, self._checkpoints[start // _CHECKPOINT_TOKENS]
        for token in range(start, min(start + _CHECKPOINT_TOKENS, len(values))):
            before, decayed = state, state * decays[token, :, None, None]
            error = values[token] - self._xp.einsum("hk,hkv->hv", keys[token], decayed)
            state = decayed + keys[token, :, :, None] * (error * betas[token, :, None])[:, None]
            yield token, before, error, state

    def gradients(self, doutputs: Tensor) -> list[Tensor]:
        xp, (queries, keys, _, decays, betas) = self._xp, self._inputs
        dqueries, dkeys, dvalues, ddecays, dbetas = found = [xp.empty(each.shape, np.float32) for each in self._inputs]
        dstate = xp.zeros_like(self._checkpoints[0])
        for start in reversed(range(0, len(keys), _CHECKPOINT_TOKENS)):
            for token, before, error, state in reversed(list(self._steps(start))):
                beta, decay = betas[token, :, None], decays[token, :, None]
                dstate += queries[token, :, :, None] * doutputs[token, :, None]
                dqueries[token] = xp.einsum("hkv,hv->hk", state, doutputs[token])
                ddelta = xp.einsum("hk,hkv->hv", keys[token], dstate)
                dbetas[token], dvalues[token] = (ddelta * error).sum(axis=1), ddelta * beta
                dkeys[token] = xp.einsum("hkv,hv->hk", dstate, error * beta)
                dkeys[token] -= xp.einsum("hkv,hv->hk", before, dvalues[token]) * decay
                dstate -= keys[token, :, :, None] * dvalues[token, :, None]
                ddecays[token] = xp.einsum("hkv,hkv->h", dstate, before)
                dstate *= decay[:, :, None]
        return found
