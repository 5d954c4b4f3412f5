"""The algorithms of `accurate` and `best`: each against its formula, and what they promise together."""

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitWarning
from quantkit.algorithms.calibration import memory, own_text
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.gptq import HessianFactor
from quantkit.algorithms.search import ranking
from quantkit.architectures.generation import sample_tokens
from quantkit.backends import get_backend
from quantkit.quant import InputPlan
from quantkit.quant.recipe import resolve_recipe
from quantkit.workflows import held_out
from quantkit.workflows.load import open_model
from support.calibrating import main_error, token_rows, weight_bytes
from support.operands import normal
from support.tiny import write_model

SHORT = {"limit": 2, "window": 32}


def notes(model):
    return quantkit.inspect(model)["notes"]


def test_the_factor_solves_with_the_damped_hessian():
    x, rows = normal(500, 80) @ normal(80, 80, seed=1), normal(3, 80)
    hessian = x.T @ x
    damped = hessian + np.diag(hessian.diagonal() * 0.5 * 80 / 500 + 0.01 * hessian.diagonal().mean())
    expected = np.linalg.solve(damped, rows.T).T
    found = HessianFactor.of(hessian, 500, InputPlan(), 80, 32).solve(rows)
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


def test_tokens_are_sampled_by_their_probability():
    probabilities = np.array([0.5, 0, 0.2, 0.3], np.float32)
    with np.errstate(divide="ignore"):
        picks, found = sample_tokens(np.tile(np.log(probabilities), (1000, 1)), np.arange(0.5, 1000) / 1000)
    assert np.bincount(picks).tolist() == [500, 0, 200, 300]
    np.testing.assert_allclose(found[0], probabilities, atol=1e-6)


@pytest.mark.parametrize("kind", ["llama", "granitemoe", "bert-tagger"])
def test_each_algorithm_lowers_the_error(tmp_path, kind):
    model = write_model(kind, tmp_path / "float", num_hidden_layers=3)
    rows, errors = token_rows(tmp_path / "rows.npz", 64), []
    for index, more in enumerate([{"sequential": False}, {}, {"two_sided": True, "token_weights": True}]):
        small = quantkit.quantize(
            model, tmp_path / str(index), preset="accurate", bits=3, data=rows, limit=64, own_text=0, **more
        )
        errors.append(main_error(small, data=token_rows(tmp_path / "test.npz", 32, seed=1)))
    assert errors[2] < errors[1] < errors[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_5_text", {"scheme": "Q4_0", "window": 32, "limit": 256}),
        ("gpt2", {"granularity": "tensor"}),
        ("gemma4_text", {"bits": 4, "affine": True}),
        ("llama", {"scheme": "NVFP4"}),
        ("t5", {"bits": 4}),
        ("bert-embeddings", {"target": "onnx"}),
        *((kind, {"bits": 4}) for kind in ("resnet", "vit", "clip", "wav2vec2")),
    ],
    ids=str,
)
def test_best_beats_plain(tmp_path, kind, options):
    model, limit = (
        write_model(kind, tmp_path / "float"),
        2 if kind in ("gemma4_text", "wav2vec2") else 8,
    )
    found = notes(quantkit.quantize(model, tmp_path / "small", preset="best", **{"limit": limit} | options))["held_out"]
    assert 0 < found["error"] < found["plain_error"]


def test_the_bytes_do_not_depend_on_threads_or_memory(tmp_path, monkeypatch):
    model = write_model("mixtral", tmp_path / "float")
    options = {"preset": "best", "bits": 4, "data": token_rows(tmp_path / "rows.npz", 3, 32), **SHORT}
    expected = weight_bytes(quantkit.quantize(model, tmp_path / "free", threads=2, **options))
    monkeypatch.setattr(own_text, "_plan_memory", lambda *_: (1, 1))
    monkeypatch.setattr(memory, "_split", lambda groups, *_: [list(group) for group in groups] or [[]])
    assert weight_bytes(quantkit.quantize(model, tmp_path / "tight", threads=1, **options)) == expected


def test_a_chat_model_also_writes_chats(tmp_path):
    folder = write_model("llama", tmp_path / "float")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}User says: {{ m.content }}{% endfor %}")
    loaded, context = open_model(folder), CalibrationContext(tmp_path, get_backend())
    windows = [
        each.inputs["input_ids"] for each in own_text.write_windows(loaded.network, folder, range(8), 64, context)
    ]
    assert len({window.tobytes() for window in windows}) == 8
    assert [index for index, window in enumerate(windows) if np.array_equal(window[:4], windows[1][:4])] == [1, 5]


def test_the_user_sets_the_share_of_own_text(cli, tmp_path):
    write_model("llama", tmp_path / "float")
    rows, command = (
        token_rows(tmp_path / "rows.npz", 4, 32),
        ("quantize", "float", "--preset", "accurate", "--json", "--force"),
    )
    given = (*command, "--data", rows, "--limit", 2, "--window", 32)
    assert cli(*given).json["calibration"]["added_units"] == 2
    assert cli(*given, "--own-text", 0.75).json["calibration"]["added_units"] == 6
    assert "added_units" not in cli(*given, "--own-text", 0).json["calibration"]
    assert cli(*command, "--limit", 2, "--window", 32).json["calibration"]["name"] == "the model's own text"
    assert cli(*given, "--own-text", 1).refused("own_text", "under 1")


@pytest.mark.parametrize("kind", ["resnet", "bert-embeddings"])
def test_another_model_s_thin_data_is_filled_up(tmp_path, kind):
    np.savez(tmp_path / "x.npz", pixel_values=normal(4, 3, 32, 32))
    (tmp_path / "x.txt").write_text("The same line.\n" * 5000)
    data, model = tmp_path / ("x.npz" if kind == "resnet" else "x.txt"), write_model(kind, tmp_path / "float")
    assert (
        notes(quantkit.quantize(model, tmp_path / "small", preset="accurate", data=data))["calibration"]["added_units"]
        > 20
    )


def test_a_preset_that_is_worse_than_plain_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "_plain", lambda recipe, settings: type(settings)(bits=8))
    with pytest.warns(QuantkitWarning, match="accurate is worse here"):
        quantkit.quantize(
            write_model("llama", tmp_path / "float"), tmp_path / "small", preset="accurate", bits=4, **SHORT
        )


def test_a_recorded_recipe_gains_nothing_that_its_preset_gained_later():
    recorded = resolve_recipe("accurate", sequential=False, own_text=0).to_dict()
    assert not {"sequential", "own_text"} & recorded.keys()
    again = resolve_recipe(recipe=recorded)
    assert (again.defaults.sequential, again.own_text) == (False, 0)


@pytest.mark.parametrize("kind", ["llama", "bert-embeddings"])
def test_gradients_rank_layers_as_measuring_does(tmp_path, monkeypatch, kind):
    small = quantkit.quantize(write_model(kind, tmp_path / "float", num_hidden_layers=6), tmp_path / "small", bits=4)
    estimated = quantkit.diagnose(small).layers
    monkeypatch.setattr(ranking, "MEASURED", 1000)
    measured = {layer.name: layer.error for layer in quantkit.diagnose(small).layers}
    assert sum(layer.measured for layer in estimated) == 24 < len(measured)
    assert len({layer.name for layer in estimated[:10]} & set(list(measured)[:10])) >= 9
    ratios = [layer.error / measured[layer.name] for layer in estimated if not layer.measured]
    assert 0.5 < np.median(ratios) < 2
