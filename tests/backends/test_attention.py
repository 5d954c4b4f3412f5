from dataclasses import replace

import numpy as np
import pytest

from quantkit.backends import Sequences
from quantkit.backends.specs import AttentionSpec, NormSpec, Rotary
from quantkit.base.errors import InputError
from support import formulas
from support.backends import run
from support.operands import normal


def rotary(pairs, gain=1.0):
    return Rotary((10000.0 ** -(np.arange(pairs) / pairs)).astype(np.float32), gain)


def head_norm(width, seed):
    return NormSpec("rms", 1 + normal(width, seed=seed) / 4, eps=1e-6)


SPECS = {
    "encoder": AttentionSpec(3, 3, 32, 32**-0.5),
    "one_value": AttentionSpec(1, 1, 1, 1.0),
    "odd_head": AttentionSpec(2, 2, 13, 0.4),
    "wide_head": AttentionSpec(1, 1, 264, 0.05),
    "relative_bias": AttentionSpec(2, 2, 16, 0.25, relative_bias=normal(2, 11)),
    "encoder_window": AttentionSpec(2, 1, 8, 0.3, window=5),
    "encoder_band": AttentionSpec(2, 2, 16, 0.25, window=9, lookahead=8, rotary=rotary(8)),
    "encoder_short_lookahead": AttentionSpec(2, 1, 13, 0.3, lookahead=1),
    "causal_softcap": AttentionSpec(4, 2, 32, 0.5, causal=True, window=40, softcap=2.0),
    "causal_softcap_odd_head": AttentionSpec(2, 2, 13, 0.5, causal=True, softcap=50.0),
    "causal_sinks": AttentionSpec(8, 2, 16, 0.25, causal=True, window=19, sinks=normal(8, deviation=3)),
    "causal": AttentionSpec(2, 2, 64, 0.125, causal=True),
    "causal_grouped_rotary": AttentionSpec(8, 2, 16, 0.25, causal=True, rotary=rotary(8)),
    "causal_three_to_one": AttentionSpec(9, 3, 64, 0.125, causal=True, rotary=rotary(32)),
    "causal_one_kv_head": AttentionSpec(7, 1, 24, 0.2, causal=True),
    "causal_part_rotary": AttentionSpec(2, 1, 21, 0.2, causal=True, rotary=rotary(5, gain=1.2)),
    "causal_window": AttentionSpec(4, 2, 16, 0.25, causal=True, window=19, rotary=rotary(8)),
    "causal_window_of_one": AttentionSpec(2, 2, 8, 0.25, causal=True, window=1),
    "causal_relative_bias": AttentionSpec(2, 1, 16, 0.25, causal=True, relative_bias=normal(2, 41)),
    "causal_head_norms": AttentionSpec(
        4, 2, 128, 128**-0.5, True, rotary=rotary(64), query_norm=head_norm(128, 1), key_norm=head_norm(128, 2)
    ),
}
CAUSAL = [name for name, spec in SPECS.items() if spec.causal]


def attended(ops, qkv, spec, lengths, starts=None):
    return run(ops, "attention", qkv, ops.pack_attention(spec), Sequences.of(ops, lengths, starts))


def check(ops, qkv, spec, lengths):
    parts = [formulas.attention(part, spec) for part in np.split(qkv, np.cumsum(lengths)[:-1])]
    expected, bound = map(np.concatenate, zip(*parts, strict=True))
    formulas.assert_within(attended(ops, qkv, spec, lengths), expected, bound, lengths)


@pytest.mark.parametrize("name", SPECS)
def test_sequences_of_mixed_lengths(ops, name):
    for lengths in ([1], [2, 1, 7], [33, 16, 65, 3], [150]):
        check(ops, normal(sum(lengths), SPECS[name].input_width), SPECS[name], lengths)


@pytest.mark.parametrize("settings", [{}, {"causal": True}, {"causal": True, "window": 70}], ids=str)
def test_a_sequence_of_many_tiles(ops, settings):
    spec = AttentionSpec(2, 1, 16, 0.25, **settings)
    check(ops, normal(601, spec.input_width), spec, [601])


@pytest.mark.parametrize("name", ["encoder", "causal_window"])
def test_large_scores_do_not_overflow(ops, name):
    check(ops, normal(90, SPECS[name].input_width, deviation=12), SPECS[name], [90])


def test_rotary_angles_at_far_positions(ops):
    spec = SPECS["causal_grouped_rotary"]
    qkv = normal(9, spec.input_width)
    formulas.assert_within(attended(ops, qkv, spec, [9], [100_000]), *formulas.attention(qkv, spec, 100_000))


@pytest.mark.parametrize("name", CAUSAL)
def test_the_cache_matches_a_full_pass(ops, name):
    spec = SPECS[name]
    steps = np.array([[5, 30], [1, 1], [1, 1], [37, 2], [1, 1], [3, 40], [1, 1]])
    layer, totals = ops.pack_attention(spec), steps.sum(0)
    cache = ops.new_cache(layer, 2, int(totals.max()))
    whole = [normal(total, spec.input_width) for total in totals]
    full = [formulas.attention(qkv, spec) for qkv in whole]
    for lengths, starts in zip(steps, steps.cumsum(0) - steps, strict=True):
        spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        qkv, expected, bound = (
            np.concatenate([part[span] for part, span in zip(parts, spans, strict=True)])
            for parts in (whole, *zip(*full, strict=True))
        )
        y = run(ops, "attention", qkv, layer, Sequences.of(ops, lengths, starts), cache)
        formulas.assert_within(y, expected, bound, starts)


@pytest.mark.parametrize("window", [None, 300])
def test_decoding_after_a_long_prompt(ops, window):
    spec = AttentionSpec(3, 1, 32, 0.2, causal=True, window=window, rotary=rotary(16))
    layer, qkv = ops.pack_attention(spec), normal(530, spec.input_width)
    cache = ops.new_cache(layer, 1, 1000)
    run(ops, "attention", qkv[:-1], layer, Sequences.of(ops, [529]), cache)
    y = run(ops, "attention", qkv[-1:], layer, Sequences.of(ops, [1], [529]), cache)
    formulas.assert_within(y, *(part[-1:] for part in formulas.attention(qkv, spec)))


def test_a_cache_can_be_used_again_from_the_start(ops):
    spec = SPECS["causal_grouped_rotary"]
    layer, qkv = ops.pack_attention(spec), normal(3, spec.input_width)
    cache = ops.new_cache(layer, 1, 40)
    run(ops, "attention", normal(40, spec.input_width, deviation=100), layer, Sequences.of(ops, [40]), cache)
    y = run(ops, "attention", qkv, layer, Sequences.of(ops, [3]), cache)
    formulas.assert_within(y, *formulas.attention(qkv, spec))


@pytest.mark.parametrize("name", ["encoder", "causal"])
@pytest.mark.parametrize("part", [0, 1, 2], ids=["query", "key", "value"])
def test_nan_reaches_its_own_sequence_alone(ops, name, part):
    spec, lengths = SPECS[name], [5, 20, 6]
    qkv = normal(31, spec.input_width)
    clean = attended(ops, qkv, spec, lengths)
    qkv[8, part * spec.heads * spec.head_dim] = np.nan
    y = attended(ops, qkv, spec, lengths)
    assert np.isnan(y[8:9, 0] if part == 0 else y[8:25, 0]).all()
    np.testing.assert_array_equal(np.delete(y, slice(5, 25), 0), np.delete(clean, slice(5, 25), 0))


def test_bad_shapes_and_positions_are_refused(ops):
    spec = SPECS["causal"]
    layer, qkv, four = ops.pack_attention(spec), normal(4, spec.input_width), Sequences.of(ops, [1, 3])
    for arguments in [
        (qkv[:, 1:], layer, four),
        (qkv[:3], layer, four),
        (qkv, layer, Sequences.of(ops, [1, 2])),
        (qkv, layer, replace(four, offsets=ops.upload(np.array([0, 5, 4])))),
        (qkv, layer, replace(four, offsets=ops.upload(np.array([-1, 1, 4])))),
        (qkv, layer, replace(four, positions=ops.upload(np.array([0, 0])))),
        (qkv, layer, four, ops.new_cache(layer, 1, 8)),
        (qkv, layer, four, ops.new_cache(layer, 2, 2)),
        (qkv, layer, Sequences.of(ops, [1, 3], [0, 6]), ops.new_cache(layer, 2, 8)),
        (qkv, layer, Sequences.of(ops, [1, 3], [-1, 0]), ops.new_cache(layer, 2, 8)),
        (qkv, layer, four, ops.new_cache(ops.pack_attention(SPECS["odd_head"]), 2, 8)),
    ]:
        with pytest.raises(InputError):
            run(ops, "attention", *arguments)


@pytest.mark.parametrize("name", ["encoder", "odd_head", "wide_head"])
@pytest.mark.parametrize(("length", "counts"), [(5, [1, 5, 3]), (150, [150, 1, 64, 97])])
def test_padding_is_no_key_to_any_query(ops, name, length, counts):
    spec = SPECS[name]
    qkv = normal(length * len(counts), spec.input_width)
    sequences = replace(Sequences.of(ops, [length] * len(counts)), key_counts=ops.upload(np.array(counts)))
    actual = run(ops, "attention", qkv, ops.pack_attention(spec), sequences)
    q, k, v = qkv.astype(np.float64).reshape(len(counts), length, 3, spec.heads, -1).transpose(2, 0, 3, 1, 4)
    weights = np.exp(q @ k.swapaxes(2, 3) * spec.scale) * (np.arange(length) < np.array(counts)[:, None, None, None])
    expected = (weights / weights.sum(axis=3, keepdims=True) @ v).swapaxes(1, 2).reshape(actual.shape)
    np.testing.assert_allclose(actual, expected, atol=2e-5)
    with pytest.raises(InputError, match="Key counts"):
        run(ops, "attention", qkv, ops.pack_attention(replace(spec, causal=True)), sequences)
