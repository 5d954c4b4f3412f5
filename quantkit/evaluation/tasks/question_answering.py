"""Extractive question answering: where the answer starts and ends, and with references, SQuAD's exact match and F1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.backends import Backend
from quantkit.base.errors import InputError
from quantkit.base.words import percent
from quantkit.data import DataOptions, Inputs, Sample, Samples, Tokenizer, load_tokenizer
from quantkit.data.preprocess.sentences import context_mask
from quantkit.data.tasks.question_answering import ContextSample, open_questions
from quantkit.evaluation.accumulators import Accumulators, Mean, TopK
from quantkit.evaluation.paired_scores import RowStatistics, figures_of, metrics_of, score_rows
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
from quantkit.evaluation.tasks.scoring import ANSWER_AGREEMENT, EXACT_MATCH, WORD_F1, squad_words, with_scores, word_f1
from quantkit.evaluation.unit_errors import UnitErrors
from quantkit.execution import merge_into

_MAX_ANSWER_TOKENS = 30  # as in BERT's own SQuAD code


class QuestionAnswering(Task):
    """Each row has two predictions over its context's tokens: the start and the end."""

    name = output_kind = "question-answering"
    option_names = ("metric",)
    metrics = LOGIT_METRICS | ANSWER_AGREEMENT | metrics_of(WORD_F1, EXACT_MATCH)
    figures = figures_of(WORD_F1, EXACT_MATCH)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def samples(self, options: DataOptions) -> Samples:
        if options.data is None or options.is_arrays:
            return super().samples(options)
        return open_questions(self.folder, self.traits, options)

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        ends = np.cumsum([len(each["input_ids"]) for sample in samples for each in sample.all_inputs])
        sides = [iter(np.split(side.rows(ops, int(ends[-1])), ends[:-1])) for side in (expected, actual)]
        total: Accumulators = {}
        for sample in samples:
            merge_into(total, self._score_row(sample, *([next(side) for _ in sample.all_inputs] for side in sides)))
        return total

    def _score_row(self, sample: Sample, before: list[np.ndarray], after: list[np.ndarray]) -> Accumulators:
        """Each model has logits for each window of the context."""
        references = sample.answers if isinstance(sample, ContextSample) else None
        contexts, two = _context_rows(sample), np.array([2])
        joined = (
            np.concatenate([each[rows] for each, rows in zip(side, contexts, strict=True)]) for side in (before, after)
        )
        compared = compare_on_host(*(each.T for each in joined))
        first, second, change = self._answer(sample, before), self._answer(sample, after), compared.kl.mean()
        scored, errors = score_rows([sample], [_statistics(first, second, references) if references else {}])
        errors |= agreement_errors(compared, two) | {"answer_agreement": (int(first != second), 1)}
        words = {"float": first, "quantized": second, "label": references[0] if references else None}
        return {
            **agreement_accumulators(compared, two),
            **scored,
            **self.metric_rows([sample], [first], [second], [references and list(references)]),
            "same_answer": Mean.of([math.nan if math.isnan(change) else first == second]),
            "changed": TopK([examples.entry(sample, change, words)]),
            "units": UnitErrors.of([sample], errors),
        }

    def _answer(self, sample: Sample, logits: list[np.ndarray]) -> str:
        """The best span of any window, in the context's own characters. The first token stands for no answer."""
        contexts = _context_rows(sample)
        spans = [_best_span(each[rows]) for each, rows in zip(logits, contexts, strict=True)]
        span, score = spans[best := int(np.argmax([score for _, score in spans]))]
        if not isinstance(sample, ContextSample):
            return self._tokenizer.decode(sample.inputs["input_ids"][contexts[0]][span]).strip()
        if sample.may_abstain and min(each[0].sum() for each in logits) > score:
            return ""
        first = sample.windows[best].first
        return self._tokenizer.text_of_span(sample.context, first + span.start, first + span.stop)

    def summarize(self, accumulated: Accumulators) -> Scores:
        same = accumulated["same_answer"].proportion()
        scores = Scores(
            samples=accumulated["kl"].items,
            original={},
            quantized={},
            metrics=agreement_metrics(accumulated) | {"answer_agreement": same},
            sentence=f"gives the float model's answer {percent(same.value)} of the time",
            spread=kl_histogram(accumulated),
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
        )
        return with_scores(scores, accumulated, [WORD_F1, EXACT_MATCH])

    def predict(self, inputs: Inputs, output: np.ndarray) -> dict[str, Any]:
        ids, special = inputs["input_ids"], self._tokenizer.with_special_tokens([], [])[0]
        if not (context := context_mask(~np.isin(ids, special))).any():
            raise InputError("Give a question and its context: as a pair, or with a tab between them.")
        (span, _), (starts, ends) = _best_span(output[context]), softmax(output[context].T)
        probability = float(starts[span.start] * ends[span.stop - 1])
        return {"text": self._tokenizer.decode(ids[context][span]).strip(), "probability": probability}


def _context_rows(sample: Sample) -> list[Any]:
    if isinstance(sample, ContextSample):
        return [window.rows for window in sample.windows]
    return [... if sample.scored is None else sample.scored]


def _statistics(first: str, second: str, references: tuple[str, ...]) -> RowStatistics:
    wanted = list(map(squad_words, references))
    return {
        WORD_F1: ((word_f1(first, references), 1), (word_f1(second, references), 1)),
        EXACT_MATCH: ((squad_words(first) in wanted, 1), (squad_words(second) in wanted, 1)),
    }


def _best_span(logits: np.ndarray) -> tuple[slice, float]:
    """The span with the largest sum of a start's logit and an end's, from [tokens, 2] logits; and that sum."""
    ends = np.pad(logits[:, 1], (0, _MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
    with np.errstate(all="ignore"):
        sums = logits[:, :1] + np.lib.stride_tricks.sliding_window_view(ends, _MAX_ANSWER_TOKENS)
    start, extra = divmod(int(sums.argmax()), _MAX_ANSWER_TOKENS)
    return slice(start, min(start + extra + 1, len(logits))), float(sums.max())
