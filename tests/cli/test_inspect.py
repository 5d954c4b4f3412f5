import numpy as np

from support.files import edit_tensors, write_tensors
from support.tiny import write_model


def test_schemes_and_bits(cli, tmp_path):
    weights = {"a.weight": np.ones((4, 64), np.float32), "a.bias": np.ones(4, np.float16), "step": np.array(3)}
    write_tensors(tmp_path / "m.safetensors", weights)
    cli("quantize", "m.safetensors")
    found = cli("inspect", "m-int8", "--json").json
    assert {t["name"]: (t["stored_as"], t["bits_per_weight"]) for t in found["tensors"]} == {
        "a.bias": ("F16", 16),
        "a.weight": ("int8 block 32", 8.5),
        "step": ("I64", 64),
    }
    assert (found["weights"], found["format_version"], found["task"]) == (260, 1, None)
    assert found["bytes"] == (tmp_path / "m-int8" / "quantized.safetensors").stat().st_size
    assert found["source"]["path"] == "../m.safetensors"
    assert "int8 block 32" in cli("inspect", "m-int8").out


def test_a_model_that_does_not_fit_its_config_is_still_listed(cli, tmp_path):
    folder = write_model("llama", tmp_path / "tiny")
    assert cli("inspect", folder, "--json").json["task"] == "causal-lm"
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    outcome = cli("inspect", folder)
    assert outcome.status == 0
    assert "model.embed_tokens.weight" in outcome.out
    assert "lacks the tensor" in outcome.out


def test_names_stay_text(cli, tmp_path):
    write_tensors(tmp_path / "m.safetensors", {"[red]x|y": np.ones(2), "\x1b[2J": np.ones(2)})
    shown = cli("inspect", "m.safetensors").out
    assert "[red]x|y" in shown
    assert "\x1b" not in shown


def test_info_says_why_a_backend_is_unavailable(cli):
    found = cli("info", "--json").json
    assert found["backends"]["reference"]["available"]
    assert found["backends"][found["default_backend"]]["available"]
    shown = cli("info").out
    for backend in found["backends"].values():
        assert backend["available"] == (backend["reason"] is None)
        assert (backend["reason"] or backend["kernels"]) in shown
