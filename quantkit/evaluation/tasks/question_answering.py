"""Extractive question answering: where the answer starts and ends, and whether both models pick one span."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.backends import Backend
from quantkit.base.errors import InputError
from quantkit.base.words import percent
from quantkit.data import Inputs, Sample, Tokenizer, load_tokenizer
from quantkit.data.preprocess.sentences import context_mask
from quantkit.evaluation.accumulators import Accumulators, Mean, TopK
from quantkit.evaluation.metrics import AGREEMENT, CHANCE, Metric
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.logits import (
    LOGIT_METRICS,
    agreement_accumulators,
    agreement_errors,
    agreement_metrics,
    compare_on_host,
    kl_histogram,
    softmax,
)
from quantkit.evaluation.unit_errors import UnitErrors
from quantkit.execution import merge_into

_MAX_ANSWER_TOKENS = 30  # as in BERT's own SQuAD code


class QuestionAnswering(Task):
    """Each row has two predictions over its context's tokens: the start and the end."""

    name = output_kind = "question-answering"
    metrics = LOGIT_METRICS | {
        "answer_agreement": Metric("how often the answer is the same", AGREEMENT, percent=True, worst=CHANCE)
    }

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        ends = np.cumsum([len(sample.inputs["input_ids"]) for sample in samples])
        sides = (np.split(side.rows(ops, int(ends[-1])), ends[:-1]) for side in (expected, actual))
        total: Accumulators = {}
        for sample, before, after in zip(samples, *sides, strict=True):
            merge_into(total, self._score_row(sample, before, after))
        return total

    def _score_row(self, sample: Sample, before: np.ndarray, after: np.ndarray) -> Accumulators:
        context, two = ... if sample.scored is None else sample.scored, np.array([2])
        compared, ids = compare_on_host(before[context].T, after[context].T), sample.inputs["input_ids"][context]
        first, second = (self._tokenizer.decode(ids[_best_span(logits[context])]).strip() for logits in (before, after))
        change = compared.kl.mean()
        return agreement_accumulators(compared, two) | {
            "same_answer": Mean.of([math.nan if math.isnan(change) else first == second]),
            "changed": TopK([examples.entry(sample, change, {"float": first, "quantized": second})]),
            "units": UnitErrors.of(
                [sample], agreement_errors(compared, two) | {"answer_agreement": (int(first != second), 1)}
            ),
        }

    def summarize(self, accumulated: Accumulators) -> Scores:
        same = accumulated["same_answer"].proportion()
        return Scores(
            samples=accumulated["kl"].items,
            original={},
            quantized={},
            metrics=agreement_metrics(accumulated) | {"answer_agreement": same},
            sentence=f"gives the float model's answer {percent(same.value)} of the time",
            spread=kl_histogram(accumulated),
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
        )

    def predict(self, inputs: Inputs, output: np.ndarray) -> dict[str, Any]:
        ids, special = inputs["input_ids"], self._tokenizer.with_special_tokens([], [])[0]
        if not (context := context_mask(~np.isin(ids, special))).any():
            raise InputError("Give a question and its context: as a pair, or with a tab between them.")
        span, (starts, ends) = _best_span(output[context]), softmax(output[context].T)
        probability = float(starts[span.start] * ends[span.stop - 1])
        return {"text": self._tokenizer.decode(ids[context][span]).strip(), "probability": probability}


def _best_span(logits: np.ndarray) -> slice:
    """The span with the largest sum of a start's logit and an end's, from [tokens, 2] logits."""
    ends = np.pad(logits[:, 1], (0, _MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
    with np.errstate(all="ignore"):
        sums = logits[:, :1] + np.lib.stride_tricks.sliding_window_view(ends, _MAX_ANSWER_TOKENS)
    start, extra = divmod(int(sums.argmax()), _MAX_ANSWER_TOKENS)
    return slice(start, min(start + extra + 1, len(logits)))
