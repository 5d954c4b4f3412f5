"""What `quantkit export` writes over, and what it refuses."""

import shlex
from pathlib import Path

import pytest

from quantkit.formats import chunks

OUTPUTS = [
    ("llama", "float", "out"),
    ("llama", "float", "out.safetensors"),
    ("llama", "gguf", "out.gguf"),
    ("llama", "compressed-tensors", "out"),
    ("bert", "onnx", "out"),
    ("bert", "onnx", "out.onnx"),
]


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}


@pytest.mark.parametrize(("kind", "form", "name"), OUTPUTS)
def test_force_replaces_an_export_with_the_same_bytes(cli, quantized, tmp_path, monkeypatch, kind, form, name):
    quantized(kind, target=None if form == "float" else form)
    command = ("export", "--format", form, "-o", name)
    written = cli(*command, "--json").json
    before = contents(tmp_path / name)
    assert written == {"output": name, "format": form, "bytes": sum(map(len, before.values()))}
    assert cli(*command).refused("--force")
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 300)
    assert cli(*command, "--force").status == 0
    assert contents(tmp_path / name) == before


@pytest.mark.parametrize(("kind", "form", "name"), [row for row in OUTPUTS if "." in row[2]])
def test_force_keeps_what_is_not_ours(cli, quantized, tmp_path, kind, form, name):
    quantized(kind)
    (tmp_path / name).write_bytes(b"GGUF of someone else's")
    assert cli("export", "small", "--format", form, "-o", name, "--force").refused("not quantkit's own")
    assert (tmp_path / name).read_bytes() == b"GGUF of someone else's"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("small --format ggml -o out", "Did you mean 'gguf'"),
        ("small --format gguf -o out.onnx", "--format onnx"),
        ("small --format gguf -o out.gguf --dtype f16", "--dtype is for"),
        ("small --format gguf -o out.gguf --data rows.npz", "--data is for"),
        ("small --format float -o small --force", "the input"),
        ("small --format float -o float --force", "not quantkit's own"),
        ("small --format float -o out --max-memory 1MB", "Raise --max-memory"),
        ("small --format onnx -o out", "text encoders, image models"),
        ("float --format gguf -o out.gguf", "not quantized"),
    ],
)
def test_refusals(cli, quantized, tmp_path, arguments, words):
    quantized()
    assert cli("export", *arguments.split()).refused(words)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "small"]


def test_the_command_that_fits_keeps_the_data_and_what_was_excluded(cli, quantized, tmp_path):
    (tmp_path / "mine.txt").write_text("the good and the bad " * 20)
    quantized(preset="fast", data="mine.txt", exclude=["k_proj"])
    words = "--preset fast --data mine.txt --exclude k_proj --exclude q_proj --exclude v_proj -o"
    assert cli("export", "--format", "compressed-tensors", "-o", "out").refused(words)


def test_no_command_is_offered_where_none_would_fit(cli, quantized):
    quantized(settings={"hidden_size": 24, "intermediate_size": 40})
    assert cli("export", "--format", "gguf", "-o", "out").refused("under any recipe")


def test_a_flipped_bit_is_not_exported(cli, quantized):
    file = quantized() / "quantized.safetensors"
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.write_bytes(data)
    assert cli("export", "--format", "gguf", "-o", "out.gguf").refused("damaged")


@pytest.mark.parametrize(
    ("kind", "form", "options", "words"),
    [
        ("llama", "gguf", {"granularity": "channel"}, "not in symmetric blocks of 32"),
        ("llama", "gguf", {"scale_dtype": "f32", "bits": 4}, "f32 scales"),
        ("llama", "gguf", {"activations": "float"}, "float activations"),
        ("qwen2", "gguf", {"rotate": True}, "architectures llama"),
        ("llama", "compressed-tensors", {}, "is the head"),
        ("llama", "compressed-tensors", {"activations": "float", "exclude": ["k_proj"]}, "one matmul"),
        ("bert", "onnx", {"block_size": 48}, "blocks of 48"),
    ],
    ids=str,
)
def test_a_recipe_that_does_not_fit_names_a_command_that_does(cli, quantized, tmp_path, kind, form, options, words):
    quantized(kind, **options)
    refusal = cli("export", "--format", form, "-o", "out")
    assert refusal.refused(words, f". This would fit: quantkit quantize {Path('float', 'model.safetensors')} ")
    assert not (tmp_path / "out").exists()
    command = shlex.split(refusal.err.partition("This would fit: quantkit ")[2])
    assert cli(*command).status == 0
    assert cli("export", command[-1], "--format", form, "-o", "out").status == 0
