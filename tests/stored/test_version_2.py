"""A file of format version 2, and what was read from it when that version was new."""

from pathlib import Path

import numpy as np

import quantkit
from quantkit.checkpoint import open_checkpoint

FOLDER = Path(__file__).with_name("v2")


def test_every_number_format_restores():
    quantized = open_checkpoint(FOLDER / "formats.safetensors").tensors
    assert quantkit.inspect(FOLDER / "formats.safetensors")["format_version"] == 2
    assert len({str(each.scheme) for each in quantized.values()}) == 18
    with np.load(FOLDER / "expected.npz") as expected:
        for name, tensor in quantized.items():
            np.testing.assert_allclose(tensor.load().dequantize() @ np.cos(np.arange(256)), expected[name], atol=1e-9)
