"""`--preset fast --activations static`: images stay int8 through a ResNet, and every way to run it agrees."""

import numpy as np
import pytest

import quantkit
from quantkit import nn
from quantkit.architectures.tracing import interpreter
from quantkit.backends import get_backend
from quantkit.backends.protocol import Int8Images
from quantkit.evaluation.runners import NetworkRunner
from quantkit.graph.int8_images import round_static
from quantkit.quant import InputPlan
from support import tiny
from support.backends import backend_named, backend_params
from support.operands import normal

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
INPUTS = {"pixel_values": normal(3, 3, 45, 38)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("static")
    sizes = {"layer_type": "bottleneck", "embedding_size": 32, "hidden_sizes": [128, 256], "depths": [2, 2]}
    source = tiny.write_model("resnet", folder / "float", **sizes)
    np.savez(folder / "data.npz", pixel_values=normal(8, 3, 45, 38, seed=1))
    options = {"preset": "fast", "activations": "static", "data": folder / "data.npz"}
    return {
        "float": source,
        "int8": quantkit.quantize(source, folder / "int8", **options),
        "float residuals": quantkit.quantize(source, folder / "kept", recipe={"int8_residuals": False}, **options),
    }


@pytest.mark.parametrize(("name", "version", "in_int8"), [("int8", 2, 12), ("float residuals", 1, 10)])
def test_which_outputs_stay_int8(models, monkeypatch, name, version, in_int8):
    pytest.importorskip("quantkit._native")
    model, kinds = quantkit.load(models[name], "native"), []
    convolve = model.backend.conv_with_ranges

    def noting(*arguments):
        kinds.append(type((result := convolve(*arguments))[0]))
        return result

    monkeypatch.setattr(model.backend, "conv_with_ranges", noting)
    model(**INPUTS)
    assert (len(kinds), kinds.count(Int8Images)) == (15, in_int8)
    assert quantkit.inspect(models[name])["format_version"] == version


@pytest.mark.parametrize("backend", backend_params())
def test_whole_streamed_and_observed_runs_give_the_same_bits(models, backend):
    ops, network = backend_named(backend), quantkit.load(models["int8"]).network
    batch = network.prepare(ops, INPUTS)
    whole = ops.download(interpreter(network, ops, batch).run())
    with nn.observe(lambda layers, x: None):
        np.testing.assert_array_equal(ops.download(interpreter(network, ops, batch).run()), whole)
    (streamed,) = NetworkRunner(network, streamed=True).outputs(ops, [INPUTS], lambda share: None)
    np.testing.assert_array_equal(ops.download(streamed), whole)
    expected, kept = (quantkit.load(models[name], "reference")(**INPUTS) for name in ("float", "float residuals"))
    assert np.abs(whole - expected).max() < 0.05 * np.abs(expected).max()
    assert np.abs(whole - kept).max() > 1e-4 * np.abs(expected).max()


def test_a_nan_spoils_its_own_image_alone(models):
    model, pixels = quantkit.load(models["int8"]), INPUTS["pixel_values"].copy()
    clean, ops = model(**INPUTS), model.backend
    batch = model.network.prepare(ops, {"pixel_values": pixels})
    pixels[1, 0, 4, 4] = np.nan
    ops.write(batch.values, pixels)
    result = ops.download(model.network.forward(ops, batch))
    assert np.isnan(result[1]).all()
    np.testing.assert_array_equal(result[::2], clean[::2])


def test_rounding_clips_and_keeps_what_is_not_finite():
    x, plan = np.float32([0.26, -1, 100, np.inf, np.nan]), InputPlan("static", (), True, 0.25, -126)
    np.testing.assert_array_equal(round_static(get_backend("reference"), x, plan), [0.25, -0.5, 63.25, np.nan, np.nan])


def test_an_onnx_export_says_that_its_residuals_are_float(models, tmp_path):
    with pytest.warns(quantkit.QuantkitWarning, match="keeps residuals in float"):
        quantkit.export_model(models["int8"], format="onnx", output=tmp_path / "model.onnx")
