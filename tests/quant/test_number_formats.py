"""Each number format's values and bytes, against the gguf package and ml_dtypes."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from quantkit import InputError, QTensor, Scheme
from quantkit.formats.gguf.mixes import NOISE
from quantkit.quant.ggml_layout import GGML_TYPES
from quantkit.quant.matrices import from_blocks, to_blocks
from quantkit.quant.number_formats import FP8, MXFP4, NUMBER_FORMATS
from support.operands import normal, uneven


def ggml_scheme(name):
    return Scheme(scale_dtype="f16", number_format=GGML_TYPES[name].format_name)


def awkward():
    """Rows of zeros, of one sign, of one value, with an outlier, and with tiny values."""
    weight = uneven(12, 512)
    weight[0], weight[1], weight[2], weight[3] = 0, abs(weight[1]), -abs(weight[2]), 0.25
    weight[4, 7], weight[5, :300], weight[6] = 80, 0, weight[6] * 1e-2
    return weight


@pytest.mark.parametrize("name", GGML_TYPES)
def test_the_gguf_package_decodes_our_bytes_to_exactly_our_values(name):
    weight = QTensor.quantize(awkward(), ggml_scheme(name))
    data = to_blocks(weight)
    np.testing.assert_array_equal(gguf.dequantize(data, gguf.GGMLQuantizationType[name]), weight.dequantize())
    np.testing.assert_array_equal(from_blocks(data, weight.scheme).dequantize(), weight.dequantize())
    assert data.nbytes == weight.scheme.stored_bytes(weight.shape)


@pytest.mark.parametrize("name", GGML_TYPES)
def test_we_decode_any_bytes_as_the_gguf_package_does(name):
    data = np.random.default_rng(0).integers(0, 256, (40, GGML_TYPES[name].row_bytes(256)), np.uint8)
    with np.errstate(all="ignore"):
        theirs = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
        ours, finite = from_blocks(data, ggml_scheme(name)).dequantize(), np.isfinite(theirs)
    np.testing.assert_allclose(ours[finite], theirs[finite], rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in GGML_TYPES if name != "Q8_0"])
def test_the_noise_that_a_mix_assumes_is_the_real_one(name):
    weight = normal(64, 1024)
    error = np.square(QTensor.quantize(weight, ggml_scheme(name)).dequantize() - weight).mean()
    assert error == pytest.approx(NOISE[name], rel=0.2)


@pytest.mark.parametrize(("ours", "theirs"), [(FP8, ml_dtypes.float8_e4m3fn), (MXFP4, ml_dtypes.float4_e2m1fn)])
def test_small_floats_round_and_are_stored_as_in_ml_dtypes(ours, theirs):
    values = np.concatenate([normal(4000) * np.exp2(np.arange(4000) % 20 - 12), np.arange(-64, 64) / 8])
    values = values.astype(np.float32).clip(-ours.largest, ours.largest)
    codes = ours.encode(values).astype(np.int8)
    np.testing.assert_array_equal(ours.decode(codes), values.astype(theirs).astype(np.float32))
    np.testing.assert_array_equal(ours.to_bits(codes).view(theirs).astype(np.float32), ours.decode(codes))


@pytest.mark.parametrize("name", NUMBER_FORMATS)
def test_a_tensor_of_any_format_survives_its_bytes(name):
    weight = QTensor.quantize(awkward(), Scheme(number_format=name))
    np.testing.assert_array_equal(QTensor.from_bytes(weight.to_bytes()).dequantize(), weight.dequantize())
    assert not weight.dequantize()[0].any()


@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_pack_into_their_bits(bits):
    number_format = NUMBER_FORMATS[f"int{bits}"]
    codes = np.random.default_rng(bits).integers(*number_format.code_range(True), (3, 37), np.int8, endpoint=True)
    packed = number_format.pack(codes)
    assert packed.shape == (3, -(-37 * bits // 8))
    np.testing.assert_array_equal(number_format.unpack(packed, codes.shape), codes)


def test_a_row_that_super_blocks_do_not_divide_is_refused():
    with pytest.raises(InputError, match="multiple of 256"):
        QTensor.quantize(normal(2, 288), Scheme(number_format="q4_k"))
