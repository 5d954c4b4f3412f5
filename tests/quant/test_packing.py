import numpy as np
import pytest

from quantkit.quant.packing import pack_codes, unpack_codes
from quantkit.quant.scheme import packed_shape


def test_the_earlier_int4_code_takes_the_low_half():
    codes = np.array([[1, -2, -8], [7, 0, -1]], np.int8)
    assert pack_codes(codes, 4).tobytes() == bytes([0xE1, 0x08, 0x07, 0x0F])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (33,), (3, 0), (3, 7), (2, 3, 8)], ids=str)
def test_packing_loses_nothing(bits, shape):
    codes = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, np.int8)
    for view in (codes, codes.T):
        packed = pack_codes(view, bits)
        assert packed.shape == packed_shape(view.shape, bits)
        np.testing.assert_array_equal(unpack_codes(packed, view.shape, bits), view, strict=True)
