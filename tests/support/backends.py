"""The backends that this machine can run, as test parameters, and running one operation on host arrays."""

import os
from unittest import mock

import numpy as np
import pytest

from quantkit.backends import availability, get_backend, native


def _param(name, backend):
    reason = availability()[backend]
    marks = [pytest.mark.gpu] if backend == "cuda" else []
    return pytest.param(name, id=name, marks=[*marks, pytest.mark.skipif(reason is not None, reason=str(reason))])


def kernel_set_params():
    """Each native kernel set that the CPU has."""
    return [_param(name, "native") for name in (["portable"] if native.unavailable() else native.kernel_sets())]


def backend_params():
    return [_param("reference", "reference"), *kernel_set_params(), _param("cuda", "cuda")]


def device_params():
    return [_param("cpu", "reference"), _param("cuda", "cuda")]


def backend_named(name, threads=2):
    """The reference, cuda, or the native backend on the kernel set of that name."""
    if name in ("reference", "cuda"):
        return get_backend(name, threads)
    with mock.patch.dict(os.environ, QUANTKIT_ISA=name):
        ops = get_backend("native", threads)
    assert ops.kernels == name
    return ops


def run(ops, operation, *arguments):
    """Upload the arrays among the arguments, run the operation, and download its result. Inputs must not change."""
    placed = [ops.upload(value.copy()) if isinstance(value, np.ndarray) else value for value in arguments]
    result = getattr(ops, operation)(*placed)
    for value, tensor in zip(arguments, placed, strict=True):
        if isinstance(value, np.ndarray):
            assert np.array_equal(ops.download(tensor), value, equal_nan=True), "the operation changed an input"
    return tuple(map(ops.download, result)) if type(result) is tuple else ops.download(result)


def run_linear(ops, x, spec, activation=None, residual=None):
    return run(ops, "linear", x, ops.pack_linear(spec), activation, residual)


def run_conv(ops, x, spec, activation=None, residual=None):
    return run(ops, "conv", x, ops.pack_conv(spec), activation, residual)
