"""The base class of tasks that score one prediction per token."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from quantkit.backends import Backend
from quantkit.backends.protocol import LogitComparison
from quantkit.base.words import percent
from quantkit.data import Sample, Tokenizer, load_tokenizer
from quantkit.data.preprocess.tokenizer import has_tokenizer
from quantkit.evaluation.accumulators import Accumulators, TopK
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.logits import (
    LOGIT_METRICS,
    agreement_accumulators,
    agreement_errors,
    agreement_metrics,
    compare_rows,
    kl_histogram,
)
from quantkit.evaluation.unit_errors import ErrorsByMetric, UnitErrors

_CONTEXT_BEFORE, _CONTEXT_AFTER = 24, 8  # tokens quoted around the most changed one


class TokenTask(Task):
    metrics = LOGIT_METRICS
    predicts: ClassVar[str]  # what the model predicts, in words for the summary
    label_shift: ClassVar[int] = 0  # 1 if the logits at each position predict the next token
    tokens_input: ClassVar[str] = "input_ids"  # the input that has a row of logits for each of its tokens

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        texts = [sample.inputs[self.tokens_input] for sample in samples]
        positions = [self.positions(sample) for sample in samples]
        starts = np.cumsum([0, *map(len, texts[:-1])])
        rows = np.concatenate([start + each for start, each in zip(starts, positions, strict=True)])
        if not rows.size:
            return {}
        targets = np.concatenate(texts)[rows] if self.label_shift else np.zeros_like(rows)
        classes = len(self.traits.labels) or self.traits.vocabulary or 1
        compared = compare_rows(ops, expected, actual, rows - self.label_shift, targets, classes)
        scored = [(ids, each) for ids, each in zip(texts, positions, strict=True) if each.size]
        counts = np.array([len(each) for _, each in scored])
        ends = np.cumsum(counts)[:-1]
        parts = [LogitComparison(*part) for part in zip(*(np.split(column, ends) for column in compared), strict=True)]
        worst = TopK(
            [
                _worst_passage(*unit, part) | {"row": own[part.kl.argmax()]}
                for unit, part, own in zip(scored, parts, np.split(rows - self.label_shift, ends), strict=True)
            ]
        )
        index = ops.upload(np.array([entry.pop("row") for entry in worst.entries]))
        logits = (
            ops.download(side.runner.logits(ops, ops.take_rows(side.tensors[0], index))) for side in (expected, actual)
        )
        for entry, before, after in zip(worst.entries, *logits, strict=True):
            entry |= examples.candidates(before, after, str)  # The ids are decoded later, for the entries that stay.
        units = [sample for sample, each in zip(samples, positions, strict=True) if each.size]
        labelled, errors = self.score_labels(units, parts)
        errors |= self.errors(compared, counts)
        return (
            self.accumulators(compared, counts) | labelled | {"changed": worst, "units": UnitErrors.of(units, errors)}
        )

    def score_labels(
        self, samples: Sequence[Sample], compared: Sequence[LogitComparison]
    ) -> tuple[Accumulators, ErrorsByMetric]:
        """For a task whose samples have labels: what they add, from the comparison of each one's scored tokens."""
        return {}, {}

    def errors(self, compared: LogitComparison, counts: np.ndarray) -> ErrorsByMetric:
        return agreement_errors(compared, counts)

    def accumulators(self, compared: LogitComparison, counts: np.ndarray) -> Accumulators:
        return agreement_accumulators(compared, counts)

    def summarize(self, accumulated: Accumulators) -> Scores:
        metrics, worst = agreement_metrics(accumulated), accumulated["changed"].entries
        if not has_tokenizer(self.folder):  # Token ids from an .npz file can be scored without one, but not quoted.
            worst = []
        return Scores(
            samples=accumulated["kl"].items,
            original={},
            quantized={},
            metrics=metrics,
            sentence=f"picks the float model's {self.predicts} {percent(metrics['top1_agreement'].value)} of the time",
            spread=kl_histogram(accumulated),
            changed=[self._decode_example(entry) for entry in worst],
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def class_name(self, index: int) -> str:
        return self.tokenizer.decode([index], special_tokens=True)

    def positions(self, sample: Sample) -> np.ndarray:
        positions = np.arange(self.label_shift, len(sample.inputs[self.tokens_input]))
        return positions if sample.scored is None else positions[sample.scored[self.label_shift :]]

    def _decode_example(self, entry: dict[str, Any]) -> dict[str, Any]:
        tokens = self.tokenizer.token_texts(entry["ids"])
        expected, actual = map(self.class_name, entry["top1"])
        return {
            "change": entry["change"],
            "kind": "text",
            "input": "".join(tokens),
            "float": expected,
            "quantized": actual,
            "candidates": [[self.class_name(int(index)), *both] for index, *both in entry["candidates"]],
            "tokens": [[token, change] for token, change in zip(tokens, entry["token_kl"], strict=True)],
        }


def _worst_passage(ids: np.ndarray, positions: np.ndarray, compared: LogitComparison) -> dict[str, Any]:
    """The token ids around the prediction with the largest KL in one text."""
    worst = int(compared.kl.argmax())
    changes = np.zeros(len(ids))
    changes[positions] = compared.kl
    span = slice(max(positions[worst] - _CONTEXT_BEFORE, 0), positions[worst] + _CONTEXT_AFTER + 1)
    return {
        "change": float(compared.kl[worst]),
        "ids": ids[span].tolist(),
        "token_kl": changes[span].tolist(),
        "top1": [int(compared.expected_top[worst]), int(compared.actual_top[worst])],
    }
