"""config.json and modules.json as people save them, and what they may not ask for."""

import json

import numpy as np
import pytest

import quantkit
from quantkit import InputError, QuantkitWarning, nn
from quantkit.architectures import Config
from support.tiny_variants import variant_inputs

pytestmark = pytest.mark.filterwarnings("error")

POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


def edit(folder, changes, file="config.json"):
    """A key whose value is `...` is removed."""
    values = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))
    return folder


def outputs(folder, name):
    return quantkit.load(folder, threads=1)(**variant_inputs(name))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_line_ends_change_nothing(variant, encoding):
    expected = outputs(folder := variant("bert-dense"), "bert-dense")
    edit(folder, {"_name_or_path": "modèle"})
    for file in (folder / name for name in ("config.json", "modules.json", POOLING, DENSE)):
        text = json.dumps(json.loads(file.read_text()), indent="\t", ensure_ascii=False)
        file.write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    assert np.array_equal(outputs(folder, "bert-dense"), expected)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"architectures": ..., "rope_scaling": None, "attention_bias": 0, "rope_theta": 10000}),
        ("llama", {"architectures": "LlamaForCausalLM", "hidden_size": 64.0, "eos_token_id": [2, 3]}),
        ("llama-theta", {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 500}}),
        ("llama", {"hidden_size": "64", "rms_norm_eps": "1e-05"}),
        ("llama-nested-rope", {"rope_theta": ...}),
        ("gpt2", {"n_inner": None, "architectures": ["GPT2Model"], "activation_function": ...}),
        ("bert-masked-lm", {"architectures": ..., "layer_norm_eps": ..., "is_decoder": False, "pruned_heads": {}}),
        ("bert-masked-lm", {"architectures": ["BertForPreTraining"]}),
        ("mpnet-embeddings", {"architectures": ["MPNetForMaskedLM"]}),
        ("bert-tagger", {"id2label": ...}),
        ("vit", {"architectures": ..., "image_size": [32, 32]}),
        ("resnet-timm", {"model_type": "timm_wrapper", "global_pool": "avg", "model_args": {"drop_rate": 0.1}}),
    ],
)
def test_other_ways_to_say_the_same(variant, name, changes):
    expected = outputs(folder := variant(name), name)
    assert np.array_equal(outputs(edit(folder, changes), name), expected)


@pytest.mark.parametrize(("name", "at_one"), [("gelu", 0.841345), ("gelu_new", 0.841192), ("relu", 1)])
def test_activations(name, at_one):
    function = nn.Activation(Config({"hidden_act": name}).activation("hidden_act", "silu"))
    assert function([1.0])[0] == pytest.approx(at_one, abs=1e-6)


def test_labels_go_by_their_numbers(variant):
    folder = edit(variant("bert-classifier"), {"id2label": {"1": "b", "0": "a"}})
    assert quantkit.load(folder).network.traits.labels == ("a", "b")
    traits = quantkit.load(edit(folder, {"id2label": ..., "problem_type": "multi_label_classification"})).network.traits
    assert (traits.labels, traits.multi_label) == (("LABEL_0", "LABEL_1"), True)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "rope_scaling", {"rope_type": "longrope"}),
        ("llama", "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("llama", "rope_scaling", "linear"),
        ("llama", "hidden_act", "xielu"),
        ("qwen2", "is_causal", False),
        ("llama", "rms_norm_eps", float("nan")),
        ("llama", "rms_norm_eps", -1),
        ("llama", "hidden_size", ...),
        ("llama", "hidden_size", 64.5),
        ("llama", "num_key_value_heads", 3),
        ("llama", "num_hidden_layers", 10**9),
        ("llama", "vocab_size", 2**40),
        ("llama", "head_dim", 2**20),
        ("llama", "tie_word_embeddings", "no"),
        ("qwen2-sliding", "layer_types", ["full_attention", "linear_attention"]),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "n_head", 5),
        ("gpt2", "n_positions", 10**30),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
        ("bert", "pruned_heads", {"0": [1]}),
        ("bert", "num_attention_heads", 0),
        ("bert-tagger", "id2label", {"1": "a", "2": "b"}),
        ("bert-tagger", "architectures", ...),
        ("roberta-tagger", "pad_token_id", 129),
        ("vit", "patch_size", [8, 8, 8]),
        ("resnet", "depths", [1]),
        ("resnet", "layer_type", "preactivation"),
        ("resnet-timm", "global_pool", "max"),
        ("resnet-timm", "model_args", {"output_stride": 16}),
        ("wav2vec2", "add_adapter", True),
        ("wav2vec2", "conv_stride", [5, 8]),
        ("wav2vec2", "conv_stride", [5, 8, 2**20]),
    ],
)
def test_what_cannot_run_is_refused_by_file_and_key(variant, name, key, value):
    with pytest.raises(InputError, match=rf"config\.json.*{key}"):
        quantkit.load(edit(variant(name), {key: value}))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"intermediate_size": 2**24}),
        ("llama", {"num_hidden_layers": 4096}),
        ("roberta-tagger", {"max_position_embeddings": 2**24}),
        ("bert-tagger", {"id2label": ["a", "b"]}),
        ("vit", {"image_size": 2**24}),
        ("resnet", {"depths": [2**24, 2**24]}),
    ],
)
def test_sizes_that_the_tensors_lack_are_refused_before_anything_is_allocated(variant, name, changes):
    with pytest.raises(InputError, match=r"model\.safetensors: .*(the config means|lacks the tensor)"):
        quantkit.load(edit(variant(name), changes))


@pytest.mark.parametrize(
    ("name", "changes"), [("llama", {"num_hidden_layers": 1}), ("llama-biases", {"mlp_bias": False})]
)
def test_a_config_that_leaves_tensors_out_is_warned_of(variant, name, changes):
    with pytest.warns(QuantkitWarning, match="has no place for"):
        quantkit.load(edit(variant(name), changes))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"model_type": "falcon"}, "the model type 'falcon'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "does not run use_bidirectional_attention"),
        ("llama", {"model_type": ...}, "names no model_type"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "head of 'LlamaForTokenClassification'"),
        ("llama", {"architectures": ["LlamaModel"], "tie_word_embeddings": False}, "no head"),
        ("qwen2", {"architectures": ["Qwen2ForRewardModel"]}, "head of 'Qwen2ForRewardModel'"),
        ("bert", {"architectures": ["BertForMultipleChoice"]}, "head of 'BertForMultipleChoice'"),
        ("bert", {"architectures": ["BertLMHeadModel"]}, "head of 'BertLMHeadModel'"),
        ("wav2vec2", {"architectures": ["Wav2Vec2ForXVector"]}, "head of 'Wav2Vec2ForXVector'"),
        ("resnet-timm", {"architecture": "resnet18d"}, "timm architecture 'resnet18d'"),
    ],
)
def test_other_families_and_heads_do_not_run_but_are_quantized(variant, tmp_path, name, changes, cause):
    with pytest.raises(InputError, match=f"cannot be run, as .*{cause}.*--architecture"):
        quantkit.load(folder := edit(variant(name), changes))
    with pytest.warns(QuantkitWarning, match=cause):
        assert (quantkit.quantize(folder, tmp_path / "out") / "quantized.safetensors").is_file()


def test_several_scores_by_regression_are_warned_of(variant):
    with pytest.warns(QuantkitWarning, match="scores by regression"):
        quantkit.load(edit(variant("bert-classifier"), {"problem_type": "regression"}))


def test_a_config_that_names_its_own_code_is_warned_of(variant):
    folder = edit(variant("bert"), {"auto_map": {"AutoModel": "modeling_own.OwnBert"}})
    with pytest.warns(QuantkitWarning, match="code of its own"):
        quantkit.load(folder)


def test_a_lone_file_is_told_which_config_to_borrow(variant):
    (folder := variant("distilbert-classifier")).joinpath("config.json").unlink()
    with pytest.raises(InputError, match="look like DistilBERT: pass --config"):
        quantkit.load(folder)


def test_the_newer_spelling_of_a_pipeline(variant):
    expected = outputs(folder := variant("bert-dense"), "bert-dense")
    listing = (folder / "modules.json").read_text().replace(".models.Dense", ".base.modules.dense.Dense")
    (folder / "modules.json").write_text(listing)
    (folder / POOLING).write_text(json.dumps({"embedding_dimension": 64, "pooling_mode": ["cls", "mean"]}))
    assert np.array_equal(outputs(folder, "bert-dense"), expected)


def test_a_cross_encoder_that_lists_its_transformer_alone_keeps_its_head(variant):
    folder = variant("bert-reranker")
    (folder / "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Transformer"}]')
    assert quantkit.load(folder).task == "text-classification"


def replace_in_listing(old, new):
    return lambda folder: (folder / "modules.json").write_text((folder / "modules.json").read_text().replace(old, new))


def leave_out_a_default_prompt(folder):
    edit(folder, {"include_prompt": False}, POOLING)
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"q": "Q: "}, "default_prompt_name": "q"}')


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (replace_in_listing("models.Normalize", "models.LSTM"), "does not run the module .*LSTM"),
        (replace_in_listing("sentence_transformers.models.Dense", "pylate.models.Dense"), "pylate"),
        (replace_in_listing("models.Pooling", "models.Normalize"), "then one Pooling"),
        (replace_in_listing("2_Dense", "../2_Dense"), "outside the model's folder"),
        (lambda folder: (folder / "modules.json").write_text("{}"), "must be a list"),
        (lambda folder: (folder / POOLING).unlink(), "1_Pooling.config.json: missing"),
        (lambda folder: (folder / "2_Dense" / "model.safetensors").unlink(), "never loads pickles"),
        (lambda folder: edit(folder, {"pooling_mode": "median"}, POOLING), "pooling_mode"),
        (lambda folder: edit(folder, {"activation_function": "own.Tanh"}, DENSE), "activation_function"),
        (lambda folder: edit(folder, {"in_features": 64}, DENSE), "in_features"),
        (lambda folder: edit(folder, {"module_input_name": "token_embeddings"}, DENSE), "module_input_name"),
        (leave_out_a_default_prompt, "include_prompt"),
    ],
)
def test_a_pipeline_that_cannot_be_followed_is_refused(variant, damage, words):
    damage(folder := variant("bert-dense"))
    with pytest.raises(InputError, match=words):
        quantkit.load(folder)
