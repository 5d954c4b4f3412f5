"""Shapes that give each multiprocessor several tiles, which the conformance suite's are too small to do."""

from dataclasses import replace

import numpy as np
import pytest

from quantkit import Scheme
from quantkit.algorithms import gptq
from quantkit.backends import Sequences, cuda, get_backend
from quantkit.backends.specs import AttentionSpec, LinearSpec, Rotary
from quantkit.base.errors import InputError
from quantkit.quant import InputPlan, Rotate, Smooth
from quantkit.quant.arrays import BFLOAT16, to_device
from support import formulas
from support.backends import run, run_linear
from support.gpu import NEEDS_GPU
from support.operands import BLOCK, CHANNEL, FLOAT_KINDS, KINDS, normal, uneven, with_codes

pytestmark = NEEDS_GPU


@pytest.fixture
def ops():
    return get_backend("cuda")


@pytest.mark.parametrize("scheme", [CHANNEL, BLOCK], ids=str)
@pytest.mark.parametrize("shape", [(2500, 4900, 700), (300, 520, 1000), (1, 9001, 1000), (16, 3000, 1000)], ids=str)
def test_integer_sums_are_exact(ops, scheme, shape):
    rows, outputs, inputs = shape
    rng = np.random.default_rng(0)
    x, codes = (rng.integers(-127, 128, (n, inputs)).astype(np.float32) for n in (rows, outputs))
    layer = ops.pack_linear(LinearSpec(with_codes(codes, scheme), plan=InputPlan("static", scale=1.0)))
    for _ in range(2):
        np.testing.assert_array_equal(run(ops, "linear", x, layer), x @ codes.T)


@pytest.mark.parametrize("kind", ["channel-dynamic", "channel-dynamic_affine", "int4_channel-dynamic", "bf16"])
@pytest.mark.parametrize("outputs", [1030, 1024])
def test_every_epilogue_over_many_tiles(ops, kind, outputs):
    x, spec = uneven(700, 384), LinearSpec(KINDS[kind].weight(outputs, 384), normal(outputs), KINDS[kind].plan)
    for arguments in [
        (replace(spec, bias=None),),
        (spec, "gelu_tanh", normal(700, outputs)),
        (replace(spec, gated=True), "silu"),
    ]:
        formulas.assert_within(run_linear(ops, x, *arguments), *formulas.linear(x, *arguments))


@pytest.mark.parametrize("kind", ["channel-dynamic", "block32_f16-dynamic", "int4_block32-dynamic"])
@pytest.mark.parametrize("width", [4096, 14336, 28672])
def test_wide_rows_are_smoothed_and_rotated(ops, kind, width):
    plan = replace(KINDS[kind].plan, transforms=(Smooth(np.exp(normal(width) / 2)), Rotate(256)))
    spec = LinearSpec(KINDS[kind].weight(70, width), plan=plan)
    for rows in (1, 3, 20):
        x = uneven(rows, width)
        formulas.assert_within(run_linear(ops, x, spec), *formulas.linear(x, spec))


@pytest.mark.parametrize("head_dim", [80, 128, 256])
def test_a_long_prompt_and_a_step_after_it(ops, head_dim):
    turns = Rotary(np.geomspace(1, 1e-4, head_dim // 2, dtype=np.float32))
    spec = AttentionSpec(4, 1, head_dim, head_dim**-0.5, causal=True, rotary=turns)
    layer, qkv = ops.pack_attention(spec), normal(1101, spec.input_width) + 0.5
    cache = ops.new_cache(layer, 1, 1200)
    prompt = run(ops, "attention", qkv[:-1], layer, Sequences.of(ops, [1100]), cache)
    step = run(ops, "attention", qkv[-1:], layer, Sequences.of(ops, [1], [1100]), cache)
    actual, expected = np.vstack([prompt, step]), formulas.attention(qkv, spec)[0]
    assert np.linalg.norm(actual - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", FLOAT_KINDS)
@pytest.mark.parametrize("shape", [(0, 5, 40), (1, 70, 33), (150, 67, 131), (40, 256, 512)], ids=str)
def test_bf16_precision_rounds_both_operands_and_sums_in_float32(kind, shape):
    rows, outputs, inputs = shape
    x, spec = uneven(rows, inputs), LinearSpec(KINDS[kind].weight(outputs, inputs), normal(outputs))
    rounded = x.astype(BFLOAT16).astype(np.float32), replace(spec, weight=spec.weight.astype(BFLOAT16))
    formulas.assert_within(run_linear(cuda.at_precision("bf16"), x, spec, "relu"), *formulas.linear(*rounded, "relu"))


def test_running_out_of_memory_is_a_clear_error_and_leaves_the_backend_usable(ops):
    layer = ops.pack_attention(AttentionSpec(8, 8, 128, 1.0))
    with pytest.raises(InputError, match="GPU is out of memory"):
        ops.new_cache(layer, 1000, 1_000_000)
    assert run(ops, "activate", np.float32([-1, 2]), "relu").tolist() == [0, 2]


@pytest.mark.parametrize("kind", ["channel-dynamic", "channel-static_affine", "int4_channel-dynamic"])
def test_the_gemm_for_other_cards_gives_hoppers_bits(ops, kind, monkeypatch):
    from quantkit.backends.cuda import matmul

    x, spec = uneven(300, 1000), LinearSpec(KINDS[kind].weight(520, 1000), normal(520), KINDS[kind].plan)
    expected, ampere = run_linear(ops, x, spec, "relu"), matmul.card()._replace(capability=80)
    monkeypatch.setattr(matmul, "card", lambda: ampere)
    np.testing.assert_array_equal(run_linear(ops, x, spec, "relu"), expected)


def test_the_host_does_not_run_far_ahead_of_long_matmuls(ops):
    """Whatever is queued must finish before an interrupted process can exit."""
    import cupy

    layer, x = ops.pack_linear(LinearSpec(np.ones((8192, 8192), np.float32))), cupy.ones((4096, 8192), np.float32)
    ends = []
    for _ in range(12):
        ops.linear(x, layer)
        ends.append(cupy.cuda.get_current_stream().record())
    assert ends[-3].done


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize("width", [77, 4096, 14336])
def test_a_float_matmul_on_tensor_cores_is_as_accurate_as_float32(ops, monkeypatch, dtype, width):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(4096, width)).astype(np.float32), random.normal(size=(4096, width)).astype(dtype)
    exact = x[:64].astype(float) @ weight.astype(float).T

    def error():
        return np.linalg.norm(run_linear(ops, x, LinearSpec(weight))[:64] - exact) / np.linalg.norm(exact)

    split = error()
    monkeypatch.setattr("quantkit.backends.cuda.matmul._FAST_TENSOR_CORES", ())
    plain = error()
    assert split < 1.5 * plain < 1e-5


@pytest.mark.parametrize("scheme", [Scheme("block", 32, bits=4), Scheme("channel", affine=True, bits=3)], ids=str)
def test_gptqs_kernel_rounds_as_the_cpu_does(scheme):
    random = np.random.default_rng(0)
    targets = 4 * random.standard_normal((32, 1000), np.float32)
    factors = np.float32(np.eye(32) + 0.1 * np.tril(random.standard_normal((32, 32)), -1))
    points = random.integers(-2, 3, 1000, np.int8) if scheme.affine else None
    on_gpu = [None if each is None else to_device(each, "cuda") for each in (targets, factors, points)]
    expected, actual = gptq._round_columns(targets, factors, points, scheme), gptq._round_columns(*on_gpu, scheme)
    assert (to_device(actual[0], "cpu") == expected[0]).mean() > 0.999
    assert np.isclose(to_device(actual[1], "cpu"), expected[1], atol=1e-4).mean() > 0.999
