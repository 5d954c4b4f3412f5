"""Multiple choice by log-likelihood, as lm-evaluation-harness scores it. KL is over the choices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from quantkit.backends import Backend
from quantkit.base.words import percent
from quantkit.data import DataOptions, Inputs, Sample, Samples
from quantkit.data.tasks.multiple_choice import ChoiceSample, open_multiple_choice
from quantkit.evaluation.accumulators import Accumulators, TopK
from quantkit.evaluation.language_runners import CONTEXT_LENGTHS, LikelihoodRunner
from quantkit.evaluation.paired_scores import RowStatistics, Score, figures_of, score_rows
from quantkit.evaluation.runners import Runner
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.accuracy import (
    ACCURACY_FIGURES,
    ACCURACY_METRICS,
    accuracy_accumulators,
    accuracy_errors,
    with_accuracy,
)
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.logits import (
    LOGIT_METRICS,
    agreement_accumulators,
    agreement_errors,
    agreement_metrics,
    compare_ragged,
    kl_histogram,
)
from quantkit.evaluation.tasks.scoring import with_scores
from quantkit.evaluation.unit_errors import UnitErrors

ACCURACY_NORM = Score.fraction(
    "accuracy_norm", "normalized accuracy", "accuracy, with each choice's log-likelihood divided by its characters"
)


class MultipleChoice(Task):
    name = "multiple-choice"
    capability = "log-likelihood"
    unit = "question"
    option_names = ("template", "shots", "shots_data", "chat", "system", "metric")
    is_single_pass = False
    metrics = LOGIT_METRICS | ACCURACY_METRICS | ACCURACY_NORM.metrics
    figures = ACCURACY_FIGURES | figures_of(ACCURACY_NORM)

    def samples(self, options: DataOptions) -> Samples:
        return open_multiple_choice(self.folder, self.traits, options, self.options)

    def runner(self, model: Runner) -> Runner:
        return LikelihoodRunner(model, self.traits)

    def requests(self, samples: Sequence[Sample]) -> list[Inputs]:
        lengths = (sample.shared for sample in samples for _ in sample.all_inputs)
        batches = self.inputs(samples)
        return [batch | {CONTEXT_LENGTHS: np.fromiter(lengths, int, len(batch["input_ids"]))} for batch in batches]

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        questions = cast(Sequence[ChoiceSample], samples)
        ends = np.cumsum([len(each.choices) for each in questions])[:-1]
        before, after = (
            np.split(np.concatenate([a for (a,) in side.tensors])[:, 0], ends) for side in (expected, actual)
        )
        compared, ones = compare_ragged(before, after), np.ones(len(samples), np.int64)
        answers = [sample.label for sample in samples], compared.expected_top.tolist(), compared.actual_top.tolist()
        normalized, errors = score_rows(samples, list(map(_normalized, questions, before, after)))
        return {
            **agreement_accumulators(compared, ones),
            **accuracy_accumulators(*answers),
            **normalized,
            **self.metric_rows(samples, before, after),
            "changed": TopK(list(map(_example, questions, compared.kl, before, after))),
            "units": UnitErrors.of(samples, agreement_errors(compared, ones) | accuracy_errors(*answers) | errors),
        }

    def summarize(self, accumulated: Accumulators) -> Scores:
        metrics = agreement_metrics(accumulated)
        scores = Scores(
            samples=accumulated["kl"].items,
            original={},
            quantized={},
            metrics=metrics,
            sentence=f"picks the float model's choice {percent(metrics['top1_agreement'].value)} of the time",
            spread=kl_histogram(accumulated),
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
        )
        return with_scores(with_accuracy(scores, accumulated), accumulated, [ACCURACY_NORM], described=0)


def _normalized(sample: ChoiceSample, before: np.ndarray, after: np.ndarray) -> RowStatistics:
    first, second = (((each / list(map(len, sample.choices))).argmax() == sample.label, 1) for each in (before, after))
    return {} if sample.label is None else {ACCURACY_NORM: (first, second)}


def _example(sample: ChoiceSample, change: float, before: np.ndarray, after: np.ndarray) -> dict[str, object]:
    first, second = (sample.choices[each.argmax()] for each in (before, after))
    label = sample.choices[sample.label] if isinstance(sample.label, int) else None
    entry = examples.entry(sample, change, {"float": first, "quantized": second, "label": label})
    return entry | examples.candidates(before, after, sample.choices.__getitem__)
