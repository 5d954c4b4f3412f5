"""Files of format version 1, and what their release read from them. Every later one must open them as they are."""

from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit import nn
from quantkit.checkpoint import open_checkpoint
from quantkit.quant.matrices import effective_weight
from support.onnx_graphs import in_runtime

FOLDER = Path(__file__).with_name("v1")


@pytest.fixture(scope="module")
def expected():
    with np.load(FOLDER / "expected.npz") as arrays:
        return dict(arrays)


def test_every_scheme_restores(expected):
    quantized = {name: t for name, t in open_checkpoint(FOLDER / "quantized").tensors.items() if t.scheme}
    assert len(quantized) == 8
    for name, tensor in quantized.items():
        rows = effective_weight(tensor.load(), tensor.plan, 1) @ np.cos(np.arange(tensor.shape[1]))
        np.testing.assert_allclose(rows, expected[name], atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_the_model_runs(expected, backend):
    with np.load(FOLDER / "ids.npz") as arrays:
        logits = quantkit.load(FOLDER / "quantized", backend)(arrays["input_ids"][:1])
    # A last bit may flip an activation's code in a few tokens.
    assert np.median(np.abs(logits - expected["logits"])) < 1e-4


def test_it_finds_its_float_model_and_meets_its_report():
    report = quantkit.evaluate(FOLDER / "quantized", data=FOLDER / "ids.npz", baseline=FOLDER / "report.json")
    assert report.passed
    assert report.to_dict()["gate"]["checks"]


def test_its_recorded_recipe_still_makes_a_model(tmp_path):
    again = quantkit.quantize(FOLDER / "float", tmp_path / "out", recipe=FOLDER / "quantized", data=FOLDER / "ids.npz")
    old, new = ([t["scheme"] for t in quantkit.inspect(path)["tensors"]] for path in (FOLDER / "quantized", again))
    assert new == old


def test_a_job_and_its_recipe_file(tmp_path):
    assert quantkit.batch(FOLDER / "job.toml", tmp_path).passed


def test_a_saved_module(expected):
    output = nn.load(FOLDER / "module.safetensors")(expected["module_input"])
    np.testing.assert_allclose(output, expected["module_output"], atol=1e-5)


def test_an_imported_model_runs_from_its_stored_graph():
    """It has a convolution with batch norm, a transposed one and a GRU, whose stored layouts must not change."""
    folder = FOLDER / "imported"
    with np.load(folder / "x.npz") as arrays:
        wanted = in_runtime(folder / "model.onnx", dict(arrays))["y"]
        np.testing.assert_allclose(
            quantkit.load(folder / "quantized")(arrays["x"]), wanted, atol=0.05 * wanted.std(0).mean()
        )
    assert quantkit.evaluate(folder / "quantized").metrics["relative_error"].value < 2e-4
