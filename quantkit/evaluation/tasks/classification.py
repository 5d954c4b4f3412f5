"""Classification of a text, a pair of texts, an image or arrays. A single logit, as a reranker's, is also a score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.architectures import Traits
from quantkit.backends import Backend, on_backend, on_host
from quantkit.backends.protocol import LogitComparison
from quantkit.base.errors import InputError
from quantkit.base.words import percent
from quantkit.data import DataOptions, Inputs, Sample, Samples, open_samples
from quantkit.data.samples import Label
from quantkit.evaluation.accumulators import Accumulators, Count, TopK
from quantkit.evaluation.paired_scores import figures_of, metrics_of, score_rows
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.accuracy import (
    ACCURACY_FIGURES,
    ACCURACY_METRICS,
    accuracy_accumulators,
    accuracy_errors,
    with_accuracy,
)
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.correlation import (
    SPEARMAN_FIGURES,
    SPEARMAN_METRICS,
    correlation_accumulators,
    with_correlation,
)
from quantkit.evaluation.tasks.label_scores import LABEL_SCORES, label_statistics
from quantkit.evaluation.tasks.logits import (
    LOGIT_METRICS,
    agreement_accumulators,
    agreement_errors,
    agreement_metrics,
    compare_on_host,
    kl_histogram,
    softmax,
    top_classes,
)
from quantkit.evaluation.tasks.scoring import with_scores
from quantkit.evaluation.tasks.vectors import SQNR_DB, noise_and_signal, noise_ratio, sqnr
from quantkit.evaluation.unit_errors import UnitErrors


class Classification(Task):
    metrics = LOGIT_METRICS | ACCURACY_METRICS | {"sqnr_db": SQNR_DB} | SPEARMAN_METRICS | metrics_of(*LABEL_SCORES)
    figures = ACCURACY_FIGURES | SPEARMAN_FIGURES | figures_of(*LABEL_SCORES)
    option_names = ("metric",)

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        before, after = expected.rows(ops, len(samples)), actual.rows(ops, len(samples))
        compared, labels = self._compare(before, after), [sample.label for sample in samples]
        ones = np.ones(len(samples), np.int64)
        accumulated, errors = agreement_accumulators(compared, ones), agreement_errors(compared, ones)
        accumulated["changed"] = TopK(
            [self._example(*row) for row in zip(samples, compared.kl, before, after, strict=True)]
        )
        if before.shape[1] == 1:
            accumulated |= {
                "noise_ratio": noise_ratio(before, after),
                "non_binary_labels": Count(len(set(labels) - {0, 1, None})),
            }
            errors["sqnr_db"] = noise_and_signal(before, after)
            accumulated |= correlation_accumulators(samples, before[:, 0], after[:, 0])
            labels = [int(label == 1) if label in (0, 1) else None for label in labels]
        for sample in samples:
            if isinstance(sample.label, int) and sample.label >= max(before.shape[1], 2):
                raise InputError(
                    f"{sample.display}: label {sample.label} is past the model's {before.shape[1]} classes."
                )
        predictions = [[self._prediction(row) for row in rows] for rows in (before, after)]
        scored, lost = score_rows(samples, list(map(label_statistics, (each.label for each in samples), before, after)))
        accumulated["units"] = UnitErrors.of(samples, errors | lost | accuracy_errors(labels, *predictions))
        outputs = (before[:, 0], after[:, 0]) if before.shape[1] == 1 else (before, after)
        return accumulated | scored | accuracy_accumulators(labels, *predictions) | self.metric_rows(samples, *outputs)

    def summarize(self, accumulated: Accumulators) -> Scores:
        metrics = agreement_metrics(accumulated)
        agreement = f"{percent(metrics['top1_agreement'].value)} of the time"
        scores = Scores(
            samples=accumulated["kl"].items,
            original={},
            quantized={},
            metrics=metrics,
            sentence=f"picks the float model's {'classes' if self.traits.multi_label else 'class'} {agreement}",
            spread=kl_histogram(accumulated),
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
        )
        if "noise_ratio" not in accumulated:
            return with_scores(with_accuracy(scores, accumulated, self.label_name), accumulated, LABEL_SCORES)
        ratio = sqnr(accumulated["noise_ratio"])
        sentence = f"keeps the float model's scores to {ratio.value:.1f} dB"
        scores = replace(scores, metrics=metrics | {"sqnr_db": ratio}, sentence=sentence)
        scores = with_correlation(scores, accumulated)
        if accumulated["non_binary_labels"].value:  # Labels of 0 and 1 are for the logit's sign, not for its value.
            return with_scores(scores, accumulated, LABEL_SCORES)
        return with_accuracy(scores, accumulated, str)

    def predict(self, inputs: Inputs, output: np.ndarray) -> dict[str, Any]:
        if output.size == 1:
            return {"text": self._prediction_text(output.ravel()), "score": output.item()}
        classes = top_classes(self._probabilities(output), self.label_name)
        return {
            "text": "\n".join(f"{percent(each['probability']):>6} {each['label']}" for each in classes),
            "classes": classes,
        }

    def _uses_sigmoid(self, logits: np.ndarray) -> bool:
        """Whether each logit is an independent binary prediction, and not part of a softmax."""
        return self.traits.multi_label or logits.shape[-1] == 1

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(_binary_logits(logits))[:, 1] if self._uses_sigmoid(logits) else softmax(logits)

    def _compare(self, before: np.ndarray, after: np.ndarray) -> LogitComparison:
        if not self._uses_sigmoid(before):
            return compare_on_host(before, after)
        each = compare_on_host(_binary_logits(before), _binary_logits(after))
        differs = (each.expected_top != each.actual_top).reshape(before.shape).any(axis=1)
        kl = each.kl.reshape(before.shape).sum(axis=1)
        return each._replace(kl=kl, expected_top=np.zeros_like(differs), actual_top=differs)

    def _prediction(self, logits: np.ndarray) -> Label:
        if len(logits) == 1:
            return int(logits[0] > 0)
        return tuple(np.flatnonzero(logits > 0).tolist()) if self.traits.multi_label else int(logits.argmax())

    def _label_text(self, label: Label) -> str | None:
        if isinstance(label, tuple):
            return ", ".join(map(self.label_name, label)) or "none"
        return self.label_name(label) if isinstance(label, int) else None if label is None else f"{label:g}"

    def _prediction_text(self, logits: np.ndarray) -> str | None:
        if len(logits) == 1:
            return f"{logits[0]:.4g}"
        confidence = "" if self.traits.multi_label else f" {percent(softmax(logits).max())}"
        return f"{self._label_text(self._prediction(logits))}{confidence}"

    def _example(self, sample: Sample, change: float, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
        words = {"float": self._prediction_text(before), "quantized": self._prediction_text(after)}
        entry = examples.entry(sample, change, words | {"label": self._label_text(sample.label)})
        return entry | (
            examples.candidates(before, after, self.label_name, self._probabilities) if before[1:].size else {}
        )


class TextClassification(Classification):
    name = output_kind = "text-classification"


class ImageClassification(Classification):
    name = output_kind = "image-classification"


class ArrayClassification(Classification):
    """For a user's own model of arrays. Nothing in its graph says that its output is logits, so `--task` does."""

    name = "classification"

    @classmethod
    def accepts(cls, traits: Traits) -> bool:
        return traits.takes_raw_tensors and [each.batch_axis for each in traits.outputs] in ([], [0])

    def samples(self, options: DataOptions) -> Samples:
        return open_samples(self.folder, replace(self.traits, task=self.name), options)

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        if self.traits.outputs:
            expected, actual = (
                replace(side, tensors=[on_backend(ops, on_host(ops, logits)) for (logits,) in side.tensors])
                for side in (expected, actual)
            )
        if len(shape := (logits := expected.tensors[0]).shape) > 2 or logits.dtype.kind != "f":
            found = f"{logits.dtype} of shape {list(shape)}"
            raise InputError(f"--task classification needs logits, [samples, classes], and the model gives {found}.")
        if len(shape) == 2 and shape[1] > 1 and _are_probabilities(on_host(ops, logits)):
            raise InputError("--task classification needs logits, and the model gives probabilities. Drop its softmax.")
        return super().score(ops, samples, expected, actual)


def _are_probabilities(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=1), 1, atol=1e-5))


def _binary_logits(logits: np.ndarray) -> np.ndarray:
    """Two logits for each one, whose softmax equals its sigmoid."""
    return np.stack([np.zeros(logits.size), logits.ravel()], axis=1)
