"""LoRA adapters through the commands. test_lora_peer.py checks the merged values against peft."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import quantkit
from quantkit import InputError
from quantkit.checkpoint import open_checkpoint
from support.calibrating import token_rows
from support.files import edit_tensors, write_tensors
from support.tiny import write_model

pytestmark = pytest.mark.filterwarnings("ignore:Only .* tokens were scored")

MODULE = "model.layers.1.self_attn.o_proj"
SAVED = f"base_model.model.{MODULE}"
A, B = (np.random.default_rng(0).standard_normal(shape).astype(np.float32) / 4 for shape in ((4, 64), (64, 4)))
IDS = np.arange(3, 40)[None]


@pytest.fixture
def base(tmp_path):
    return write_model("llama", tmp_path / "base")


def write_adapter(base, tensors=None, **options):
    (folder := base.with_name("tuned")).mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 8} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    factors = {f"{SAVED}.lora_A.weight": A, f"{SAVED}.lora_B.weight": B}
    write_tensors(folder / "adapter_model.safetensors", factors if tensors is None else tensors)
    return folder


def test_both_ways_to_name_an_adapter_give_the_merged_model(base, tmp_path):
    merged = shutil.copytree(base, tmp_path / "merged")
    edit_tensors(merged, lambda tensors: tensors[f"{MODULE}.weight"].__iadd__(2 * B @ A))
    adapter, expected = write_adapter(base), quantkit.load(merged)(IDS)
    assert np.abs(quantkit.load(base)(IDS) - expected).max() > 0.5
    for model in (quantkit.load(adapter), quantkit.load(base, adapter=adapter / "adapter_model.safetensors")):
        np.testing.assert_allclose(model(IDS), expected, atol=1e-4)


@pytest.mark.parametrize("dora", [False, True])
def test_merged_values_do_not_depend_on_how_many_rows_are_read(base, dora):
    tensors = load_file(write_adapter(base) / "adapter_model.safetensors")
    tensors |= {f"{SAVED}.lora_magnitude_vector": np.full(64, 3, np.float32)} if dora else {}
    tensor = open_checkpoint(write_adapter(base, tensors, use_dora=dora)).tensors[f"{MODULE}.weight"]
    whole = tensor.load()
    np.testing.assert_array_equal([tensor.read(64 * row, (64,)) for row in range(64)], whole)
    assert np.allclose(np.linalg.norm(whole, axis=1), 3) == dora


def test_the_merged_model_is_the_float_side_and_is_found_again(base, cli, tmp_path):
    adapter, data = write_adapter(base), token_rows(tmp_path / "rows.npz")
    assert cli("quantize", "tuned", "--preset", "accurate", "--data", data).status == 0
    kl = cli("eval", "tuned-int8", "--data", data, "--json").json["metrics"]["kl"]["value"]
    assert 0 < kl < 0.01
    assert "lacks the --adapter" in cli("eval", "tuned-int8", "--against", "base").err
    assert "Give one --adapter" in cli("eval", "tuned-int8", "--adapter", "tuned", "--adapter", "tuned").err
    assert open_checkpoint(adapter).bits_per_weight == 32
    adapter.rename("moved")
    assert "--adapter" in cli("eval", "tuned-int8").err
    for flags in (["--adapter", "moved"], ["--against", "moved"], ["--against", "base", "--adapter", "moved"]):
        assert cli("eval", "tuned-int8", "--data", data, "--json", *flags).json["metrics"]["kl"]["value"] == kl


def test_suggested_commands_keep_the_adapter(base, cli, tmp_path):
    write_adapter(base)
    assert cli("quantize", "base", "--adapter", "tuned", "--bits", "4", "--block-size", "16").status == 0
    suggestions = cli("diagnose", "base-tuned-int4", "--data", token_rows(tmp_path / "rows.npz")).out
    assert suggestions.count("--adapter") == suggestions.count(" -o ") > 0
    assert "--adapter" in cli("export", "base-tuned-int4", "-o", "m.gguf", "--format", "gguf").err


def test_a_job_runs_again_when_its_adapter_changes(base, tmp_path):
    token_rows(tmp_path / "rows.npz")
    (tmp_path / "job.toml").write_text('model = "base"\nadapter = "tuned"\ndata = "rows.npz"\n')
    found = []
    for alpha in (8, 80):
        write_adapter(base, lora_alpha=alpha)
        quantkit.batch(tmp_path / "job.toml", tmp_path / "out")
        found.append(json.loads((tmp_path / "out" / "job" / "report.json").read_text())["metrics"]["kl"]["value"])
    assert found[0] != found[1]


def test_files_saved_with_the_adapter_take_the_place_of_the_base_s(base, tmp_path):
    (write_adapter(base) / "chat_template.jinja").write_text("{{ messages[0]['content'] }}!")
    output = quantkit.quantize(tmp_path / "tuned", tmp_path / "out")
    assert (output / "chat_template.jinja").read_text().endswith("!")
    assert (output / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("trainable_token_indices", [7]),
        ("use_qalora", True),
        ("an_option_of_a_later_peft", True),
        ("use_rslora", "yes"),
        ("lora_alpha", "8"),
        ("alpha_pattern", {"(": 2}),
        ("rank_pattern", ["o_proj"]),
    ],
)
def test_an_option_that_is_not_followed_is_refused_by_name(base, key, value):
    with pytest.raises(InputError, match=key):
        open_checkpoint(write_adapter(base, **{key: value}))


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        (None, {"r": 8}, "not of rank 8"),
        (None, {"use_dora": True}, "lora_magnitude_vector"),
        (None, {"base_model_name_or_path": "/no/such/base"}, "Give the base as the model"),
        (None, {"base_model_name_or_path": None}, "names no base"),
        ({f"{SAVED}.lora_A.weight": A}, {}, "must have lora_A, lora_B"),
        ({f"{SAVED}.lora_A.weight": A[:, :32].copy(), f"{SAVED}.lora_B.weight": B}, {}, r"\[64, 32\] there"),
        ({f"{SAVED}s.lora_A.weight": A, f"{SAVED}s.lora_B.weight": B}, {}, "no weight of that name"),
        ({f"{SAVED}.lora_down.weight": A}, {}, "not named as peft"),
        ({f"{SAVED}.bias": A[0]}, {}, "no LoRA tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, tensors, options, words):
    with pytest.raises(InputError, match=words):
        open_checkpoint(write_adapter(base, tensors, **options))


def test_an_adapter_needs_one_float_base(base, tmp_path):
    adapter = write_adapter(base)
    for model, given, words in (
        (quantkit.quantize(base, tmp_path / "int8"), adapter, "float weights"),
        (adapter, adapter, "an adapter itself"),
        (base, base, "not an adapter"),
    ):
        with pytest.raises(InputError, match=words):
            quantkit.load(model, adapter=given)
