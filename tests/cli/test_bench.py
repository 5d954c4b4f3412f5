import pytest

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
