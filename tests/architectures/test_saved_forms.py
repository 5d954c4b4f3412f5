"""Models as transformers 5 and sentence-transformers save them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quantkit
from quantkit.base.errors import InputError, QuantkitWarning
from support import tiny

VIT_RENAMES = {
    "encoder.layer.": "layers.",
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}
LOGIT_SCORE = "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"


def example(folder):
    config, random = json.loads((folder / "config.json").read_text()), np.random.default_rng(0)
    if config["model_type"] == "wav2vec2":
        return random.normal(size=(1, 2000)).astype(np.float32)
    if config["model_type"] == "whisper":
        return random.normal(size=(1, config["num_mel_bins"], 2 * config["max_source_positions"])).astype(np.float32)
    if config["model_type"] in ("vit", "resnet", "dinov2", "clip", "siglip"):
        size = config.get("vision_config", config).get("image_size", 32)
        return random.normal(size=(1, 3, size, size)).astype(np.float32)
    return np.append(random.integers(5, 100, 8), 2)[None]  # BART's classifier reads the end token


def test_vit_under_the_names_of_transformers_5(tmp_path):
    folder = tiny.write_model("vit", tmp_path / "model")
    expected, tensors = quantkit.load(folder)(example(folder)), load_file(folder / "model.safetensors")
    for old, new in VIT_RENAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    renamed = tiny.write_model("vit", tmp_path / "renamed")
    save_file(tensors, renamed / "model.safetensors")
    np.testing.assert_array_equal(quantkit.load(renamed)(example(folder)), expected)


@pytest.mark.peer
@pytest.mark.parametrize("kind", [kind for kind in tiny.KINDS if not kind.startswith("resnet-")])
def test_every_family_under_the_names_that_transformers_has_in_memory(tmp_path, kind):
    import transformers

    folder, saved = (tiny.write_model(kind, tmp_path / name) for name in ("model", "saved"))
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    state = getattr(transformers, name).from_pretrained(folder).state_dict()
    save_file({name: tensor.contiguous().numpy() for name, tensor in state.items()}, saved / "model.safetensors")
    np.testing.assert_array_equal(quantkit.load(saved)(example(folder)), quantkit.load(folder)(example(folder)))


def list_modules(folder, last):
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}, {"path": "1_Last", "type": last}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Last").mkdir()
    (folder / "1_Last" / "config.json").write_text('{"true_token_id": 7, "false_token_id": 8}')
    return folder


@pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
def test_a_logit_score_reranker_is_measured_as_a_language_model_and_the_report_says_so(tmp_path):
    folder = list_modules(tiny.write_model("qwen3", tmp_path / "model"), LOGIT_SCORE)
    quantkit.quantize(folder, output=tmp_path / "q")
    report = quantkit.evaluate(tmp_path / "q", limit=1, cache=False)
    assert any("LogitScore" in text and "not its relevance scores" in text for text in report.warnings)
    assert report.metrics["kl"].value > 0
    assert (tmp_path / "q" / "1_Last" / "config.json").is_file()


@pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
@pytest.mark.parametrize("kind", ["bert", "qwen3"])
@pytest.mark.parametrize("module", ["sentence_transformers.models.Router", "sentence_transformers.models.Dense", "a.B"])
def test_a_module_that_cannot_be_run_does_not_stop_quantize(tmp_path, kind, module):
    folder = list_modules(tiny.write_model(kind, tmp_path / "model"), module)
    quantkit.quantize(folder, output=tmp_path / "q")
    with pytest.raises(InputError, match=rf"modules\.json: .*{module.rpartition('.')[2]}"):
        quantkit.load(tmp_path / "q")


@pytest.mark.peer
def test_a_reranker_that_sentence_transformers_saved_keeps_the_logits_of_its_score(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    folder = tiny.write_model("qwen3", tmp_path / "model")
    own = CrossEncoder(modules=[Transformer(str(folder), transformer_task="text-generation"), LogitScore(7, 8)])
    own.save(str(tmp_path / "reranker"))
    features = own.preprocess([("is it good", "it was not bad")])
    with pytest.warns(QuantkitWarning, match="LogitScore"):
        logits = quantkit.load(tmp_path / "reranker")(features["input_ids"].numpy())[0, -1]
    assert logits[7] - logits[8] == pytest.approx(own(features)["scores"].item(), abs=1e-4)
