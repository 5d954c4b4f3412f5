"""A number format that one file adds works with every algorithm and command."""

import ml_dtypes
import numpy as np
import pytest

import quantkit
from extensions.number_format import E2M1
from quantkit import InputError, QTensor, Scheme, nn
from quantkit.quant.number_formats import NUMBER_FORMATS
from quantkit.quant.recipe import resolve_recipe
from quantkit.quant.roles import TensorInfo
from support.backends import backend_named, backend_params
from support.calibrating import outlier_llama, quantized_tensors, token_rows
from support.operands import normal

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(NUMBER_FORMATS, "e2m1", E2M1())


def test_its_values_are_those_of_ml_dtypes():
    weight = normal(6, 65)
    tensor = QTensor.from_bytes(QTensor.quantize(weight, Scheme("channel", number_format="e2m1")).to_bytes())
    scales = abs(weight).max(axis=1, keepdims=True) / 6
    expected = (weight / scales).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales
    np.testing.assert_array_equal(tensor.dequantize(), expected)


@pytest.mark.parametrize("backend", backend_params())
def test_a_layer_runs_it_dequantized(backend):
    layer, x = nn.quantize(nn.Linear(normal(8, 64)), Scheme(number_format="e2m1")), normal(3, 64)
    np.testing.assert_allclose(layer(x, backend=backend_named(backend)), x @ layer.weight.dequantize().T, atol=1e-4)


def test_it_goes_through_quantize_eval_and_export(cli, tmp_path):
    model, data, errors = outlier_llama(tmp_path / "float"), token_rows(tmp_path / "rows.npz", rows=32), {}
    (tmp_path / "fp4.toml").write_text('number_format = "e2m1"')
    for preset, flags in {"plain": (), "accurate": ("--data", data)}.items():
        assert cli("quantize", model, "--recipe", "fp4.toml", "--preset", preset, *flags, "-o", preset).status == 0
        outcome = cli("eval", preset, "--data", token_rows(tmp_path / "test.npz", seed=1), "--json")
        assert outcome.status == 0, outcome.err
        report = outcome.json
        assert "e2m1 block 32 weights with float activations, dequantized" in report["quantized"]["arithmetic"]
        errors[preset] = report["metrics"]["kl"]["value"]
    assert 0 < errors["accurate"] < 0.5 * errors["plain"]
    formats = {name: tensor.scheme.format.name for name, tensor in quantized_tensors("accurate").items()}
    assert formats.pop("model.embed_tokens.weight") == "int8" and set(formats.values()) == {"e2m1"}
    assert cli("export", "plain", "--format", "gguf", "-o", "m.gguf").refused("is e2m1, not one of int8")
    assert cli("export", "plain", "--format", "float", "-o", "restored").status == 0
    assert cli("quantize", model, "--recipe", "plain", "--json").json["output"] == "float-e2m1"
    small, restored = (quantkit.load(path).network.blocks[0].mlp.down for path in ("plain", "restored"))
    np.testing.assert_array_equal(small.weight.dequantize(), restored.weight)


def test_a_model_in_a_format_that_is_not_registered_is_refused(cli, tmp_path, monkeypatch):
    small = quantkit.quantize(outlier_llama(tmp_path / "float"), tmp_path / "small", number_format="e2m1")
    monkeypatch.delitem(NUMBER_FORMATS, "e2m1")
    assert cli("eval", small).refused("'e2m1'")


def test_later_bits_ask_for_integers():
    tensor = TensorInfo("w", "linear", (64, 64))
    assert resolve_recipe(recipe={"number_format": "e2m1"}, bits=4).settings_for(tensor).scheme.format.name == "int4"
    recipe = resolve_recipe(recipe={"bits": 4, "rules": [{"match": "w", "number_format": "int8"}]})
    assert recipe.settings_for(tensor).scheme.format.name == "int8"


@pytest.mark.parametrize("setting", [{"bits": 8}, {"affine": True}, {"activations": "static"}], ids=str)
def test_a_setting_that_it_cannot_have_is_refused(setting):
    with pytest.raises(InputError, match="e2m1"):
        resolve_recipe(number_format="e2m1", **setting)
