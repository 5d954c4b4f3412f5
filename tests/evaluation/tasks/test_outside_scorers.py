"""Each score beside the tool that defines it."""

import json

import numpy as np
import pytest

from quantkit.evaluation.tasks.answers import CHRF, answer_statistics
from quantkit.evaluation.tasks.label_scores import LABEL_SCORES, label_statistics
from quantkit.evaluation.tasks.retrieval import ndcg_and_recall
from quantkit.evaluation.tasks.scoring import MICRO_F1, set_statistics
from quantkit.evaluation.tasks.token_classification import entities
from support.task_data import model_pair, questions, words, write_rows

pytestmark = pytest.mark.peer

RANDOM_SEEDS = range(60)


def test_chrf_is_sacrebleu_s():
    import sacrebleu

    answers, *references = ([words([n, side])[: 2 + n] * (n + side > 0) for n in RANDOM_SEEDS] for side in range(3))
    sums = np.sum(
        [answer_statistics(a, others, None)[CHRF] for a, *others in zip(answers, *references, strict=True)], axis=0
    )
    assert 100 * CHRF.of_sums(sums) == pytest.approx(sacrebleu.corpus_chrf(answers, references).score)


@pytest.mark.parametrize("marks", ["BI", "BIES"])
def test_entity_f1_is_seqeval_s(marks):
    from seqeval.metrics import f1_score

    tags = ["O", *(f"{mark}-{kind}" for mark in marks for kind in ("PER", "WORK-OF-ART"))]
    found, wanted = np.random.default_rng(0).choice(tags, (2, 200, 8)).tolist()
    sums = np.sum([set_statistics(entities(a), entities(b)) for a, b in zip(found, wanted, strict=True)], axis=0)
    assert MICRO_F1.of_sums(sums) == pytest.approx(f1_score(wanted, found))


def test_micro_and_macro_f1_are_scikit_learn_s():
    from sklearn.metrics import f1_score

    logits, wanted = np.random.default_rng(0).normal([-9, -1, 0, 1], size=(2, 50, 4))
    rows = [label_statistics(tuple(np.flatnonzero(b > 0)), a, a) for a, b in zip(logits, wanted, strict=True)]
    for score, average in zip(LABEL_SCORES, ("micro", "macro"), strict=False):
        expected = f1_score(wanted > 0, logits > 0, average=average, zero_division=0)
        assert score.of_sums(np.sum([row[score][0] for row in rows], axis=0)) == pytest.approx(expected)


def test_ndcg_and_recall_are_trec_eval_s():
    import pytrec_eval

    for random in map(np.random.default_rng, RANDOM_SEEDS):
        gains = {str(n): int(random.integers(1, 4)) for n in random.choice(30, random.integers(1, 15))}
        order = list(map(str, random.permutation(30)))
        judge = pytrec_eval.RelevanceEvaluator({"q": gains}, {"ndcg_cut.10", "recall.10"})
        theirs = judge.evaluate({"q": {name: -float(at) for at, name in enumerate(order)}})["q"]
        assert ndcg_and_recall([(name, "") for name in order[:10]], gains) == pytest.approx(
            (theirs["ndcg_cut_10"], theirs["recall_10"])
        )


@pytest.mark.parametrize(("shots", "chat"), [(0, False), (2, False), (2, True)])
def test_the_task_and_the_back_end_agree_with_the_harness(tmp_path, shots, chat):
    import lm_eval

    import quantkit.lm_eval

    original, small = model_pair(tmp_path, "llama")
    files = {
        name: str(write_rows(tmp_path / f"{name}.jsonl", rows))
        for name, rows in (("test", questions()[2:]), ("train", questions(2)))
    }
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path)},
        "test_split": "test",
    }
    asked = shared | {
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "fewshot_split": "train",
        "num_fewshot": shots,
        "fewshot_config": {"sampler": "first_n"},
    }
    tasks = [
        asked
        | {"task": "quiz", "output_type": "multiple_choice", "doc_to_choice": "{{choices}}", "doc_to_target": "answer"},
        asked
        | {
            "task": "free",
            "output_type": "generate_until",
            "doc_to_target": "question",
            "generation_kwargs": {"until": ["e"], "max_gen_toks": 5},
        },
        shared
        | {"task": "text", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    ][: 1 if shots else 3]
    theirs, ours = (
        lm_eval.simple_evaluate(
            name,
            {"pretrained": str(original)},
            json.loads(json.dumps(tasks)),
            device="cpu",
            apply_chat_template=chat,
            bootstrap_iters=0,
        )
        for name in ("hf", "quantkit")
    )
    for name in theirs["samples"]:
        first, second = (np.array([row["filtered_resps"] for row in each["samples"][name]]) for each in (theirs, ours))
        assert (first == second).all() if name == "free" else np.allclose(first, second, atol=1e-3)
    options = {"shots": shots, "shots_data": files["train"]} if shots else {}
    report = quantkit.evaluate(small, task="multiple-choice", data=files["test"], chat=chat, **options)
    expected = [theirs["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")]
    assert [report.original["accuracy"], report.original["accuracy_norm"]] == pytest.approx(expected)
