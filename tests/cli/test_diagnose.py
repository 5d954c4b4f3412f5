import shlex

import pytest

import quantkit
from quantkit.algorithms.search import sensitivity
from support import tiny
from support.calibrating import main_error, outlier_llama, token_rows
from support.files import edit_tensors

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
COARSE = {"granularity": "tensor", "bits": 4}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return outlier_llama(tmp_path_factory.mktemp("models") / "a model")


@pytest.mark.parametrize(
    ("kind", "layer"),
    [
        ("llama", "layers.1.self_attn.k_proj"),
        ("qwen2", "lm_head"),
        ("qwen2", "embed_tokens"),
        ("gpt2", "h.1.mlp.c_fc"),
        ("bert-embeddings", "layer.1.attention.self.value"),
        ("distilbert-classifier", "pre_classifier"),
        ("resnet-timm", "layer2.0.conv1"),
        ("vit", "patch_embeddings"),
        ("wav2vec2", "conv_layers.1"),
    ],
)
def test_a_coarse_layer_ranks_first(tmp_path, kind, layer):
    model = tiny.write_model(kind, tmp_path / "float")
    output = quantkit.quantize(model, tmp_path / "out", recipe={"rules": [{"match": layer, **COARSE}]})
    found = quantkit.diagnose(output, limit=2, threads=1)
    first = found.layers[0]
    assert layer in first.name and first.weights_share > 0.5 and first.weight_sqnr_db < 25
    assert first.name in found.suggestions[0].command
    assert sum(layer.share for layer in found.layers) == pytest.approx(1)


@pytest.mark.parametrize(
    "options", [{}, {"preset": "accurate", "target": "gguf", "sequential": False}], ids=["plain", "folded"]
)
def test_the_figures_are_those_of_eval(tmp_path, llama, options):
    data = {"data": token_rows(tmp_path / "rows.npz"), "limit": 8, "min_context": 8}
    output = quantkit.quantize(llama, tmp_path / "out", **options, **data)
    found = quantkit.diagnose(output, **data, threads=1)
    assert found.error == pytest.approx(main_error(output, **data), rel=0.1)
    assert found.sum_of_layers == pytest.approx(found.error, rel=0.15)


def test_the_split_is_that_of_leaving_activations_float(tmp_path, llama):
    data = {"data": token_rows(tmp_path / "rows.npz"), "limit": 8}
    model = tiny.write_model("llama", tmp_path / "model")
    both, weights = (
        quantkit.diagnose(quantkit.quantize(model, tmp_path / mode, granularity="channel", activations=mode), **data)
        for mode in ("dynamic", "float")
    )
    assert both.weights_share == pytest.approx(weights.error / both.error, abs=0.05)
    assert weights.activations_share == 0 and {layer.activation_sqnr_db for layer in weights.layers} == {None}
    assert both.to_dict()["layers"] == quantkit.diagnose(tmp_path / "dynamic", **data, threads=3).to_dict()["layers"]


def test_every_suggestion_runs_and_helps(cli, tmp_path, llama):
    data = token_rows(tmp_path / "my rows.npz", 16, 32)
    (tmp_path / "r.toml").write_text('activations = "static"\n[[rules]]\nmatch = "layers.0.mlp.down_proj"\nbits = 4\n')
    assert cli("quantize", llama, "--recipe", "r.toml", "--data", data, "-o", "out").status == 0
    found = cli("diagnose", "--data", data, "--json").json
    assert max(layer["input_outlier"] for layer in found["layers"]) > 10
    assert len(found["suggestions"]) >= 3
    for suggestion in found["suggestions"]:
        words = shlex.split(suggestion["command"])
        assert cli(*words[1:]).status == 0
        assert main_error(words[-1], data=data) < 0.9 * main_error("out", data=data), suggestion


def test_a_suggestion_keeps_to_the_target(cli, llama, tmp_path):
    (tmp_path / "r.toml").write_text('[[rules]]\nmatch = "layers.0.self_attn"\nbits = 4\n')
    assert cli("quantize", llama, "--recipe", "r.toml", "--target", "compressed-tensors", "-o", "out").status == 0
    command = cli("diagnose", "--json").json["suggestions"][0]["command"]
    assert all(f"{part}_proj" in command for part in "qkv") and cli(*shlex.split(command)[1:]).status == 0


def test_little_memory_changes_no_figure(cli, llama, monkeypatch):
    cli("quantize", llama, "-o", "out")
    cli("diagnose", "--max-memory", "1MB").refused("--max-memory")
    expected = cli("diagnose", "--json", "--window", 16).json["layers"]
    monkeypatch.setattr(sensitivity, "variants_at_once", lambda *limits: 3)
    assert cli("diagnose", "--json", "--window", 16).json["layers"] == expected


def test_a_float_model_that_gives_nan_is_refused(cli, tmp_path):
    model = tiny.write_model("llama", tmp_path / "broken")
    edit_tensors(model, lambda tensors: tensors["model.norm.weight"].put(0, float("nan")))
    assert cli("quantize", model).status == 0
    cli("diagnose").refused("NaN")


def test_the_table_is_short_unless_asked(cli, llama):
    cli("quantize", llama, "-o", "out")
    short, whole = cli("diagnose", "--top", 3, "--window", 32), cli("diagnose", "--top", 0, "--window", 32)
    assert "built-in sample" in short.err and "The other 12 carry" in short.out and "quantkit quantize" in short.out
    assert (short.out.count("int8 block 32"), whole.out.count("int8 block 32")) == (3, 15)


def test_what_cannot_be_diagnosed_is_refused(cli, llama, tmp_path):
    cli("diagnose").refused("no quantized model")
    cli("diagnose", llama).refused("not quantized")
    (tmp_path / "single.safetensors").write_bytes((llama / "model.safetensors").read_bytes())
    cli("quantize", "single.safetensors")
    cli("diagnose").refused("cannot be run")
