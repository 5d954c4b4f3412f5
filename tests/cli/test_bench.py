import json

import pytest

from quantkit.formats.onnx.runner import OnnxRunner
from support.tiny import write_model

QUICK = ("--repeats", 1, "--tokens", 8, "--new-tokens", 3)


def test_a_float_model_is_quantized_first_and_nothing_is_left(cli, tmp_path):
    model = write_model("llama", tmp_path / "tiny")
    results = cli("bench", model, *QUICK, "--json").json["results"]
    assert [one["name"] for one in results] == ["prompt, 8 tokens", "decode, 3 tokens"]
    assert all(one["speedup"] == one["quantized"] / one["float"] > 0 for one in results)
    assert [path.name for path in tmp_path.iterdir()] == ["tiny"]


def test_the_profile_counts_each_operation(cli, tmp_path):
    cli("quantize", write_model("llama", tmp_path / "tiny", num_hidden_layers=3))
    prompt, decode = cli("bench", *QUICK, "--profile", "--json").json["results"]
    for side in ("float", "quantized"):
        assert sum(op["share"] for op in prompt["profile"][side]) == pytest.approx(1)
        calls = [{op["operation"]: op["calls"] for op in one["profile"][side]} for one in (prompt, decode)]
        assert [one["attention"] for one in calls] == [3, 3 * 4]
    assert "attention" in cli("bench", *QUICK, "--profile").out


def test_refusals(cli, tmp_path):
    assert cli("bench").refused("no quantized model")
    cli("quantize", write_model("llama", tmp_path / "tiny"))
    assert cli("bench", "--preset", "fast").refused("already quantized")
    assert cli("bench", "--repeats", 0).refused("--repeats")


@pytest.mark.parametrize("kind", ["bert-embeddings", "resnet"])
def test_an_onnx_export_is_timed_in_onnx_runtime(cli, tmp_path, monkeypatch, kind):
    cli("quantize", write_model(kind, tmp_path / "tiny"), "-o", "small", "--target", "onnx")
    cli("export", "small", "--format", "onnx", "-o", "out")
    runs, run = [], OnnxRunner.run
    monkeypatch.setattr(OnnxRunner, "run", lambda *arguments: runs.append(run(*arguments)))
    found = cli("bench", "out", "--against", "tiny", *QUICK, "--batch-size", 3, "--json").json
    assert found["runtime"] == "ONNX Runtime"
    assert [len(output) for output in runs] == [3, 3]
    assert "out in ONNX Runtime" in cli("bench", "out", "--against", "tiny", *QUICK).out
    assert cli("bench", "out", "--against", "tiny", "--profile").refused("--profile", "ONNX Runtime")


def test_a_compressed_tensors_model_is_timed_unless_it_is_emulated(cli, tmp_path):
    cli("quantize", write_model("llama", tmp_path / "tiny"), "-o", "small", "--target", "compressed-tensors")
    cli("export", "small", "--format", "compressed-tensors", "-o", "out")
    timed = cli("bench", "out", "--against", "tiny", *QUICK)
    assert "decode, 3 tokens" in timed.out
    assert "quantkit's kernels" in timed.err
    assert cli("bench", "out", *QUICK).status == 0
    file = tmp_path / "out" / "config.json"
    config = json.loads(file.read_text())
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = {
        "dynamic": True,
        "strategy": "token",
    }
    file.write_text(json.dumps(config))
    assert cli("bench", "out", "--against", "tiny", *QUICK).refused("emulates")
