import tomllib

import pytest

from quantkit import InputError
from quantkit.quant.presets import PRESETS, TARGETS
from quantkit.quant.recipe import Settings, pattern_for, pattern_matches, resolve_recipe
from quantkit.quant.roles import TensorInfo

DOWN = TensorInfo("model.layers.1.mlp.down_proj.weight", "linear", (64, 128))
UP = TensorInfo("model.layers.10.mlp.up_proj.weight", "linear", (128, 64))
HEAD = TensorInfo("model.embed_tokens.weight", "head", (300, 64), aliases=("lm_head.weight",))
RECIPE = """\
preset = "fast"  # modèle
bits = 4

[[rules]]
match = "down_proj"
bits = 8
block_size = 16

[[rules]]
match = ["layers.10"]
float = true
"""


def test_rules_win_over_flags_and_flags_over_the_file_and_the_preset(tmp_path):
    (tmp_path / "r.toml").write_text(RECIPE, encoding="utf-8")
    recipe = resolve_recipe(recipe=tmp_path / "r.toml", block_size=128, rotate=False)
    down, head = recipe.settings_for(DOWN), recipe.settings_for(HEAD)
    assert (down.bits, down.block_size, down.rotate, down.smooth) == (8, 16, False, True)
    assert (head.bits, head.block_size, recipe.defaults.bits) == (8, 128, 4)
    assert recipe.settings_for(UP) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "r.toml").write_text(RECIPE, encoding=encoding, newline=newline)
    assert resolve_recipe(recipe=tmp_path / "r.toml") == resolve_recipe(recipe=tomllib.loads(RECIPE))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("target", [None, *TARGETS])
@pytest.mark.parametrize("bits", [None, 4])
def test_a_resolved_recipe_resolves_to_itself(preset, target, bits):
    recipe = resolve_recipe(preset, exclude='odd "name"\x7f', target=target, bits=bits)
    assert resolve_recipe(recipe=tomllib.loads(recipe.to_toml())) == recipe


def test_the_default_is_plain_and_embeddings_stay_at_eight_bits():
    assert resolve_recipe().settings_for(DOWN) == Settings("block", 32, 8, False, "f16", "dynamic")
    narrow = resolve_recipe(bits=4)
    assert (narrow.settings_for(DOWN).bits, narrow.settings_for(HEAD).bits) == (4, 8)
    assert resolve_recipe(bits=4, recipe={"rules": [{"role": "head", "bits": 4}]}).settings_for(HEAD).bits == 4


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bitz = 4", "Did you mean 'bits'"),
        ("bits = 9", "8, 7"),
        ('preset = "acurate"', "Did you mean 'accurate'"),
        ("percentile = nan", "above 50"),
        ("rotate = 1", "rotate must be"),
        ("[rules]\nbits = 4", r"\[\[rules\]\]"),
        ("[[rules]]\nbits = 4", "rule 1: selects no tensors"),
        ('[[rules]]\nmatch = "a"', "rule 1: sets nothing"),
        ('[[rules]]\nmatch = "a"\npreset = "fast"', "Move it above"),
        ('[[rules]]\nrole = "linaer"\nbits = 4', "Did you mean 'linear'"),
        ("exclude = [1]", "a name or a list"),
        ("# only a comment", "sets nothing"),
        ("bits = ", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, words):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=f"bad.toml.*{words}"):
        resolve_recipe(recipe=tmp_path / "bad.toml")


def test_choices_may_be_in_any_case_but_names_keep_theirs(tmp_path):
    (tmp_path / "r.toml").write_text(
        'preset = "Fast"\n[[rules]]\nmatch = "Dense"\nrole = ["CONV"]\nscale_dtype = "F32"'
    )
    recipe = resolve_recipe(recipe=tmp_path / "r.toml")
    assert recipe.preset == "fast"
    assert recipe.rules[-1].to_dict() == {"match": ["Dense"], "role": ["conv"], "scale_dtype": "f32"}


def test_two_presets_are_refused():
    with pytest.raises(InputError, match="Drop one"):
        resolve_recipe("fast", {"preset": "accurate"})


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [("layers.1", [DOWN]), ("*.mlp.*", [DOWN, UP]), ("lm_head", [HEAD]), ("proj", []), ("^up_proj.weight", [])],
)
def test_patterns_fit_whole_parts_of_a_name(pattern, matched):
    assert [tensor for tensor in (DOWN, UP, HEAD) if pattern_matches(pattern, tensor)] == matched


def test_a_name_that_ends_another_can_be_matched_alone():
    tensors = [TensorInfo(name, "conv", (4, 4, 1, 1)) for name in ("conv1.weight", "layer1.0.conv1.weight")]
    for tensor in tensors:
        assert [other for other in tensors if pattern_matches(pattern_for(tensor.name, tensors), other)] == [tensor]
