"""Zero-shot classification: each model compares its embedding of an image with its own embedding of each class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.backends import Backend
from quantkit.data import Inputs, Sample, collate
from quantkit.data.zero_shot import TextInputs
from quantkit.evaluation.accumulators import Accumulators
from quantkit.evaluation.runners import Runner
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.classification import ImageClassification
from quantkit.evaluation.tasks.embeddings import Embeddings

_PROMPTS_TOGETHER = 32


@dataclass
class _Classes:
    names: tuple[str, ...]

    def merge(self, later: _Classes) -> None:
        """All samples have the same."""


class ZeroShot(Task):
    name = output_kind = "zero-shot-image-classification"
    metrics, figures = ImageClassification.metrics, ImageClassification.figures
    option_names = ("metric",)

    def classifier(self, classes: tuple[str, ...], sigmoid: bool = False) -> ImageClassification:
        return ImageClassification(replace(self.traits, labels=classes, multi_label=sigmoid), self.folder, self.options)

    def inputs(self, samples: Sequence[Sample]) -> list[Inputs]:
        return super().inputs([replace(sample, second=None) for sample in samples])

    @cached_property
    def _class_embeddings(self) -> dict[Runner, np.ndarray]:
        return {}

    def _embedded(self, ops: Backend, runner: Runner, classes: tuple[str, ...]) -> np.ndarray:
        if runner not in self._class_embeddings:
            prompts, starts = (
                list(map(TextInputs(self.folder, self.traits).of_class, classes)),
                range(0, len(classes), _PROMPTS_TOGETHER),
            )
            batches = [collate(prompts[start : start + _PROMPTS_TOGETHER]) for start in starts]
            outputs = Outputs(runner.outputs(ops, batches, lambda fraction: None), runner)
            self._class_embeddings[runner] = outputs.rows(ops, len(classes))
        return self._class_embeddings[runner]

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        classes, similarity = samples[0].classes, self.traits.similarity
        assert similarity is not None
        sides = []
        for side in (expected, actual):
            logits = similarity.logits(side.rows(ops, len(samples)), self._embedded(ops, side.runner, classes))
            sides.append(replace(side, tensors=[ops.upload(logits)]))
        images = [replace(sample, second=None) for sample in samples]
        return self.classifier(classes).score(ops, images, *sides) | {"classes": _Classes(classes)}

    def summarize(self, accumulated: Accumulators) -> Scores:
        return self.classifier(accumulated["classes"].names).summarize(accumulated)

    def predict(self, inputs: Inputs, output: np.ndarray) -> dict[str, Any]:
        """With no classes to choose from, the embedding."""
        return Embeddings(self.traits, self.folder).predict(inputs, output)
