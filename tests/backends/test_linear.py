from dataclasses import replace

import numpy as np
import pytest

from quantkit.backends.specs import ACTIVATION_FUNCTIONS, LinearSpec, TableSpec
from quantkit.base.errors import InputError
from quantkit.quant import InputPlan, QTensor, Rotate, Scheme, Smooth
from quantkit.quant.arrays import BFLOAT16
from quantkit.quant.matrices import for_kernels
from quantkit.quant.number_formats import GGML_FORMATS
from support import formulas
from support.backends import run, run_linear
from support.operands import (
    BLOCK,
    CHANNEL,
    COMMON_KINDS,
    DYNAMIC,
    FLOAT,
    INTEGER_MATMUL_KINDS,
    KINDS,
    normal,
    uneven,
    with_codes,
)

UNIT = InputPlan("static", scale=1.0)
ODD_SHAPES = [(1, 1, 1), (1, 67, 147), (2, 3, 31), (3, 17, 33), (7, 64, 128), (13, 97, 67), (35, 131, 70)]


def layer(kind, outputs, inputs, bias=True, gated=False):
    kind = KINDS[kind]
    return LinearSpec(kind.weight(outputs, inputs), normal(outputs) if bias else None, kind.plan, gated)


def check(ops, x, spec, activation=None, residual=None):
    expected = formulas.linear(x, spec, activation, residual)
    note = f"{list(x.shape)} by {list(spec.weight.shape)}, {activation}"
    formulas.assert_within(run_linear(ops, x, spec, activation, residual), *expected, note)


@pytest.mark.parametrize("kind", KINDS)
def test_every_scheme_and_plan_on_odd_shapes(ops, kind):
    for rows, outputs, inputs in ODD_SHAPES:
        check(ops, uneven(rows, inputs), layer(kind, outputs, inputs, bias=rows != 2))


@pytest.mark.parametrize("kind", COMMON_KINDS)
def test_every_count_of_rows_and_outputs(ops, kind):
    spec = layer(kind, 83, 96)
    for rows in [*range(1, 35), 63, 65, 129, 257]:
        check(ops, uneven(rows, 96), spec)
    for outputs in (2, 7, 8, 9, 15, 16, 23, 31, 32, 33, 47, 48, 49, 63, 65, 127, 129):
        check(ops, uneven(1 + outputs % 8, 40), layer(kind, outputs, 40))


@pytest.mark.parametrize("kind", COMMON_KINDS)
@pytest.mark.parametrize("shape", [(1, 70, 4099), (9, 70, 2053), (1, 1031, 96), (140, 270, 600)], ids=str)
def test_shapes_past_the_cache_blocks(ops, kind, shape):
    rows, outputs, inputs = shape
    check(ops, uneven(rows, inputs), layer(kind, outputs, inputs), "relu", normal(rows, outputs))


@pytest.mark.parametrize("kind", COMMON_KINDS)
def test_no_rows_give_no_rows(ops, kind):
    assert run_linear(ops, normal(0, 40), layer(kind, 5, 40)).shape == (0, 5)


@pytest.mark.parametrize("kind", COMMON_KINDS)
def test_activation_residual_and_gate(ops, kind):
    plain, gated = layer(kind, 37, 70), layer(kind, 2 * 37, 70, gated=True)
    for activation in (None, *ACTIVATION_FUNCTIONS):
        for rows in (1, 11):
            check(ops, uneven(rows, 70), plain, activation)
            check(ops, uneven(rows, 70), plain, activation, normal(rows, 37))
            check(ops, uneven(rows, 70), gated, activation)
    for half in (1, 8, 16, 64, 100):
        check(ops, uneven(7, 64), layer(kind, 2 * half, 64, bias=half > 8, gated=True), "silu")


@pytest.mark.parametrize("kind", [*INTEGER_MATMUL_KINDS, "channel-float", "int4_block32-dynamic", "block64-dynamic"])
def test_input_transforms_in_order(ops, kind):
    spec = layer(kind, 21, 256)
    smooth = Smooth(np.exp(normal(256) / 2))
    rotations = [(Rotate(2**power),) for power in range(1, 9)]
    for transforms in [*rotations, (smooth,), (smooth, Rotate(64)), (Rotate(32), smooth)]:
        for rows in (1, 9):
            check(ops, uneven(rows, 256), replace(spec, plan=replace(spec.plan, transforms=transforms)))
    narrow = layer(kind, 5, 44)
    transforms = (Smooth(np.exp(normal(44))), Rotate(4))
    check(ops, uneven(3, 44), replace(narrow, plan=replace(narrow.plan, transforms=transforms)))


@pytest.mark.parametrize("scheme", [CHANNEL, BLOCK], ids=str)
@pytest.mark.parametrize("rows", [1, 7])
def test_extreme_products_do_not_saturate(ops, scheme, rows):
    x = np.full((rows, 64), 127, np.float32)
    highest = with_codes(np.full((3, 64), 127), scheme)
    lowest = with_codes(np.full((3, 64), -128), replace(scheme, affine=True), zero_point=0)
    for plan in (DYNAMIC, UNIT):
        assert (run_linear(ops, x, LinearSpec(highest, plan=plan)) == 1032256).all()
        assert (run_linear(ops, -x, LinearSpec(highest, plan=plan)) == -1032256).all()
        assert (run_linear(ops, x, LinearSpec(lowest, plan=plan)) == -1040384).all()
        assert (run_linear(ops, -x, LinearSpec(lowest, plan=plan)) == 1040384).all()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("granularity", ["channel", "block"])
@pytest.mark.parametrize("affine", [False, True])
def test_sums_of_extreme_codes_are_exact(ops, bits, granularity, affine):
    scheme, rng = Scheme(granularity, bits=bits, affine=affine), np.random.default_rng(0)
    least, most = scheme.code_range
    for rows, inputs in [(1, 255), (5, 33), (9, 250)]:
        codes, point = rng.choice([least, most, least + 1, 1], (19, inputs)), most if affine else None
        x = rng.choice([-127, 127, 126, -1], (rows, inputs))
        y = run_linear(ops, x.astype(np.float32), LinearSpec(with_codes(codes, scheme, point), plan=UNIT))
        np.testing.assert_array_equal(y, x @ (codes - (point or 0)).T)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("weight_point", [None, -128, 127])
def test_affine_inputs_use_all_256_codes_exactly(ops, rows, weight_point):
    rng = np.random.default_rng(1)
    codes = rng.choice([-127 if weight_point is None else -128, 127], (19, 200))
    weight = with_codes(codes, replace(CHANNEL, affine=weight_point is not None), weight_point)
    for point in (-128, 0, 127):
        x = rng.choice([-128, 127], (rows, 200)) - point
        exact = x @ (codes - (weight_point or 0)).T
        for plan in (replace(UNIT, affine=True, zero_point=point), InputPlan("dynamic", affine=True)):
            np.testing.assert_array_equal(run_linear(ops, x.astype(np.float32), LinearSpec(weight, plan=plan)), exact)


@pytest.mark.parametrize("weight_point", [None, -128])
@pytest.mark.parametrize("point", [None, -128, -77, 0, 127])
def test_every_pair_of_codes_is_exact_in_a_long_row(ops, point, weight_point):
    """Without VNNI, x86 multiplies such rows with an instruction that saturates on some pairs."""
    codes = np.arange(-127 if point is None else -128, 128)
    rng, inputs = np.random.default_rng(2), 258
    pairs = rng.permutation(np.stack(np.meshgrid(codes, codes), -1).reshape(-1, 2))
    x = np.vstack([np.full((2, inputs), [[127], [codes[0]]]), np.resize(pairs, (512, inputs))]) - (point or 0)
    weights = np.vstack([np.full(inputs, 127), rng.choice([-127, 127], (210, inputs))])
    weight = with_codes(weights, replace(CHANNEL, affine=weight_point is not None), weight_point)
    spec = LinearSpec(weight, plan=UNIT if point is None else replace(UNIT, affine=True, zero_point=point))
    for rows in (1, 2, 3, 4, 7, len(x)):
        exact = x[:rows] @ (weights - (weight_point or 0)).T
        np.testing.assert_array_equal(run_linear(ops, x[:rows].astype(np.float32), spec), exact)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_long_sum_is_held_in_integers(ops, rows):
    """Partial sums pass 2^24, where float32 would drop the final 1."""
    x = np.concatenate([np.full(4095, 127), [1], np.full(4095, -127)]).astype(np.float32)
    weight = with_codes(np.tile(np.abs(x), (3, 1)), CHANNEL)
    assert (run_linear(ops, np.tile(x, (rows, 1)), LinearSpec(weight, plan=DYNAMIC)) == 1).all()


def test_the_longest_sum_that_int32_holds(ops):
    inputs = 132_000
    spec = LinearSpec(with_codes(np.full((2, inputs), 127), CHANNEL), plan=DYNAMIC)
    assert (run_linear(ops, np.full((2, inputs), 127, np.float32), spec) == np.float32(inputs * 127 * 127)).all()


@pytest.mark.parametrize("scheme", [CHANNEL, Scheme("block", 64)], ids=str)
def test_inputs_round_half_to_even_at_the_start_and_in_the_tail(ops, scheme):
    halves, x = [0.5, 1.5, 2.5, -2.5, -0.5], np.zeros((1, 39), np.float32)
    x[0, :5], x[0, -5:], x[0, 20] = halves, halves, 127
    for plan in (DYNAMIC, UNIT):
        y = run_linear(ops, x, LinearSpec(with_codes(np.eye(39), scheme), plan=plan))[0]
        assert y[:5].tolist() == y[-5:].tolist() == [0, 2, 2, -2, 0]


def test_static_inputs_saturate(ops):
    x, weight = np.array([[1.5, -1.5, 0.25, 3e38, -3e38]], np.float32), with_codes(np.eye(5), CHANNEL)
    symmetric = InputPlan("static", scale=1 / 128)
    assert (run_linear(ops, x, LinearSpec(weight, plan=symmetric)) * 128).tolist() == [[127, -127, 32, 127, -127]]
    affine = replace(symmetric, affine=True, zero_point=-28)
    assert (run_linear(ops, x, LinearSpec(weight, plan=affine)) * 128).tolist() == [[155, -100, 32, 155, -100]]


@pytest.mark.parametrize("kind", INTEGER_MATMUL_KINDS)
@pytest.mark.parametrize("size", [0, 1e-45, 1e-38])
def test_zero_and_denormal_inputs_give_the_bias(ops, kind, size):
    spec, x = layer(kind, 19, 70), uneven(4, 70)
    x[1], x[2, :32] = size, size
    check(ops, x, spec)
    np.testing.assert_array_equal(run_linear(ops, x, spec)[1], spec.bias)


@pytest.mark.parametrize("scheme", [CHANNEL, BLOCK, Scheme(affine=True), Scheme(bits=4, scale_dtype="f16")], ids=str)
@pytest.mark.parametrize("plan", [FLOAT, DYNAMIC], ids=["float", "dynamic"])
def test_tiny_weights_leave_the_bias_whole(ops, scheme, plan):
    values = np.repeat(np.array([[0], [1e-45], [1e-38], [1e-7]], np.float32), 40, axis=1)
    spec = LinearSpec(QTensor.quantize(values, scheme), np.full(4, 5, np.float32), plan)
    np.testing.assert_array_equal(run_linear(ops, normal(3, 40) / 64, spec), np.full((3, 4), 5))


@pytest.mark.parametrize("kind", ["f32", *INTEGER_MATMUL_KINDS[:3]])
@pytest.mark.parametrize("gain", [2.0**-80, 2.0**80])
def test_very_small_and_very_large_inputs(ops, kind, gain):
    check(ops, uneven(5, 70) * np.float32(gain), layer(kind, 19, 70, bias=False))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["f16", "bf16"])
def test_16_bit_weights_widen_exactly(ops, dtype):
    """Every finite f16, denormals too, and every normal bf16."""
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):  # Arm warns of signalling NaNs
        wide = values.astype(np.float32)
    weight = np.where(np.isfinite(wide) & (np.abs(wide) >= formulas.TINY), values, values[0]).reshape(-1, 16)
    y = run_linear(ops, np.eye(16, dtype=np.float32), LinearSpec(weight))
    np.testing.assert_array_equal(y, weight.astype(np.float32).T)


@pytest.mark.parametrize("kind", sorted({*COMMON_KINDS, *INTEGER_MATMUL_KINDS}))
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_input_spoils_its_own_row_alone(ops, kind, bad):
    spec = layer(kind, 19, 70)
    for rows, column in [(1, 0), (9, 37), (9, 69)]:
        x = uneven(rows, 70)
        clean = run_linear(ops, x, spec)
        x[rows // 2, column] = bad
        y = run_linear(ops, x, spec)
        assert not np.isfinite(y[rows // 2]).any()
        np.testing.assert_array_equal(np.delete(y, rows // 2, 0), np.delete(clean, rows // 2, 0))
        if np.isnan(bad):
            assert np.isnan(run_linear(ops, x, spec, "relu")[rows // 2]).all()


@pytest.mark.parametrize("kind", COMMON_KINDS)
def test_weights_may_be_read_only_views(ops, kind):
    spec, x = layer(kind, 19, 70), uneven(3, 70)

    def view(array):
        columns = np.asfortranarray(array)
        columns.flags.writeable = False
        return columns

    weight = spec.weight
    quantized = isinstance(weight, QTensor)
    moved = replace(weight, codes=view(weight.codes), scales=view(weight.scales)) if quantized else view(weight)
    check(ops, x, replace(spec, weight=moved, bias=np.repeat(spec.bias, 2)[::2]))


def test_blocks_that_a_slice_has_cut(ops):
    whole = KINDS["block32-dynamic"].weight(9, 100)
    for weight in (whole[:, 8:], whole[:, 3:], QTensor.quantize(uneven(70, 9), BLOCK).transpose()):
        check(ops, uneven(4, weight.shape[1]), LinearSpec(weight, plan=DYNAMIC))


@pytest.mark.parametrize("kind", ["f32", "block32-dynamic"])
def test_bad_arguments_are_refused(ops, kind):
    spec, gated = layer(kind, 6, 40), layer(kind, 6, 40, gated=True)
    for arguments in [
        (normal(3, 39), spec),
        (normal(3, 41), spec),
        (normal(40), spec),
        (normal(2, 3, 40), spec),
        (normal(3, 40), spec, "swish"),
        (normal(3, 40), spec, None, normal(2, 6)),
        (normal(3, 40), spec, None, normal(3, 5)),
        (normal(3, 40), gated, "silu", normal(3, 3)),
    ]:
        with pytest.raises(InputError):
            run_linear(ops, *arguments)


@pytest.mark.parametrize("name", [each.name for each in GGML_FORMATS])
def test_llama_cpp_types_share_input_scales_and_add_offsets(ops, name):
    scheme = Scheme(number_format=name)
    block = scheme.format.input_block
    for rows, outputs, inputs, gated in [(1, 140, 512, False), (3, 34, block, True), (29, 70, 4608, False)]:
        weight, x = QTensor.quantize(uneven(outputs, inputs), scheme), uneven(rows, inputs)
        spec = LinearSpec(for_kernels(weight), normal(outputs), DYNAMIC, gated, input_block=block)
        runs = x.reshape(-1, block)
        scales = abs(runs).max(axis=1, keepdims=True) / np.float32(127)
        rounded = (np.rint(runs * (1 / scales)) * scales).reshape(x.shape)
        expected = rounded.astype(np.float64) @ weight.dequantize().T + spec.bias
        expected = np.multiply(*np.split(expected, 2, axis=1)) if gated else expected
        tolerance = abs(expected).max() * (2e-4 if ops.device == "cuda" else 1e-5)
        np.testing.assert_allclose(run_linear(ops, x, spec), expected, atol=tolerance)
    table = ops.pack_table(TableSpec(spec.weight))
    np.testing.assert_allclose(run(ops, "embed", np.array([5, 0]), table), weight.dequantize()[[5, 0]], atol=1e-6)
