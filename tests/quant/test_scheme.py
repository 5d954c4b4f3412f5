import pytest

from quantkit.base.errors import InputError
from quantkit.quant import QTensor, Scheme
from support.operands import normal
from support.schemes import SCHEMES


@pytest.mark.parametrize(
    ("granularity", "shape", "input_axis", "expected"),
    [
        ("tensor", (6, 70), 1, (6, 70)),
        ("channel", (6, 70), 1, (1, 70)),
        ("channel", (6, 70), 0, (6, 1)),
        ("channel", (6, 70, 3, 3), 1, (1, 70, 3, 3)),
        ("channel", (70,), -1, (70,)),
        ("block", (6, 70), -1, (1, 32)),
        ("block", (70, 6), 0, (32, 1)),
        ("block", (6, 70, 3, 3), 1, (1, 32, 1, 1)),
    ],
)
def test_block_shapes(granularity, shape, input_axis, expected):
    assert Scheme(granularity).block_shape(shape, input_axis) == expected


def test_a_kernel_with_few_channels_gets_one_scale_an_output():
    assert Scheme().for_convolution((8, 31, 3, 3)).granularity == "channel"
    assert Scheme().for_convolution((8, 32, 3, 3)).granularity == "block"
    assert Scheme("tensor").for_convolution((8, 3, 3, 3)).granularity == "tensor"


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_stored_bytes_counts_what_is_stored(scheme):
    q = QTensor.quantize(normal(5, 11), scheme)
    parts = [scheme.format.pack(q.codes), q.scales, *([q.zero_points] if scheme.affine else [])]
    assert scheme.stored_bytes((5, 11)) == sum(part.nbytes for part in parts)


@pytest.mark.parametrize(
    "fields",
    [
        {"granularity": "chanel"},
        {"block_size": 0},
        {"block_size": 32.0},
        {"block_size": True},
        {"bits": 1},
        {"bits": "8"},
        {"affine": 1},
        {"scale_dtype": "bf16"},
    ],
    ids=str,
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Scheme(**fields)


def test_an_input_axis_outside_the_tensor_is_refused():
    with pytest.raises(InputError, match="Input axis 2"):
        Scheme().block_shape((3, 4), 2)
