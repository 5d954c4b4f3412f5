"""A GGUF file is judged as llama.cpp would run it. scripts/check_llama_cpp.py holds such verdicts to llama.cpp."""

import json
import warnings

import numpy as np
import pytest

import quantkit
from quantkit import InputError, QuantkitWarning
from quantkit.architectures.model import Model
from quantkit.backends import get_backend
from quantkit.workflows.model_pair import open_pair
from support import trained_tokenizers as trained
from support.gguf_files import rewritten
from support.tiny import write_model

T = "tokenizer.ggml."
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCHED
# The tokenizer and the config of each float model.
MODELS = {
    "bpe": ("llama-bpe", {"rope_theta": 1e5, "head_dim": 32}),
    "no bos": ("dbrx", {"rope_theta": 1e4, "num_key_value_heads": 4}),
    "pieces": (None, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "attention_factor": 1.3} | STRETCHED}),
    "llama3": ("qwen2", {"rope_scaling": LLAMA3}),
}


def export(original):
    small = quantkit.quantize(original, original.with_name("small"), target="gguf")
    return quantkit.export_model(small, format="gguf", output=original.with_name("sound.gguf"))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    files = {}
    for name, (split, config) in MODELS.items():
        original = write_model("llama", tmp_path_factory.mktemp("gguf") / "float", vocab_size=trained.SIZE, **config)
        trained.write_byte_level(original, split) if split else trained.write_sentencepiece(original)
        (original / "chat_template.jinja").write_text("{{ messages[0].content }}")
        files[name] = export(original)
    return files


@pytest.fixture
def audit(sound, tmp_path):
    def open_changed(model, settings, **tensors):
        changed = rewritten(sound[model], tmp_path / "changed.gguf", **tensors, **settings)
        return open_pair(changed, sound[model].with_name("float"))

    return open_changed


def at(index, value):
    return lambda values: [*values[:index], value, *values[index + 1 :]]


def shifted(values):
    return values[1:] + values[:1]


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("bpe", {"llama.rope.freq_base": None}, "no rope.freq_base, which llama.cpp takes to be 10000.0, not 100000"),
        ("bpe", {"llama.rope.freq_base": 5e5}, "rope.freq_base is 500000.0"),
        ("bpe", {"llama.rope.freq_base": 100_000}, "cannot load it, as llama.rope.freq_base is of type u32"),
        ("bpe", {"llama.rope.scaling.factor": 2.0}, "rope.scaling.factor is 2.0"),
        ("bpe", {"llama.rope.scale_linear": 2.0}, "2.0, not 1.0"),
        ("bpe", {"llama.rope.scaling.attn_factor": 2.0}, "attn_factor is 2.0"),
        ("bpe", {"llama.rope.scaling.type": "yarn"}, "rope.scaling.type is 'yarn'"),
        ("bpe", {"llama.rope.dimension_count": 16}, "dimension_count is 16"),
        ("bpe", {"llama.attention.head_count_kv": None}, "no attention.head_count_kv"),
        ("bpe", {"llama.attention.head_count_kv": [2, 1]}, r"head_count_kv is \[2, 1\]"),
        ("bpe", {"llama.attention.key_length": None}, "no attention.key_length"),
        ("bpe", {"llama.attention.causal": False}, "attention.causal is False"),
        ("bpe", {"llama.attention.layer_norm_rms_epsilon": None}, "cannot load it, as it has no llama.attention.layer"),
        ("bpe", {"llama.context_length": None}, "cannot load it"),
        ("bpe", {"llama.block_count": np.int32(2)}, "block_count is of type i32"),
        ("bpe", {"llama.expert_count": 8}, "expert_count is 8"),
        ("pieces", {"llama.rope.scaling.factor": None}, "no rope.scaling.factor, which llama.cpp takes to be 1.0"),
        ("yarn", {"llama.rope.scaling.type": None}, "takes to be 'linear'"),
        ("yarn", {"llama.rope.scaling.original_context_length": None}, "takes to be 1024, not 256"),
        ("yarn", {"llama.rope.scaling.attn_factor": None, "llama.rope.scaling.yarn_attn_factor": 1.3}, "attn_factor"),
        ("bpe", {"prism.hadamard.version": 1}, "'prism.hadamard.version', which may change"),
        ("bpe", {"prism.hadamard.sign_mode": "identity"}, "may change"),
        ("bpe", {"llama.logit_scale": 2.0}, "'llama.logit_scale' may change"),
        ("bpe", {"fork.rotated": True}, "'fork.rotated' may change"),
        ("bpe", {T + "suppress_tokens": [5]}, "may change"),
        ("bpe", {T + "tokens": shifted}, "its token 0 is '<s>', not '<unk>'"),
        ("bpe", {T + "tokens": lambda tokens: tokens[:-1]}, "703 tokens, not 704"),
        ("bpe", {T + "tokens": at(703, "a")}, "repeats a token"),
        ("bpe", {T + "tokens": None}, "no tokenizer.ggml.tokens"),
        ("bpe", {T + "model": "llama"}, "model is 'llama'"),
        ("bpe", {T + "merges": shifted}, "merge 0"),
        ("bpe", {T + "merges": lambda merges: merges[:100]}, "100 merges"),
        ("bpe", {T + "pre": None}, "no tokenizer.ggml.pre"),
        ("bpe", {T + "pre": "qwen2"}, "pre is 'qwen2'"),
        ("bpe", {T + "pre": "dbrx"}, "pre is 'dbrx'"),
        ("bpe", {T + "pre": "new"}, "pre is 'new'"),
        ("bpe", {T + "metaspace.prepend_scheme": "first"}, "prepend_scheme"),
        ("bpe", {T + "token_type": at(1, 1)}, "special token '<s>' plain text"),
        ("bpe", {T + "token_type": at(300, 4)}, "a special token"),
        ("bpe", {T + "token_type": lambda kinds: kinds[:5]}, "5 entries"),
        ("bpe", {T + "add_bos_token": False}, "add_bos_token is False"),
        ("bpe", {T + "add_eos_token": True}, "add_eos_token is True"),
        ("bpe", {T + "bos_token_id": None}, "bos_token_id comes to 11, not 1"),
        ("no bos", {T + "pre": "llama-bpe", T + "add_bos_token": None}, "which defaults to True"),
        ("pieces", {T + "tokens": shifted}, "its token 0"),
        ("pieces", {T + "scores": None}, "scores"),
        ("pieces", {T + "scores": lambda scores: scores[::-1]}, "scores"),
        ("pieces", {T + "add_space_prefix": False}, "add_space_prefix is False"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
@pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
def test_a_file_that_llama_cpp_would_run_differently_is_refused(audit, model, settings, words):
    with pytest.raises(InputError, match=f"changed.gguf: .*({words})"):
        audit(model, settings)


def test_a_gate_does_not_pass_such_a_file(cli, sound, tmp_path):
    file = rewritten(sound["bpe"], tmp_path / "shifted.gguf", **{T + "tokens": shifted})
    outcome = cli("eval", file, "--against", sound["bpe"].with_name("float"), "--require", "kl<=1")
    assert outcome.refused("shifted.gguf", "token 0")


@pytest.mark.parametrize(
    ("model", "tensors", "words"),
    [
        ("bpe", {"extra": {"rope_freqs.weight": np.full(16, 2, np.float32)}}, "no place for 'rope_freqs.weight'"),
        ("bpe", {"extra": {"blk.0.attn_q.scale": np.full(1, 2, np.float32)}}, "no place for 'blk.0.attn_q.scale'"),
        ("llama3", {"change": lambda name, *rest: "rope" not in name and rest}, "rope_freqs.weight is missing"),
        ("llama3", {"change": lambda name, data, kind: (data * (1 + ("rope" in name)), kind)}, "other rotary"),
    ],
)
def test_tensors_that_change_the_computation_are_refused(audit, model, tensors, words):
    with pytest.raises(InputError, match=words):
        audit(model, {}, **tensors)


def logits(pair):
    return Model(pair.quantized_network, get_backend("reference", 1))(np.arange(5, 17)[None])


@pytest.mark.parametrize(
    ("model", "settings", "warning"),
    [
        ("no bos", dict.fromkeys(("llama.rope.freq_base", "llama.attention.head_count_kv", "llama.vocab_size")), None),
        ("no bos", dict.fromkeys(("llama.attention.key_length", T + "add_bos_token")), None),
        ("bpe", {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 8.0}, None),
        ("bpe", {"llama.attention.head_count_kv": [2, 2], "llama.context_length": 64}, None),
        ("bpe", {T + "pre": "llama3", T + "add_bos_token": None, T + "tokens": at(703, "<dummy>")}, None),
        ("bpe", {"general.tags": ["a"], "quantize.imatrix.chunks_count": 5, T + "mask_token_id": 0}, None),
        ("pieces", {"llama.rope.scaling.type": None, T + "scores": lambda scores: [2 * x - 1 for x in scores]}, None),
        ("pieces", dict.fromkeys((T + "add_bos_token", T + "bos_token_id", T + "add_space_prefix", T + "pre")), None),
        ("bpe", {"publisher.quantized_by": "someone"}, "publisher.quantized_by"),
        ("bpe", {"tokenizer.chat_template": "other"}, "chat_template differs"),
        ("bpe", {T + "eos_token_id": 5, T + "eot_token_id": None}, "stop tokens of float: '</s>'"),
        ("no bos", {T + "pre": "llama-bpe"}, "ignore_merges"),
    ],
)  # fmt: skip
def test_a_file_that_computes_the_same_is_measured(audit, sound, model, settings, warning):
    with warnings.catch_warnings(record=True, action="always", category=QuantkitWarning) as caught:
        pair = audit(model, settings)
    assert [warning in str(each.message) for each in caught] == [True] * bool(warning)
    np.testing.assert_array_equal(logits(pair), logits(open_pair(sound[model], sound[model].with_name("float"))))


def test_a_missing_output_is_tied_to_the_embedding(tmp_path):
    file = export(write_model("llama", tmp_path / "float", tie_word_embeddings=False))
    tied = rewritten(file, tmp_path / "tied.gguf", lambda name, *rest: name != "output.weight" and rest)
    kl = [quantkit.evaluate(each, against=tmp_path / "float", limit=1).metrics["kl"].value for each in (file, tied)]
    assert kl[1] > 100 * kl[0]


def test_a_file_runs_without_the_sliding_window_that_llama_cpp_ignores(tmp_path):
    with pytest.warns(QuantkitWarning, match="sliding window"):
        pair = open_pair(export(write_model("mistral", tmp_path / "a/float")), tmp_path / "a/float")
    export(write_model("mistral", tmp_path / "b/float", sliding_window=None))
    expected = quantkit.load(tmp_path / "b/small", "reference")(np.arange(5, 17)[None])
    np.testing.assert_allclose(logits(pair), expected, atol=1e-4)


def test_a_pre_tokenizer_unknown_on_both_sides_gets_a_warning(tmp_path):
    original = write_model("llama", tmp_path / "float")
    file = rewritten(export(original), tmp_path / "other.gguf", **{T + "pre": "falcon"})
    spec = json.loads((original / "tokenizer.json").read_text())
    steps = [trained.isolating("[0-9][0-9][0-9]"), spec["pre_tokenizer"]]
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    (original / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.warns(QuantkitWarning, match="cannot check that the pre-tokenizer 'falcon'"):
        open_pair(file, original)
