"""The grouped matmul and the weighted sum of rows, which together run a layer's experts."""

import numpy as np
import pytest

from quantkit.backends.specs import LinearSpec
from quantkit.base.errors import InputError
from support import formulas
from support.backends import backend_named, kernel_set_params, run
from support.operands import KINDS, normal, uneven

MIXED = ["f32", "bf16", "block32_f16-dynamic", "channel-dynamic", "int4_block32-dynamic", "block32-float"]


def specs_of(kinds, outputs=70, gated=False):
    weights = (KINDS[kind].weight(outputs, 96, seed=seed) for seed, kind in enumerate(kinds))
    return [LinearSpec(w, normal(outputs), KINDS[kind].plan, gated) for w, kind in zip(weights, kinds, strict=True)]


def grouped(ops, x, specs, counts, rows, activation=None):
    layers, offsets = [ops.pack_linear(spec) for spec in specs], np.cumsum([0, *counts])
    return ops.download(ops.grouped_linear(ops.upload(x), layers, offsets, ops.upload(rows), activation))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("counts", [[1] * 6, [3, 1, 250, 12, 13, 40], [5]], ids=str)
def test_each_layer_gets_its_own_rows(ops, counts, gated):
    x, specs = uneven(37, 96), specs_of(MIXED[: len(counts)], gated=gated)
    rows = np.random.default_rng(0).integers(0, len(x), sum(counts))
    own = np.split(rows, np.cumsum(counts)[:-1])
    parts = [formulas.linear(x[each], spec, "silu") for each, spec in zip(own, specs, strict=True)]
    formulas.assert_within(grouped(ops, x, specs, counts, rows, "silu"), *map(np.concatenate, zip(*parts, strict=True)))


@pytest.mark.parametrize("name", kernel_set_params())
def test_threads_do_not_change_a_bit(name):
    arguments = uneven(9, 96), specs_of(MIXED[1:4], 300), [1, 30, 2], np.arange(33) % 9
    np.testing.assert_array_equal(*(grouped(backend_named(name, threads), *arguments) for threads in (1, 3)))


@pytest.mark.parametrize(
    ("counts", "rows", "outputs"),
    [([2, 1], [0, 1], 70), ([2, 0], [0, 1], 70), ([2], [0, 1], 70), ([1, 1], [0, 4], 70), ([1, 1], [0, 1], 8)],
    ids=["too few rows", "an empty group", "too few offsets", "a row past the end", "other shapes"],
)
def test_a_bad_grouping_is_refused(ops, counts, rows, outputs):
    with pytest.raises(InputError):
        grouped(ops, normal(4, 96), [*specs_of(["f32"]), *specs_of(["f32"], outputs)], counts, np.array(rows))


def test_sum_rows(ops):
    x, rows, weights = normal(9, 37), np.random.default_rng(0).integers(0, 9, (20, 3)), normal(20, 3, seed=1)
    expected = (x[rows].astype(float) * weights[..., None]).sum(axis=1)
    np.testing.assert_allclose(run(ops, "sum_rows", x, rows, weights), expected, atol=1e-5)
    for bad in ((x, rows + 1, weights), (x, rows, weights[:, :2].copy())):
        with pytest.raises(InputError):
            run(ops, "sum_rows", *bad)


def test_scale(ops):
    np.testing.assert_array_equal(run(ops, "scale", normal(5, 3001), 0.22), normal(5, 3001) * np.float32(0.22))
