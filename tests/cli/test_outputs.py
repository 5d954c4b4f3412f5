"""What goes into an output, and the names that it cannot have."""

import pytest

from support.reports import unknown_model
from support.tiny import write_model


@pytest.mark.parametrize(("output", "form"), [("m.gguf", "gguf"), ("m.ONNX", "onnx")])
def test_another_formats_name_is_not_given_to_a_folder(cli, tmp_path, output, form):
    model = write_model("llama", tmp_path / "m")
    assert cli("search", model, "--max-size", "1MB", "-o", output).refused(output, f"export --format {form}")
    assert list(tmp_path.iterdir()) == [model]


def test_an_unknown_familys_tokenizer_reaches_the_float_export(cli, tmp_path):
    unknown_model(tmp_path / "m" / "model.safetensors", "a")
    (tmp_path / "m" / "config.json").write_text('{"model_type": "marian"}')
    for name in ("source.spm", "target.spm", "modeling.py"):
        (tmp_path / "m" / name).write_text(name)
    assert cli("quantize", "m").status == cli("export", "--format", "float", "-o", "back").status == 0
    assert [(tmp_path / "back" / name).read_text() for name in ("source.spm", "target.spm")] == [
        "source.spm",
        "target.spm",
    ]
    assert not (tmp_path / "back" / "modeling.py").exists()


def test_a_link_to_a_single_file_finds_the_config_that_the_file_records(cli, tmp_path):
    write_model("llama", tmp_path / "m")
    assert cli("quantize", "m", "-o", "store/deep/q.safetensors").status == 0
    (tmp_path / "link.safetensors").symlink_to("store/deep/q.safetensors")
    direct, linked = (cli("run", name, "--prompt", "a") for name in ("store/deep/q.safetensors", "link.safetensors"))
    assert (linked.status, linked.out) == (0, direct.out)
