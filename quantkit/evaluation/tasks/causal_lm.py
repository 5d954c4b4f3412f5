"""Next-token prediction: perplexity, KL and agreement."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.backends import Backend
from quantkit.backends.protocol import LogitComparison
from quantkit.data import Sample, Tokenizer, load_tokenizer
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import Largest, Tally
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.logits import agreement_metrics, agreement_tally, compare_rows, kl_spread, unit_means

_SHOWN_BEFORE, _SHOWN_AFTER = 24, 8


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


def _target_positions(sample: Sample) -> np.ndarray:
    positions = np.arange(1, len(sample.inputs["input_ids"]))
    return positions if sample.scored is None else positions[sample.scored[1:]]


class CausalLM(Task):
    metrics = ("kl", "kl_p99", "top1_agreement", "perplexity_ratio")
    figures = ("perplexity",)

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Tally:
        windows = [sample.inputs["input_ids"] for sample in samples]
        positions = [_target_positions(sample) for sample in samples]
        starts = np.cumsum([0, *map(len, windows[:-1])])
        targets = np.concatenate([start + places for start, places in zip(starts, positions, strict=True)])
        if not targets.size:
            return {}
        classes = self.traits.vocabulary or 1
        compared = compare_rows(ops, expected, actual, targets - 1, np.concatenate(windows)[targets], classes)
        scored = [(ids, places) for ids, places in zip(windows, positions, strict=True) if places.size]
        counts = np.array([len(places) for _, places in scored])
        parts = zip(*(np.split(column, np.cumsum(counts)[:-1]) for column in compared), strict=True)
        return agreement_tally(compared, counts) | {
            "float_loss": unit_means(compared.expected_loss, counts),
            "quantized_loss": unit_means(compared.actual_loss, counts),
            "loss_change": unit_means(compared.actual_loss - compared.expected_loss, counts),
            "changed": Largest(
                [_worst(*unit, LogitComparison(*part)) for unit, part in zip(scored, parts, strict=True)]
            ),
        }

    def summarize(self, tally: Tally) -> Scores:
        before, after = _exp(tally["float_loss"].value), _exp(tally["quantized_loss"].value)
        ratio = tally["loss_change"].estimate(signed=True).map(_exp)
        metrics = agreement_metrics(tally) | {"perplexity_ratio": ratio}
        tokenizer = load_tokenizer(self.folder)
        return Scores(
            samples=tally["kl"].items,
            original={"perplexity": before},
            quantized={"perplexity": after},
            metrics=metrics,
            sentence=f"picks the float model's next token {metrics['top1_agreement'].value:.1%} of the time, and "
            + _perplexity_clause(ratio),
            spread=kl_spread(tally),
            changed=[_in_words(entry, tokenizer) for entry in tally["changed"].entries],
        )


def _perplexity_clause(ratio: Estimate) -> str:
    clause = f"its perplexity is {abs(ratio.value - 1):.2%} {'higher' if ratio.value >= 1 else 'lower'}"
    if ratio.low is None or ratio.high is None or not ratio.reliable:
        return f"{clause}, on too little data to tell that from noise"
    return f"{clause}, which is {'within' if ratio.low <= 1 <= ratio.high else 'beyond'} this sample's noise"


def _worst(ids: np.ndarray, positions: np.ndarray, compared: LogitComparison) -> dict[str, Any]:
    """The passage around a window's most changed prediction, still as ids."""
    worst = int(compared.kl.argmax())
    changes = np.zeros(len(ids))
    changes[positions] = compared.kl
    span = slice(max(positions[worst] - _SHOWN_BEFORE, 0), positions[worst] + _SHOWN_AFTER + 1)
    tops = [int(compared.expected_top[worst]), int(compared.actual_top[worst])]
    return {
        "change": float(compared.kl[worst]),
        "ids": ids[span].tolist(),
        "each": changes[span].tolist(),
        "tops": tops,
    }


def _in_words(entry: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    pieces = tokenizer.pieces(entry["ids"])
    expected, actual = (tokenizer.decode([top], special_tokens=True) for top in entry["tops"])
    tokens = [[piece, change] for piece, change in zip(pieces, entry["each"], strict=True)]
    return {
        "change": entry["change"],
        "input": "".join(pieces),
        "float": expected,
        "quantized": actual,
        "tokens": tokens,
    }
