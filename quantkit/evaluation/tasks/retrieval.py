"""Retrieval and reranking: nDCG and recall among the first ten documents, as trec_eval defines them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from quantkit.architectures import Traits
from quantkit.backends import Backend
from quantkit.base.errors import InputError, brief, warn
from quantkit.base.words import percent
from quantkit.data import DataOptions, Inputs, Sample, Samples, collate
from quantkit.data.preprocess.vocabularies import optional_json
from quantkit.data.stream import ReadLog
from quantkit.data.tasks.options import TaskOptions
from quantkit.data.tasks.retrieval import DocumentSample, QuerySample, open_candidates, open_queries, read_documents
from quantkit.evaluation.accumulators import Accumulators, Distribution, Mean, TopK
from quantkit.evaluation.metrics import AGREEMENT, CHANCE, Metric
from quantkit.evaluation.paired_scores import RowStatistics, Score, figures_of, metrics_of, score_rows
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.logits import LOGIT_METRICS, compare_ragged
from quantkit.evaluation.tasks.scoring import with_scores
from quantkit.evaluation.tasks.vectors import COSINE_DISTANCE, cosine_distances, normalize_rows
from quantkit.evaluation.unit_errors import UnitErrors
from quantkit.execution import blas, merge_into

CUTOFF = 10
NDCG = Score.fraction("ndcg", "nDCG@10", "the normalized discounted cumulative gain of the first ten documents")
RECALL = Score.fraction("recall", "recall@10", "the share of the relevant documents that are among the first ten")
_WITH_FLOAT_INDEX = [
    Score.fraction(f"{each.name}_float_index", f"{each.words} on the float index", "the same, with float documents")
    for each in (NDCG, RECALL)
]
_SCORES = (NDCG, _WITH_FLOAT_INDEX[0], RECALL, _WITH_FLOAT_INDEX[1])
_DISCOUNTS = 1 / np.log2(np.arange(2, CUTOFF + 2))
_TILE_SCORES = 2**22  # of queries times documents
_PAIRS_TOGETHER = 4


@dataclass
class _Index:
    """Samples, without their tokens, and both models' embeddings of them as [float or quantized, samples, width]."""

    samples: list[Any]
    embeddings: list[np.ndarray]

    def merge(self, later: _Index) -> None:
        self.samples += later.samples
        self.embeddings += later.embeddings


class Retrieval(Task):
    name = "retrieval"
    unit = "query"
    option_names: ClassVar[tuple[str, ...]] = ("query_prefix", "document_prefix")
    metrics = {
        "cosine_distance": COSINE_DISTANCE,
        "kl": LOGIT_METRICS["kl"],
        "top10_overlap": Metric("the float model's first ten documents that are kept", AGREEMENT, True, CHANCE),
    } | metrics_of(*_SCORES)
    figures = figures_of(*_SCORES)

    @classmethod
    def accepts(cls, traits: Traits) -> bool:
        is_reranker = traits.task == "text-classification" and len(traits.labels) <= 2 and not traits.multi_label
        return traits.takes_text and (traits.is_embedder or is_reranker)

    @classmethod
    def create(cls, traits: Traits, folder: Path, options: TaskOptions) -> Task:
        return (Retrieval if traits.is_embedder else Reranking)(traits, folder, options)

    def samples(self, options: DataOptions) -> Samples:
        self._uses_cosine()
        return open_queries(self.folder, self.traits, options, self.options)

    def corpus(self, options: DataOptions) -> Iterator[Sample]:
        yield from read_documents(self.folder, self.traits, options, self.options, log := ReadLog())
        if log.truncated:
            warn(f"{log.truncated:,} documents were cut to the model's window.")

    def _uses_cosine(self) -> bool:
        file = self.folder / "config_sentence_transformers.json"
        if (name := optional_json(file).get("similarity_fn_name") or "cosine") not in ("cosine", "dot", "dot_product"):
            raise InputError(f"{file}: quantkit ranks by cosine or dot product, and not by {brief(name)}.")
        return name == "cosine"

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        sides = [side.rows(ops, len(samples)) for side in (expected, actual)]
        both = np.array(list(map(normalize_rows, sides)) if self._uses_cosine() else sides, np.float32)
        is_query = np.array([isinstance(sample, QuerySample) for sample in samples])
        return {
            "queries": _Index([each for each in samples if isinstance(each, QuerySample)], [both[:, is_query]]),
            "documents": _Index(
                [(each.name, each.display) for each in samples if isinstance(each, DocumentSample)],
                [both[:, ~is_query]],
            ),
        }

    def summarize(self, accumulated: Accumulators) -> Scores:
        """The ranking needs the whole index, so it adds to `accumulated` here."""
        queries, documents = accumulated["queries"].samples, accumulated["documents"].samples
        asked, index = (np.concatenate(accumulated.pop(name).embeddings, axis=1) for name in ("queries", "documents"))
        step, is_finite = max(_TILE_SCORES // len(documents), 1), np.isfinite(index).all()
        for start in range(0, len(queries), step):
            samples, (before, after) = queries[start : start + step], asked[:, start : start + step]
            scores = (blas.matmul(a, b.T) for a, b in ((before, index[0]), (after, index[1]), (after, index[0])))
            rankings = [
                [_best(row, documents, each.itself) for row, each in zip(side, samples, strict=True)] for side in scores
            ]
            errors = (
                cosine_distances(before.astype(float), after.astype(float))
                if is_finite
                else np.full(len(samples), np.nan)
            )
            merge_into(accumulated, _ranked(samples, "cosine_distance", errors, *rankings))
        return self._summary(accumulated, "cosine_distance")

    def _summary(self, accumulated: Accumulators, error: str) -> Scores:
        overlap = accumulated["top10_overlap"].proportion()
        scores = Scores(
            samples=accumulated[error].units,
            original={},
            quantized={},
            metrics={error: accumulated[error].estimate(), "top10_overlap": overlap},
            sentence=f"keeps {percent(overlap.value)} of the float model's first ten documents",
            spread={"metric": error, **accumulated["spread"].histogram()},
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
        )
        return with_scores(scores, accumulated, _SCORES)


class Reranking(Retrieval):
    """KL is between the softmaxes of the two models' scores for a query's candidates."""

    option_names = (*Retrieval.option_names, "candidates")

    def samples(self, options: DataOptions) -> Samples:
        return open_candidates(self.folder, self.traits, options, self.options)

    def corpus(self, options: DataOptions) -> Iterator[Sample]:
        return iter(())

    def inputs(self, samples: Sequence[Sample]) -> list[Inputs]:
        pairs, size = (
            [each for sample in samples for each in sample.all_inputs],
            self.traits.max_batch or _PAIRS_TOGETHER,
        )
        return [collate(pairs[start : start + size]) for start in range(0, len(pairs), size)]

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        queries = cast(Sequence[QuerySample], samples)
        ends = np.cumsum([len(each.candidates) for each in queries])
        logits = (side.rows(ops, ends[-1]) for side in (expected, actual))
        sides = [np.split(each[:, -1] - each[:, :-1].sum(axis=1), ends[:-1]) for each in logits]
        rankings = ([_best(row, each.candidates) for row, each in zip(side, queries, strict=True)] for side in sides)
        return _ranked(queries, "kl", compare_ragged(*sides).kl, *rankings)

    def summarize(self, accumulated: Accumulators) -> Scores:
        return self._summary(accumulated, "kl")


Ranking = list[tuple[str, str]]  # each document's id, and the start of its text


def _best(scores: np.ndarray, documents: Sequence[tuple[str, str]], left_out: str | None = None) -> Ranking:
    kept = np.sort(np.argpartition(-scores, min(CUTOFF, len(scores) - 1))[: CUTOFF + 1])
    found = (documents[at] for at in kept[np.argsort(-scores[kept], kind="stable")])
    return [each for each in found if each[0] != left_out][:CUTOFF]


def ndcg_and_recall(ranking: Ranking, gains: Mapping[str, float]) -> tuple[float, float]:
    found, ideal = np.array([gains.get(name, 0) for name, _ in ranking]), sorted(gains.values(), reverse=True)[:CUTOFF]
    return found @ _DISCOUNTS[: len(found)] / (ideal @ _DISCOUNTS[: len(ideal)]), np.count_nonzero(found) / len(gains)


def _ranked(queries: Sequence[QuerySample], error: str, errors: np.ndarray, *sides: list[Ranking]) -> Accumulators:
    """`sides` are the rankings by the float model, by the quantized one, and for an embedder, on the float index."""
    rows: list[RowStatistics] = []
    changed = []
    for sample, change, *rankings in zip(queries, errors, *sides, strict=True):
        before, *others = (ndcg_and_recall(each, sample.gains) for each in rankings)
        rows.append(
            {
                score: ((first, 1), (second, 1))
                for scores, after in zip(((NDCG, RECALL), _WITH_FLOAT_INDEX), others, strict=False)
                for score, first, second in zip(scores, before, after, strict=True)
            }
        )
        words = {
            side: f"nDCG {ndcg:.2f}; first: {ranking[0][1]}"
            for side, (ndcg, _), ranking in zip(("float", "quantized"), (before, others[0]), rankings, strict=False)
        }
        changed.append(examples.entry(sample, change, words))
    kept, counts = np.array([(len({*a} & {*b}), len(a)) for a, b in zip(*sides[:2], strict=True)]).T
    scored, lost = score_rows(queries, rows)
    return scored | {
        error: Mean.of(errors),
        "top10_overlap": Mean.of(kept, counts),
        "spread": Distribution.of(errors),
        "changed": TopK(changed),
        "units": UnitErrors.of(queries, lost | {error: (errors, 1), "top10_overlap": (counts - kept, counts)}),
    }
