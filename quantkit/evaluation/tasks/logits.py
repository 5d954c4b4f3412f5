"""KL divergence and top-1 agreement between two models' logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quantkit.backends import Backend
from quantkit.backends.protocol import LogitComparison
from quantkit.backends.reference.floats import compare_logits
from quantkit.evaluation.accumulators import Accumulators, Distribution, Mean
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import AGREEMENT, CHANCE, ERROR, Metric
from quantkit.evaluation.runners import tile_count
from quantkit.evaluation.tasks.base import Outputs
from quantkit.evaluation.unit_errors import ErrorsByMetric

LOGIT_METRICS = {
    "kl": Metric("the KL divergence from the float model's predictions, in nats", ERROR, skewed=True),
    "kl_p99": Metric("the KL that 1 prediction in 100 exceeds", ERROR),
    "top1_agreement": Metric("how often the top prediction is the same", AGREEMENT, percent=True, worst=CHANCE),
}


def compare_rows(
    ops: Backend, expected: Outputs, actual: Outputs, rows: np.ndarray, targets: np.ndarray, classes: int
) -> LogitComparison:
    """Compare both models' logits at `rows` of a batch of tokens, a tile at a time to bound the memory."""
    tiles = tile_count(ops, len(rows), classes)
    results = []
    for tile, tile_targets in zip(np.array_split(rows, tiles), np.array_split(targets, tiles), strict=True):
        index = ops.upload(tile)
        p, q = (side.runner.logits(ops, ops.take_rows(side.tensors[0], index)) for side in (expected, actual))
        results.append(ops.compare_logits(p, q, ops.upload(tile_targets)))
        del p, q
    return LogitComparison(*map(np.concatenate, zip(*results, strict=True)))


def unit_totals(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's total and count. `counts` is the number of consecutive values in each unit, at least 1."""
    return np.add.reduceat(values.astype(np.float64), np.cumsum(counts) - counts), counts


def mean_over_units(values: np.ndarray, counts: np.ndarray) -> Mean:
    return Mean.of(*unit_totals(values, counts))


def agreement_errors(compared: LogitComparison, counts: np.ndarray) -> ErrorsByMetric:
    differs = compared.expected_top != compared.actual_top
    return {"kl": unit_totals(compared.kl, counts), "top1_agreement": unit_totals(differs, counts)}


def agreement_accumulators(compared: LogitComparison, counts: np.ndarray) -> Accumulators:
    same = np.where(np.isnan(compared.kl), np.nan, compared.expected_top == compared.actual_top)
    return {
        "kl": mean_over_units(compared.kl, counts),
        "spread": Distribution.of(np.split(compared.kl, np.cumsum(counts)[:-1])),
        "top1_agreement": mean_over_units(same, counts),
    }


def agreement_metrics(accumulated: Accumulators) -> dict[str, Estimate]:
    return {
        "kl": accumulated["kl"].estimate(),
        "kl_p99": accumulated["spread"].quantile(0.99),
        "top1_agreement": accumulated["top1_agreement"].proportion(),
    }


def kl_histogram(accumulated: Accumulators) -> dict[str, Any]:
    return {"metric": "kl", **accumulated["spread"].histogram()}


def softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def compare_on_host(expected: np.ndarray, actual: np.ndarray) -> LogitComparison:
    """Compare small [rows, classes] arrays in float64, which a confident classifier's tiny KL needs."""
    with np.errstate(all="ignore"):
        return compare_logits(expected.astype(np.float64), actual.astype(np.float64), np.zeros(len(expected), int))


def compare_ragged(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> LogitComparison:
    """The same, for rows that differ in their number of classes."""
    rows = [compare_on_host(before[None], after[None]) for before, after in zip(expected, actual, strict=True)]
    return LogitComparison(*map(np.concatenate, zip(*rows, strict=True)))


def top_classes(probabilities: np.ndarray, name: Callable[[int], str], count: int = 5) -> list[dict[str, Any]]:
    order = np.argsort(-probabilities, kind="stable")[:count].tolist()
    return [{"label": name(index), "index": index, "probability": float(probabilities[index])} for index in order]
