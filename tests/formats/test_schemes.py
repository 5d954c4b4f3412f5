"""`--scheme`: one command from a float model to the file that is deployed, and what goes with that file."""

import json
from collections import Counter

import gguf
import numpy as np
import pytest

import quantkit
from quantkit import QuantkitWarning
from quantkit.quant.named_schemes import SCHEMES
from support.gguf_files import fields, rewritten
from support.tiny import write_model

IDS = np.arange(5, 37)[None]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
QUICK = ("--limit", 1, "--window", 64)


@pytest.fixture
def wide(tmp_path):
    return write_model("llama", tmp_path / "float", dtype="bf16", **WIDE)


def types(file):
    return Counter(each.tensor_type.name for each in gguf.GGUFReader(file).tensors if len(each.shape) > 1)


def assert_runs_alike(export, small):
    """A last bit may flip an activation's code in a few tokens."""
    assert np.median(abs(quantkit.load(export)(IDS) - quantkit.load(small)(IDS))) < 1e-4


@pytest.mark.parametrize("name", SCHEMES)
def test_an_export_runs_as_the_model_that_it_came_from(wide, tmp_path, name):
    small = quantkit.quantize(wide, tmp_path / "small", scheme=name.lower(), preset="plain")
    assert_runs_alike(quantkit.export_model(small, format=SCHEMES[name].target, output=tmp_path / "out"), small)


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K_M", "IQ4_XS", "Q5_1", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4"])
def test_calibration_lowers_the_error_on_its_data(wide, tmp_path, name):
    data, errors = {"limit": 4, "window": 256}, []
    (text := tmp_path / "text.txt").write_text(" ".join(f"Line {n} has {n * n} words." for n in range(300)))
    for preset in ("plain", "accurate"):
        small = quantkit.quantize(wide, tmp_path / preset, scheme=name, preset=preset, data=text, **data)
        errors.append(quantkit.evaluate(small, data=text, **data).metrics["kl"].value)
    assert errors[1] < 0.9 * errors[0]


def test_one_command_writes_the_file_its_card_and_a_modelfile(cli, wide, tmp_path):
    (wide / "generation_config.json").write_text('{"temperature": 0.7}')
    outcome = cli("quantize", "float", "--scheme", "q4_k_m", "--preset", "plain", "-o", "a b.gguf", "--modelfile")
    assert outcome.status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b.Modelfile", "a b.gguf", "a b.md", "float"]
    assert fields(tmp_path / "a b.gguf")["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert (tmp_path / "a b.Modelfile").read_text().startswith('FROM "./a b.gguf"\nPARAMETER temperature 0.7\n')
    card = tmp_path / "a b.md"
    assert 'scheme = "Q4_K_M"' in card.read_text()
    assert "Not measured" in card.read_text()
    kl = cli("eval", "--card", "--json", *QUICK).json["metrics"]["kl"]["value"]
    assert f"{kl:.3g}" in card.read_text()
    assert "Not measured" not in card.read_text()
    assert cli("run", "a b.gguf", "--prompt", "Hello", "--max-new-tokens", 2).status == 0


@pytest.mark.parametrize(("output", "card"), [("m.gguf", "m.md"), ("out", "out/README.md")])
def test_an_edited_card_is_kept(cli, wide, tmp_path, output, card):
    command = ("quantize", "float", "--format", "gguf" if "." in output else "compressed-tensors", "-o", output)
    cli(*command)
    (tmp_path / card).write_text(edited := "Mine.\n" + (tmp_path / card).read_text())
    assert "is kept" in cli(*command, "--force").err
    assert cli("eval", output, "--card").refused("edited")
    assert (tmp_path / card).read_text() == edited


def test_rows_that_256_does_not_divide_get_types_of_32(tmp_path):
    model = write_model("llama", tmp_path / "float", **WIDE | {"hidden_size": 96, "head_dim": 32})
    file = quantkit.quantize(model, tmp_path / "m.gguf", scheme="Q4_K_M", preset="plain")
    found = {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors if len(each.shape) > 1}
    assert {kind.endswith(("_K", "_XS")) for name, kind in found.items() if "ffn_down" not in name} == {False}
    assert not {"F32", "F16"} & set(found.values())


def test_a_rule_overrides_the_mix(wide, tmp_path):
    recipe = {"rules": [{"match": "v_proj", "number_format": "q2_k"}]}
    file = quantkit.quantize(wide, tmp_path / "m.gguf", scheme="Q6_K", preset="plain", recipe=recipe)
    assert types(file)["Q2_K"] == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--scheme", "Q4_KM"), "Q4_K_M"),
        (("--scheme", "FP8", "-o", "m.gguf"), "compressed-tensors"),
        (("--scheme", "Q4_K_M", "--bits", 8), "bits"),
        (("--scheme", "FP8", "--modelfile"), "GGUF"),
    ],
)
def test_what_contradicts_a_scheme_is_refused(cli, wide, flags, words):
    assert cli("quantize", "float", *flags).refused(words)


@pytest.mark.parametrize(("name", "version"), [("Q4_0", 2), ("Q8_0", 1), ("W4A16", 1), ("FP8", 2)])
def test_version_1_is_written_where_it_suffices(wide, tmp_path, name, version):
    small = quantkit.quantize(wide, tmp_path / "small", scheme=name, preset="plain")
    assert f'format_version\\":{version}'.encode() in (small / "quantized.safetensors").read_bytes()
    assert quantkit.inspect(small)["format_version"] == version


@pytest.mark.parametrize(("name", "tied"), [("Q4_K_M", True), ("Q4_0", False), ("W4A16", True), ("FP8", True)])
def test_a_rotation_is_exported_when_asked_for_with_a_warning(tmp_path, name, tied):
    model = write_model("llama", tmp_path / "float", tie_word_embeddings=tied, **WIDE)
    small = quantkit.quantize(model, tmp_path / "small", scheme=name, preset="plain", rotate=True)
    with pytest.warns(QuantkitWarning, match="garbage"):
        export = quantkit.export_model(small, format=SCHEMES[name].target, output=tmp_path / "out")
    assert_runs_alike(export, small)


@pytest.mark.parametrize(("name", "words"), [("Q8_0", "architectures"), ("W8A16", "bias")])
def test_a_rotation_that_the_runtime_lacks_is_refused(cli, tmp_path, name, words):
    assert cli("quantize", write_model("qwen2", tmp_path / "m"), "--scheme", name, "--rotate").refused(words)


def test_a_rotation_with_signs_is_refused(cli, wide, tmp_path):
    cli("quantize", "float", "--rotate", "-o", "m.gguf")
    other = rewritten(tmp_path / "m.gguf", tmp_path / "other.gguf", **{"prism.hadamard.sign_mode": "explicit"})
    assert cli("eval", other, "--against", "float").refused("sign_mode")


def test_search_picks_among_the_types_of_gguf(wide, tmp_path):
    found = quantkit.search(wide, tmp_path / "small", target="gguf", max_size="560kB", limit=8, window=64)
    assert found.passed
    assert {"Q2_K", "Q3_K"} & set(types(quantkit.export_model(found.output, format="gguf", output=tmp_path / "m.gguf")))


def test_a_job_exports_and_gates_the_export(cli, wide, tmp_path):
    (tmp_path / "job.toml").write_text(
        'model = "float"\npreset = "plain"\nlimit = 1\nrequire = "kl<=0.02"\n'
        '[[variants]]\nscheme = "Q2_K"\nformat = "gguf"\n'
        '[[variants]]\nscheme = "W8A16"\nformat = "compressed-tensors"\n'
    )
    jobs = cli("batch", "job.toml", "-o", "runs", "--json").json["jobs"]
    file = tmp_path / "runs/job-plain-Q2_K/model.gguf"
    assert [job["status"] for job in jobs] == [1, 0]
    assert jobs[0]["report"]["quantized"]["bytes"] == file.stat().st_size
    assert "top1_agreement" in (tmp_path / "runs/job-plain-W8A16/compressed-tensors/README.md").read_text()
    file.unlink()
    cli("batch", "job.toml", "-o", "runs")
    assert json.loads(file.with_name("report.json").read_text())["quantized"]["bytes"] == file.stat().st_size
