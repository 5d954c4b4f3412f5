import shlex
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from quantkit.checkpoint import open_checkpoint
from support import tiny
from support.calibrating import quantized_tensors, weight_bytes
from support.files import edit_tensors, write_tensors

SMALL = ("--limit", 2, "--window", 32, "--threads", 1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.write_model("llama", tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def restored(cli, tmp_path):
    """One matrix through the command."""

    def run(weight, *flags):
        file = write_tensors(tmp_path / "w.safetensors", {"a.weight": weight})
        outcome = cli("quantize", file, "-o", "q.safetensors", "--force", *flags)
        assert outcome.status == 0 and outcome.err.count("warning") == 1, outcome.err  # of the unknown architecture
        return quantized_tensors(tmp_path / "q.safetensors")["a.weight"].load()

    return run


def test_the_default_names_its_output_and_needs_no_data(cli, llama):
    outcome = cli("quantize", llama, "--json")
    assert (outcome.json["output"], outcome.json["calibration"], outcome.err) == ("tiny-int8", None, "")
    assert cli("quantize", llama, "--bits", 4, "--json").json["output"] == "tiny-int4"
    bits = {name: tensor.scheme.bits for name, tensor in quantized_tensors("tiny-int4").items()}
    assert bits.pop("model.embed_tokens.weight") == 8 and set(bits.values()) == {4}


def test_plain_imports_nothing_that_calibration_needs(llama, tmp_path):
    code = "import sys; from quantkit.cli.app import run; run(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "quantize", str(llama), "-o", str(tmp_path / "out")]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "quantkit.workflows.quantize" in modules
    assert not {"quantkit.algorithms.calibration", "quantkit.data", "quantkit.evaluation", "tokenizers"} & set(modules)


def test_calibration_says_what_it_read(cli, llama, tmp_path):
    outcome = cli("quantize", llama, "--preset", "fast", *SMALL, "--json")
    assert "built-in sample" in outcome.err
    assert outcome.json["calibration"].items() >= {"builtin": True, "units": 2, "unit": "window"}.items()
    (tmp_path / "mine.txt").write_text("a few words " * 50)
    assert "--data is not read" in cli("quantize", llama, "--data", "mine.txt", "--force").err
    cli("quantize", llama, "--preset", "fast", "--data", "none.txt", "--force").refused("none.txt")


def test_a_model_stands_for_its_recipe(cli, llama, tmp_path):
    (tmp_path / "r.toml").write_text('preset = "accurate"\n[[rules]]\nmatch = "mlp"\nbits = 4\n')
    assert cli("quantize", llama, "--recipe", "r.toml", *SMALL, "-o", "first").status == 0
    assert cli("quantize", llama, "--recipe", "first", *SMALL, "-o", "second").status == 0
    assert weight_bytes("first") == weight_bytes("second")
    assert {name.split(".")[3] for name, tensor in quantized_tensors("first").items() if tensor.scheme.bits == 4} == {
        "mlp"
    }
    cli("quantize", llama, "--recipe", llama).refused("has no recipe")


def test_an_excluded_tensor_is_kept_byte_for_byte(cli, llama):
    assert (
        cli("quantize", llama, "--exclude", "lm_head", "--exclude", "layers.0.mlp.*", "--exclude", "*norm*").status == 0
    )
    kept, original = open_checkpoint("tiny-int8").stored, open_checkpoint(llama).stored
    floats = [name for name in kept if name in original and len(kept[name].shape) == 2]
    assert len(floats) == 4 and all(kept[name].checksum() == original[name].checksum() for name in floats)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--exclude", "lm_haed"], ["lm_haed", "Did you mean 'lm_head'"]),
        (["--exclude", "Q_PROJ"], ["Did you mean 'q_proj'"]),
        (["--exclude", "*"], ["nothing to quantize"]),
        (["--preset", "quick"], ["plain, fast, accurate"]),
        (["--block-size", "0"], ["block_size"]),
        (["--percentile", "nan"], ["percentile"]),
        (["--backend", "gpu"], ["backend"]),
        (["--max-memory", "lots"], ["not a size"]),
        (["--limit", "0"], ["--limit"]),
        (["--recipe", "none.toml"], ["none.toml"]),
        (["--preset", "fast", "--max-memory", "1MB", *SMALL], ["--max-memory"]),
        (["--target", "onnx"], ["onnx holds", "causal-lm"]),
        (["--target", "gguf", "--block-size", "64"], ["gguf cannot hold", "blocks of 32"]),
        (["--target", "gguf", "--activations", "float"], ["float activations"]),
        (["--target", "compressed-tensors", "--exclude", "k_proj"], ["one matmul"]),
    ],
)
def test_bad_usage_is_refused_and_writes_nothing(cli, llama, tmp_path, flags, words):
    cli("quantize", llama, *flags).refused(*words)
    assert not list(tmp_path.iterdir())


def test_a_quantized_model_is_not_quantized_again(cli, llama):
    cli("quantize", llama)
    cli("quantize", "tiny-int8").refused("already quantized")
    cli("eval", "tiny-int8", "--against", "tiny-int8").refused("already quantized")


@pytest.mark.parametrize("kind", ["llama", "resnet"])
def test_a_config_that_is_borrowed_later_gives_the_same_figures(cli, tmp_path, kind):
    model = tiny.write_model(kind, tmp_path / "folder")
    (tmp_path / "single.safetensors").write_bytes((model / "model.safetensors").read_bytes())
    assert cli("quantize", model).status == cli("quantize", "single.safetensors").status == 0
    known, late = (
        cli("eval", *words, "--limit", 2, "--json") for words in (["folder-int8"], ["single-int8", "--config", model])
    )
    assert known.json["metrics"]["kl"] == late.json["metrics"]["kl"]


def test_only_matrices_are_quantized(cli, tmp_path):
    square = np.ones((32, 32), np.float32)
    kept = {"s.weight": np.float32(2), "e.weight": np.zeros((0, 4), np.float32), "i.weight": square.astype(np.int32)}
    kept |= {"attn.bias": square, "rotary.cos_cached": square, "norm.weight": square[0]}
    file = write_tensors(tmp_path / "m.safetensors", {"a.weight": square, **kept})
    assert cli("quantize", file, "--preset", "accurate").err.startswith("warning: No known architecture")
    assert list(quantized_tensors("m-int8")) == ["a.weight"]
    cli("quantize", write_tensors(tmp_path / "n.safetensors", kept)).refused("no float `*weight` tensor")


@pytest.mark.parametrize("calibration", ["minmax", "percentile", "mse"])
class TestWeights:
    @pytest.mark.parametrize("tiny_value", [0, 1e-38, 1e-45])
    def test_dead_blocks_have_finite_scales(self, restored, calibration, tiny_value):
        weight = np.ones((3, 64), np.float32)
        weight[0], weight[1, :32] = 0, tiny_value
        found = restored(weight, "--calibration", calibration)
        assert np.isfinite(found.scales).all() and not found.dequantize()[0].any()
        np.testing.assert_allclose(found.dequantize(), weight, atol=1e-3)

    @pytest.mark.parametrize("factor", [1, 2.0**-20, 2.0**30])
    def test_any_size_of_weight_keeps_40_db(self, restored, calibration, factor):
        weight = (np.random.default_rng(0).normal(0, 0.01, (16, 128)) * factor).astype(ml_dtypes.bfloat16)
        exact = weight.astype(np.float64)
        noise = restored(weight, "--calibration", calibration).dequantize() - exact
        assert np.square(exact).sum() > 1e4 * np.square(noise).sum()

    def test_a_short_last_block_has_its_own_scale(self, restored, calibration):
        counts = [
            restored(np.ones((2, n), np.float32), "--calibration", calibration).scales.shape[1] for n in (31, 33, 147)
        ]
        assert counts == [1, 2, 5]

    def test_affine_ranges_include_zero(self, restored, calibration):
        weight = np.float32([np.linspace(-22, -15, 32), np.full(32, 5)])
        values = restored(weight, "--affine", "--scale-dtype", "f32", "--calibration", calibration).dequantize()
        assert abs(values[0] - weight[0]).max() <= 0.044 and values[1] == pytest.approx(5, abs=1e-3)

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_what_is_not_finite_is_counted(self, cli, tmp_path, calibration, bad):
        weight = np.ones((4, 40), np.float32)
        weight[1, 2] = weight[3, 39] = bad
        file = write_tensors(tmp_path / "m.safetensors", {"a.weight": weight})
        cli("quantize", file, "--calibration", calibration).refused("m.safetensors", "a.weight", "2 NaN or infinite")
        assert list(tmp_path.iterdir()) == [file]


def test_halves_round_away_from_zero(restored):
    halves = [0.5, 1.5, 2.5, -2.5]
    codes = restored(np.float32([[*halves, *[127] * 29, *halves]])).codes[0]
    assert codes[:4].tolist() == codes[-4:].tolist() == [1, 2, 3, -3]


@pytest.mark.parametrize("flags", [["--granularity", "channel"], ["--granularity", "channel", "--gptq", *SMALL]])
def test_an_outlier_channel_of_a_transposed_matrix_has_the_only_large_scale(cli, tmp_path, flags):
    model = tiny.write_model("gpt2", tmp_path / "gpt2")
    name = next(name for name in open_checkpoint(model).tensors if name.endswith("0.attn.c_proj.weight"))
    edit_tensors(model, lambda tensors: np.multiply(tensors[name][:, 7], 1000, out=tensors[name][:, 7]))
    assert cli("quantize", model, *flags).status == 0
    scales = quantized_tensors("gpt2-int8")[name].load().scales.ravel()
    assert np.flatnonzero(scales > 20 * np.median(scales)).tolist() == [7]


def test_the_next_command_that_is_offered_runs_a_model_of_your_own(cli, tmp_path):
    write_tensors(tmp_path / "net.safetensors", {"a.weight": np.ones((4, 32), np.float32)})
    np.savez(tmp_path / "x.npz", np.ones((2, 32), np.float32))
    (tmp_path / "one_layer.py").write_text("def build(config, weights): return weights.linear('a', 4, 32, bias=False)")
    written = cli("quantize", "net.safetensors", "--architecture", "one_layer.py:build")
    assert written.status == 0, written.err
    measured = cli(*shlex.split(written.out.rpartition("quantkit ")[2]), "--data", "x.npz")
    assert "(tensors)" in measured.out, measured.err


@pytest.mark.parametrize(("format", "kind"), [("gguf", "llama"), ("onnx", "bert-classifier")])
def test_a_missing_extra_is_named_before_calibration(cli, monkeypatch, tmp_path, format, kind):
    monkeypatch.setitem(sys.modules, format, None)
    monkeypatch.setattr("quantkit.workflows.calibration.calibrate", lambda *_: pytest.fail("it calibrated first"))
    result = cli("quantize", tiny.write_model(kind, tmp_path / "m"), "--preset", "accurate", "-o", f"out.{format}")
    assert result.status == 2 and f'pip install ".[{format}]"' in result.err
