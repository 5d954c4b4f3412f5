"""Each shape operation equals the same operation on the dequantized array, exactly."""

import math

import numpy as np
import pytest

from quantkit.quant import QTensor, Scheme
from support.backends import device_params
from support.operands import normal
from support.schemes import SCHEMES


def reshape(rng, shape):
    sizes, left = [], math.prod(shape)
    while left > 1 and len(sizes) < 3:
        sizes.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
        left //= sizes[-1]
    return "reshape", (*sizes, -1 if left and rng.random() < 0.5 else left)


def transpose(rng, shape):
    return "transpose", None if rng.random() < 0.2 else [int(axis) - len(shape) for axis in rng.permutation(len(shape))]


def swapaxes(rng, shape):
    return ("swapaxes", *rng.integers(-len(shape), len(shape), 2).tolist()) if shape else transpose(rng, shape)


def flip(rng, shape):
    return "flip", None if rng.random() < 0.2 else tuple(axis for axis in range(len(shape)) if rng.random() < 0.5)


def take(rng, shape):
    axis = int(rng.integers(-len(shape), len(shape))) if shape and rng.random() < 0.8 else None
    size = math.prod(shape) if axis is None else shape[axis]
    counts = [(), (1,), (4,), (2, 3), (0,)][rng.integers(5)] if size else (0,)
    return "take", rng.integers(-size, max(size, 1), counts), axis


def index(rng, shape):
    def part(size):
        if size and rng.random() < 0.2:
            return int(rng.integers(-size, size))
        start, stop = (None if rng.random() < 0.5 else int(rng.integers(-size - 1, size + 2)) for _ in range(2))
        return slice(start, stop, int(rng.choice([1, 1, 2, 3, -1, -2])))

    key = [part(size) for size in shape]
    if key and rng.random() < 0.3:
        key[rng.integers(len(key))] = Ellipsis
    if rng.random() < 0.2:
        key.insert(rng.integers(len(key) + 1), None)
    return "__getitem__", tuple(key)


def broadcast(rng, shape):
    return "broadcast_to", (*[2] * rng.integers(2), *(int(rng.integers(1, 4)) if n == 1 else n for n in shape))


MOVES = [reshape, transpose, swapaxes, flip, take, index, broadcast]


def apply(q, x, name, *arguments):
    q = getattr(q, name)(*arguments)
    x = np.asarray(x[arguments[0]] if name == "__getitem__" else getattr(np, name)(x, *arguments))
    np.testing.assert_array_equal(q.to("cpu").dequantize(), x, strict=True, err_msg=f"{name}{arguments}")
    return q, x


def sample(rng, scheme, device):
    shape = tuple(rng.choice([1, 2, 3, 6, 7, 8], rng.integers(1, 4)).tolist())
    q = QTensor.quantize(rng.standard_normal(shape), scheme, input_axis=int(rng.integers(len(shape))))
    return q.to(device), q.dequantize()


@pytest.mark.parametrize("device", device_params())
@pytest.mark.parametrize("move", MOVES)
def test_one_operation(device, move):
    rng = np.random.default_rng(0)
    for scheme in SCHEMES * 4:
        q, x = sample(rng, scheme, device)
        moved, _ = apply(q, x, *move(rng, x.shape))
        assert (moved.scheme, moved.device) == (q.scheme, device)


@pytest.mark.parametrize("device", device_params())
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_chains_of_operations_and_bytes(device, scheme):
    rng = np.random.default_rng(SCHEMES.index(scheme))
    for _ in range(8):
        q, x = sample(rng, scheme, device)
        for move in rng.choice(MOVES, 4):
            q, x = apply(q, x, *move(rng, x.shape))
        np.testing.assert_array_equal(QTensor.from_bytes(q.to_bytes()).dequantize(), x, strict=True)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_lists_and_masks_index_as_in_numpy(scheme):
    q = QTensor.quantize(normal(4, 10), scheme)
    x = q.dequantize()
    for key in ([3, 0, 0], (slice(None), [9, 2]), ([0, 1], [5, 7]), x > 0):
        apply(q, x, "__getitem__", key)


def test_sizes_and_axes_may_be_separate_arguments():
    q = QTensor.quantize(normal(2, 3, 40), Scheme("block", 32))
    np.testing.assert_array_equal(q.reshape(24, -1).dequantize(), q.dequantize().reshape(24, -1), strict=True)
    np.testing.assert_array_equal(q.transpose(2, 0, 1).dequantize(), q.dequantize().transpose(2, 0, 1), strict=True)


def test_scales_are_repeated_only_where_blocks_are_cut():
    q = QTensor.quantize(normal(6, 128), Scheme("block", 32))
    assert q[1:4, 32:].block_shape == q.flip().block_shape == q.take([5, 0], 0).block_shape == (1, 32)
    assert q.reshape((12, 64)).block_shape == (1, 32) and q.transpose().block_shape == (32, 1)
    assert q[:, ::2].block_shape == q[:, 16:].block_shape == (1, 16)
    assert q.broadcast_to((1000, 6, 128)).scales.size == q.scales.size
    assert QTensor.quantize(normal(6, 128), Scheme("tensor")).reshape((4, 3, -1))[::2].scales.size == 1


@pytest.mark.parametrize("device", device_params())
def test_bad_arguments_raise_as_in_numpy(device):
    q = QTensor.quantize(normal(4, 10), Scheme("block", 4)).to(device)
    for name, *arguments in [
        ("reshape", (3, -1)),
        ("transpose", (0, 0)),
        ("transpose", (0,)),
        ("swapaxes", 0, 2),
        ("flip", 2),
        ("take", [4], 0),
        ("take", [-41]),
        ("take", [0], 2),
        ("broadcast_to", (4, 11)),
        ("__getitem__", 4),
        ("__getitem__", (0, 0, 0)),
    ]:
        with pytest.raises((ValueError, IndexError)):
            getattr(q, name)(*arguments)
