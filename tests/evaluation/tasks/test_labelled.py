"""Extractive answers, entities, several labels, regression, and a user's own metric."""

import json

import numpy as np
import pytest

import quantkit
from quantkit import InputError
from quantkit.data import load_tokenizer
from quantkit.evaluation.tasks.token_classification import entities
from support.reports import valid
from support.scoring import rows, scores
from support.task_data import model_pair, tagged, words, write_rows


def test_an_answer_is_cut_from_the_context_as_written(tmp_path):
    tokenizer, text = load_tokenizer(model_pair(tmp_path, "distilbert-answers")[0]), "The  Boat (3.5 m) was COLD."
    count = len(tokenizer.encode(text, False))
    assert tokenizer.text_of_span(text, 0, count) == text
    start, stop = (len(tokenizer.encode(each, False)) for each in ("The  Boat (", "The  Boat (3.5 m"))
    assert tokenizer.text_of_span(text, start, stop) == "3.5 m"
    assert tokenizer.text_of_span("the \u0110\u1eb1ng river", 1, 2) == "\u0110\u1eb1ng"  # one unknown token


def test_answers_are_scored_in_each_layout_and_past_the_window(tmp_path):
    _, small = model_pair(tmp_path, "distilbert-answers")
    asked, found = [{"question": words(n), "context": words([n, 1], 30)} for n in range(8)], []

    def keep(outputs, labels):
        found.append(outputs)
        return 0

    for row in asked:
        quantkit.evaluate(small, data=write_rows(tmp_path / "one.jsonl", [row]), window=40, metric=keep)
    answers = [each[0] for each in found[::2]]
    assert all(answer in row["context"] for answer, row in zip(answers, asked, strict=True))
    assert any(row["context"].index(answer) > 80 for answer, row in zip(answers, asked, strict=True))
    answers[0] = "something else"
    flat = [
        row | {"answers": {"text": ["no", answer], "answer_start": [0, 0]}}
        for row, answer in zip(asked, answers, strict=True)
    ]
    paragraphs = [
        {"context": r["context"], "qas": [{"question": r["question"], "answers": [{"text": a}]}]}
        for r, a in zip(asked, answers, strict=True)
    ]
    (nested := tmp_path / "squad.json").write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]}))
    for file in (write_rows(tmp_path / "x.jsonl", flat), write_rows(tmp_path / "x.csv", flat), nested):
        report = valid(quantkit.evaluate(small, data=file, window=40).to_dict())
        assert report["float"]["exact_match"] == 7 / 8


def test_entities_are_found_as_conlleval_finds_them():
    tags = ["I-A", "I-A", "B-A", "O", "B-B", "I-A", "E-A", "S-A", "B-C", "L-C", "I-C"]
    assert entities(tags) == {
        ("A", 0, 2),
        ("A", 2, 3),
        ("B", 4, 5),
        ("A", 5, 7),
        ("A", 7, 8),
        ("C", 8, 10),
        ("C", 10, 11),
    }


@pytest.mark.filterwarnings("ignore:The float model's F1")
def test_entity_f1_is_the_same_from_conll_and_from_lists(tmp_path):
    (original, small), sentences = model_pair(tmp_path, "bert-tagger"), tagged()
    model, encode = quantkit.load(original), load_tokenizer(original).encode
    names, hits, total = model.network.traits.labels, 0, 0
    for row in sentences:
        starts = np.cumsum([1, *(len(encode(word, False)) for word in row["tokens"][:-1])])
        classes = model(input_ids=np.array([encode(" ".join(row["tokens"]))]))[0, starts].argmax(axis=1)
        found, wanted = entities([names[each] for each in classes]), entities(row["ner_tags"])
        hits, total = hits + len(found & wanted), total + len(found) + len(wanted)
    lines = ("".join(f"{word} NN B-NP {tag}\n" for word, tag in zip(*row.values(), strict=True)) for row in sentences)
    (conll := tmp_path / "x.conll").write_text("\n".join(lines))
    numbered = [row | {"ner_tags": [names.index(tag) for tag in row["ner_tags"]]} for row in sentences]
    for file in (conll, write_rows(tmp_path / "x.jsonl", numbered), write_rows(tmp_path / "x.csv", sentences)):
        report = valid(quantkit.evaluate(small, data=file).to_dict())
        assert report["float"]["f1"] == pytest.approx(2 * hits / total) != 0
    untagged = quantkit.evaluate(small, data=conll, label_column="none")
    assert "f1" not in untagged.original and quantkit.evaluate(small, data=conll, baseline=untagged).passed
    with pytest.raises(InputError, match="line 2: has 7 words and 2 tags"):
        quantkit.evaluate(
            small, data=write_rows(tmp_path / "x.jsonl", [sentences[0], sentences[1] | {"ner_tags": ["O", "O"]}])
        )


def test_f1_over_several_labels_and_rmse():
    before, after = np.array([[1, 1, -1], [1, -1, -1]]), np.array([[1, -1, -1], [1, -1, -1]])
    found = scores("text-classification", rows([(0, 1), (1,)]), before, after, labels=tuple("abc"), multi_label=True)
    assert [found.original["f1"], found.quantized["f1"]] == pytest.approx([4 / 6, 2 / 5])
    assert [found.original["f1_macro"], found.quantized["f1_macro"]] == pytest.approx([4 / 9, 2 / 9])
    found = scores(
        "text-classification", rows([0.5, 2.0]), np.array([[0.5], [3]]), np.array([[3.5], [6]]), labels=("a",)
    )
    assert found.metrics["rmse_delta"].value == pytest.approx(np.sqrt(12.5) - np.sqrt(0.5))


OWN = """
import numpy as np

def right(outputs, labels):
    return outputs.argmax(axis=1) == labels

def accuracy(outputs, labels):
    return np.mean(right(outputs, labels))

def broken(outputs, labels):
    return outputs["x"]

def wordy(outputs, labels):
    return "good"
"""


@pytest.mark.filterwarnings("ignore:The float model's accuracy")
def test_a_metric_of_one_s_own_is_paired_and_gated(cli, tmp_path):
    _, small = model_pair(tmp_path, "bert-classifier", bits=2)
    write_rows(tmp_path / "x.csv", [{"text": f"{words(n)} {n}", "label": n % 2} for n in range(80)])
    (tmp_path / "own_scores.py").write_text(OWN)
    command = ("eval", small, "--data", "x.csv", "--json", "--metric")
    for function, name in (("right", "right"), ("accuracy", "custom_accuracy")):
        report = valid(cli(*command, f"own_scores.py:{function}", "--report", "r.json").json)
        own, built_in = (report["metrics"][f"{each}_delta"] for each in (name, "accuracy"))
        assert report["float"][name] == report["float"]["accuracy"] and own["value"] == pytest.approx(built_in["value"])
        assert own["high"] - own["low"] == pytest.approx(built_in["high"] - built_in["low"], rel=0.35)
        gated = cli(*command, f"own_scores.py:{function}", "--baseline", "r.json", "--require", f"{name}>=0.99")
        assert gated.status == 1 and f"{name}_delta" in [check["metric"] for check in gated.json["gate"]["checks"]]
    assert cli(*command, "own_scores.py:broken").refused("own_scores.py, line 11", "in your --metric code")
    assert cli(*command, "own_scores.py:wordy").refused("must return a number")
    assert cli(*command, "own_scores.py:absent").refused("--metric", "no function")
