"""Embeddings: cosine distance, nearest-neighbour overlap and, for pairs with scores, Spearman's correlation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from quantkit.backends import Backend
from quantkit.base.words import format_below_one, percent
from quantkit.data import Inputs, Sample
from quantkit.data.samples import fingerprint
from quantkit.evaluation.accumulators import Accumulators, Distribution, Mean, Reservoir, TopK
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import AGREEMENT, CHANCE, Metric
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.correlation import (
    SPEARMAN_FIGURES,
    SPEARMAN_METRICS,
    correlation_accumulators,
    with_correlation,
)
from quantkit.evaluation.tasks.logits import unit_totals
from quantkit.evaluation.tasks.vectors import (
    COSINE_DISTANCE,
    SQNR_DB,
    cosine_distances,
    noise_and_signal,
    normalize_rows,
    sqnr,
)
from quantkit.evaluation.unit_errors import UnitErrors
from quantkit.execution import blas

KEPT_EMBEDDINGS = 1000
_NEIGHBOURS = 10
_PRINTED_VALUES = 6


class Embeddings(Task):
    name = "embeddings"
    capability = "embedding"
    metrics: ClassVar[dict[str, Metric]] = {
        "cosine_distance": COSINE_DISTANCE,
        "neighbour_overlap": Metric("nearest neighbours that are preserved", AGREEMENT, percent=True, worst=CHANCE),
        "sqnr_db": SQNR_DB,
        **SPEARMAN_METRICS,
    }
    figures = SPEARMAN_FIGURES
    option_names = ("metric",)

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        counts = np.array([1 + (sample.second is not None) for sample in samples])
        before, after = expected.rows(ops, counts.sum()), actual.rows(ops, counts.sum())
        starts, distances = np.cumsum(counts) - counts, cosine_distances(before, after)
        both = np.stack([normalize_rows(before), normalize_rows(after)], axis=1)
        keys = [fingerprint(inputs) for sample in samples for inputs in (sample.inputs, sample.second) if inputs]
        kept = [(key, pair.astype(np.float32)) for key, pair in zip(keys, both, strict=True)]
        similarities = (both[starts] * both[starts + counts - 1]).sum(axis=2)
        changes = np.maximum.reduceat(distances, starts)
        unit_distances = unit_totals(distances, counts)
        noise, signal = (np.add.reduceat(power, starts) for power in noise_and_signal(before, after))
        return correlation_accumulators(samples, *similarities.T) | {
            **self.metric_rows(samples, *(similarities.T if counts[0] == 2 else (before[starts], after[starts]))),
            "cosine_distance": Mean.of(*unit_distances),
            "units": UnitErrors.of(samples, {"cosine_distance": unit_distances, "sqnr_db": (noise, signal)}),
            "spread": Distribution.of(np.split(distances, starts[1:])),
            "noise_ratio": Mean.of(noise, signal),
            "embeddings": Reservoir(kept, KEPT_EMBEDDINGS, distinct=True),
            "changed": TopK([_example(*row) for row in zip(samples, changes, similarities, strict=True)]),
        }

    def summarize(self, accumulated: Accumulators) -> Scores:
        distance, kept = accumulated["cosine_distance"].estimate(), accumulated["embeddings"].values()
        metrics = {"cosine_distance": distance}
        sentence = f"has a mean cosine of {format_below_one(1 - distance.value, 5)} with the float model's embeddings"
        if len(kept) > 2:
            metrics["neighbour_overlap"] = neighbour_overlap(kept[:, 0], kept[:, 1])
            sentence += f", keeping {percent(metrics['neighbour_overlap'].value)} of their nearest neighbours"
        scores = Scores(
            samples=accumulated["cosine_distance"].units,
            original={},
            quantized={},
            metrics=metrics | {"sqnr_db": sqnr(accumulated["noise_ratio"])},
            sentence=sentence,
            spread={"metric": "cosine_distance", **accumulated["spread"].histogram()},
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
        )
        return with_correlation(scores, accumulated)

    def predict(self, inputs: Inputs, output: np.ndarray) -> dict[str, Any]:
        first = " ".join(f"{value:.4g}" for value in output.ravel()[:_PRINTED_VALUES])
        return {"text": f"{first} ... ({output.size:,} values; --json gives them all)", "embedding": output}


def neighbour_overlap(expected: np.ndarray, actual: np.ndarray) -> Estimate:
    """The fraction of each embedding's 10 nearest neighbours (fewer in a small set) that quantization preserves."""
    if not (np.isfinite(expected).all() and np.isfinite(actual).all()):
        return Estimate(math.nan)
    count = max(1, min(_NEIGHBOURS, len(expected) // 4))
    return Mean.of((_nearest(expected, count) & _nearest(actual, count)).sum(axis=1), count).proportion()


def _nearest(rows: np.ndarray, count: int) -> np.ndarray:
    """A boolean matrix that marks each row's `count` nearest neighbours."""
    similarities, nearest = blas.matmul(rows, rows.T), np.zeros((len(rows), len(rows)), bool)
    np.fill_diagonal(similarities, -np.inf)
    for marks, row in zip(nearest, similarities, strict=True):
        marks[np.argsort(-row, kind="stable")[:count]] = True
    return nearest


def _example(sample: Sample, change: float, similarities: np.ndarray) -> dict[str, Any]:
    if sample.second is None:
        return examples.entry(sample, change)
    before, after = (f"similarity {value:.4f}" for value in similarities)
    label = None if sample.label is None else f"{sample.label:g}"
    return examples.entry(sample, change, {"float": before, "quantized": after, "label": label})
