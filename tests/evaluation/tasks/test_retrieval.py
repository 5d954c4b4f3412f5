import numpy as np
import pytest

import quantkit
from quantkit import InputError, QuantkitWarning
from quantkit.data.tasks.bm25 import Bm25
from quantkit.evaluation.tasks.retrieval import ndcg_and_recall
from support.reports import valid
from support.task_data import model_pair, write_beir, write_rows


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return model_pair(tmp_path_factory.mktemp("models"), "bert-embeddings", bits=3)


def mean_scores(scores, documents, qrels):
    rankings = [[(documents[at], "") for at in np.argsort(-row)[:10]] for row in scores]
    relevant = [{name: gain for name, gain in gains.items() if gain} for gains in qrels.values()]
    return np.mean(list(map(ndcg_and_recall, rankings, relevant)), axis=0)


def test_ndcg_has_linear_gains_and_counts_what_was_not_found():
    found = ndcg_and_recall([("x", ""), ("b", ""), ("a", "")], {"a": 2, "b": 1, "c": 1})
    assert found == pytest.approx(((1 / np.log2(3) + 1) / (2 + 1 / np.log2(3) + 0.5), 2 / 3))


def test_the_figures_match_a_direct_computation(models, tmp_path):
    queries, documents, qrels = write_beir(tmp_path)
    prefixes = {"query_prefix": "query: ", "document_prefix": "passage: "}
    report = valid(quantkit.evaluate(models[1], task="retrieval", data=tmp_path, **prefixes).to_dict())
    asked, index = (
        [
            (rows := quantkit.load(m).encode([prefix + t for t in texts.values()]))
            / np.linalg.norm(rows, axis=1)[:, None]
            for m in models
        ]
        for texts, prefix in zip((queries, documents), prefixes.values(), strict=True)
    )
    for side, suffix, q, d in (("float", "", 0, 0), ("quantized", "", 1, 1), ("quantized", "_float_index", 1, 0)):
        expected = mean_scores(asked[q] @ index[d].T, list(documents), qrels)
        assert [report[side][name + suffix] for name in ("ndcg", "recall")] == pytest.approx(expected)
    assert len({report["float"]["ndcg"], report["quantized"]["ndcg"], report["quantized"]["ndcg_float_index"]}) == 3
    assert (report["data"]["units"], report["data"]["documents"]) == (30, 50)
    limited = quantkit.evaluate(models[1], task="retrieval", data=tmp_path, limit=5, **prefixes)
    first = mean_scores(asked[0][:5] @ index[0].T, list(documents), dict(list(qrels.items())[:5]))
    assert limited.original["ndcg"] == pytest.approx(first[0])


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_a_table_scores_as_its_collection_does(models, tmp_path, suffix):
    queries, documents, qrels = write_beir(tmp_path / "beir", 20, 20)
    rows = [{"query": queries[q], "passage": documents[d], "score": g} for q in qrels for d, g in qrels[q].items()]
    table, folder = (
        quantkit.evaluate(models[1], task="retrieval", data=each)
        for each in (write_rows(tmp_path / f"x{suffix}", rows), tmp_path / "beir")
    )
    assert table.quantized["ndcg"] == pytest.approx(folder.quantized["ndcg"])


def test_a_reranker_orders_listed_passages_or_bm25_s_best(tmp_path):
    original, small = model_pair(tmp_path, "bert-reranker")
    queries, documents, qrels = write_beir(tmp_path / "beir", 8, 15)
    scores = [
        [each["score"] for each in quantkit.load(original).predict([(q, d) for d in documents.values()])]
        for q in queries.values()
    ]
    whole = quantkit.evaluate(small, task="retrieval", data=tmp_path / "beir")
    assert [whole.original["ndcg"], whole.original["recall"]] == pytest.approx(
        mean_scores(np.array(scores), list(documents), qrels)
    )
    texts = list(documents.values())
    rows = [
        {"query": text, "positive": [texts[n]], "negative": [texts[n + 1]]} for n, text in enumerate(queries.values())
    ]
    listed = quantkit.evaluate(small, task="retrieval", data=write_rows(tmp_path / "x.jsonl", rows))
    assert listed.original["ndcg"] == pytest.approx(
        np.mean([1 if row[n] > row[n + 1] else 1 / np.log2(3) for n, row in enumerate(scores)])
    )
    assert Bm25(["a b b", "a c", "a a a a", "b d e f g h"]).best("B a, z", 3) == [0, 3, 2]


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("qrels/test.tsv", "q99\td1\t1", "line 92: query 'q99' is not among the queries"),
        ("qrels/test.tsv", "q1\td1\thigh", "line 92: the relevance must be a number"),
        ("corpus.jsonl", '{"_id": "d3", "text": "x"}', "line 51: the id 'd3' is that of an earlier row"),
        ("queries.jsonl", '{"text": "x"}', "line 31: the id must be text"),
    ],
)
def test_bad_data_is_refused_by_its_row(models, tmp_path, file, line, message):
    write_beir(tmp_path)
    with (tmp_path / file).open("a") as opened:
        print(line, file=opened)
    with pytest.raises(InputError, match=message):
        quantkit.evaluate(models[1], task="retrieval", data=tmp_path)


def test_a_relevant_document_that_is_missing_is_reported(models, tmp_path):
    write_beir(tmp_path)
    (tmp_path / "qrels/test.tsv").write_text("q1\t0\tgone\t1\nq2\t0\tgone\t1\n")
    with pytest.warns(QuantkitWarning, match="not in the corpus"):
        assert quantkit.evaluate(models[1], task="retrieval", data=tmp_path).original["recall"] == 0
