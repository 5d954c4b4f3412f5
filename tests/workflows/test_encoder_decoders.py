"""T5, BART and Whisper through the commands."""

import json
import math
import wave

import numpy as np
import pytest

import quantkit
from quantkit import InputError
from quantkit.data import load_tokenizer
from support.tiny import write_model
from support.tiny_variants import encoder_inputs, write_variant

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")

ROWS = [("it was good", "they are not bad"), ("the bad of it is that", "we be"), ("you and she", "this is for you")]


def write_rows(path, rows, names=("source", "target")):
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows))
    return path


def write_clip(path, seconds):
    with wave.open(str(path), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(np.random.default_rng(0).integers(-9000, 9000, int(16000 * seconds), np.int16).tobytes())
    return path


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_generation_with_the_cache_matches_a_full_pass(tmp_path, name):
    model, (first, mask) = quantkit.load(write_variant(name, tmp_path), threads=1), encoder_inputs(name)
    new, decoding = model.generate(first, 10, attention_mask=mask), model.network.traits.decoding
    logits = model(first, attention_mask=mask, decoder_input_ids=np.insert(new, 0, decoding.start_token, axis=1))
    assert new.T.tolist() == [decoding.restrict(logits[:, step], step).argmax(axis=1).tolist() for step in range(10)]


@pytest.mark.parametrize("names", [("source", "target"), ("article", "highlights")])
def test_perplexity_is_that_of_the_targets(tmp_path, names):
    folder = write_model("bart", tmp_path / "float")
    model, tokenizer, losses = quantkit.load(folder), load_tokenizer(folder), []
    for source, target in (map(tokenizer.encode, row) for row in ROWS):
        logits = model([source], decoder_input_ids=[[2, *target[:-1]]])[0].astype(float)
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(target)), target])
    data = write_rows(tmp_path / "rows.jsonl", ROWS, names)
    report = quantkit.evaluate(quantkit.quantize(folder, tmp_path / "int8"), data=data).to_dict()
    assert report["samples"] == len(losses)
    assert report["float"]["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)


def test_data_with_no_targets_is_scored_on_the_float_models_output(tmp_path):
    folder = write_model("t5", tmp_path / "float")
    small, written = quantkit.quantize(folder, tmp_path / "int4", bits=4), quantkit.load(folder).predict(ROWS[0][0])
    report = quantkit.evaluate(small, data=write_rows(tmp_path / "rows.jsonl", [ROWS[0][:1]])).to_dict()
    assert report["data"]["rows_without_target"] == 1
    assert report["samples"] == len(written["tokens"])


def test_a_context_follows_its_question_and_is_no_target(tmp_path):
    small = quantkit.quantize(write_model("t5", tmp_path / "float"), tmp_path / "int8")
    apart = write_rows(tmp_path / "apart.jsonl", ROWS[:1], ("question", "context"))
    joined = write_rows(tmp_path / "joined.jsonl", [("\n".join(ROWS[0]),)])
    first, second = (quantkit.evaluate(small, data=data).to_dict() for data in (apart, joined))
    assert first["metrics"] == second["metrics"]


@pytest.mark.parametrize("kind", ["t5", "whisper", "clip", "distilbert-answers"])
def test_batch_size_threads_and_the_cache_change_no_figure(tmp_path, kind):
    small = quantkit.quantize(write_model(kind, tmp_path / "float"), tmp_path / "int8")
    options = ({"threads": 1, "cache": False}, {"threads": 2, "batch_size": 1}, {"batch_size": 1, "max_memory": "8GB"})
    first, *others = (quantkit.evaluate(small, limit=3, **each).metrics["kl"].value for each in options)
    assert first > 0
    assert others == [pytest.approx(first, rel=1e-9)] * 2


def test_whisper_counts_word_errors_in_each_models_own_transcript(tmp_path):
    folder, clip = write_model("whisper", tmp_path / "float"), write_clip(tmp_path / "a.wav", 1)
    small = quantkit.quantize(folder, tmp_path / "int4", bits=4)
    before, after = (quantkit.run(model, file=clip)["text"].strip() for model in (folder, small))
    assert before != after
    data = write_rows(tmp_path / "clips.jsonl", [("a.wav", before)], ("audio", "text"))
    report = quantkit.evaluate(small, data=data).to_dict()
    assert report["float"]["wer"] == 0 < report["quantized"]["wer"]
    assert report["metrics"]["transcript_agreement"]["value"] == 0


def test_whisper_refuses_a_clip_that_it_would_cut(tmp_path):
    with pytest.raises(InputError, match=r"lasts 8\.5 s, and the model hears 8 s"):
        quantkit.run(write_model("whisper", tmp_path / "float"), file=write_clip(tmp_path / "a.wav", 8.5))


def test_whisper_takes_its_language_and_task_from_its_generation_config(tmp_path):
    file = write_variant("whisper", tmp_path) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"language": "fr", "task": "translate"}))
    assert quantkit.load(tmp_path).generate(encoder_inputs("whisper")[0], 3).tolist() == [[301, 303, 319]] * 3
