"""Object detection with a fixed set of queries, as in DETR: whether the float model's detections are still found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.architectures import Traits
from quantkit.backends import Backend
from quantkit.base.words import percent
from quantkit.data import Inputs, Sample
from quantkit.evaluation.accumulators import Accumulators, Mean
from quantkit.evaluation.metrics import AGREEMENT, CHANCE, Metric
from quantkit.evaluation.tasks.base import Outputs, Scores
from quantkit.evaluation.tasks.logits import softmax
from quantkit.evaluation.tasks.tensors import Tensors

MIN_SCORE, MIN_IOU = 0.5, 0.5

Detections = tuple[np.ndarray, np.ndarray, np.ndarray]  # scores, classes and boxes, the most confident first


class ObjectDetection(Tensors):
    name = output_kind = "object-detection"
    metrics = {name: each for name, each in Tensors.metrics.items() if name != "element_agreement"} | {
        "detection_agreement": Metric("the F1 of one model's detections against the other's", AGREEMENT, True, CHANCE)
    }

    @classmethod
    def accepts(cls, traits: Traits) -> bool:
        return super().accepts(traits) and len(traits.outputs) == 2

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        accumulated, counts = super().score(ops, samples, expected, actual), []
        for logits, boxes in zip(*self.by_sample(ops, samples, expected, actual).values(), strict=True):
            before, after = map(self._detections, logits, boxes)
            if total := len(before[0]) + len(after[0]):
                counts.append((2 * matched_count(before, after), total))
        return accumulated | ({"detections": Mean.of(*np.array(counts).T)} if counts else {})

    def summarize(self, accumulated: Accumulators) -> Scores:
        scores = super().summarize(accumulated)
        if "detections" not in accumulated:
            return replace(scores, sentence=f"{scores.sentence}, and neither model detects an object")
        agreement = accumulated["detections"].proportion()
        sentence = f"{scores.sentence}, and {percent(agreement.value)} of the detections match"
        return replace(scores, metrics=scores.metrics | {"detection_agreement": agreement}, sentence=sentence)

    def predict(self, inputs: Inputs, output: Any) -> dict[str, Any]:
        found = [
            {"label": self.label_name(index), "probability": score, "box": box}
            for score, index, box in zip(*(each.tolist() for each in self._detections(*output.values())), strict=True)
        ]
        lines = (f"{percent(each['probability']):>6} {each['label']} at {np.round(each['box'], 3)}" for each in found)
        return {"text": "\n".join(lines) or "No object.", "detections": found}

    def _detections(self, logits: np.ndarray, boxes: np.ndarray) -> Detections:
        """A model with one more logit than labels has a class for "no object". The others use a sigmoid."""
        logits = logits.reshape(-1, logits.shape[-1])
        with np.errstate(all="ignore"):
            has_background = logits.shape[1] == len(self.traits.labels) + 1
            probabilities = softmax(logits)[:, :-1] if has_background else 1 / (1 + np.exp(-logits))
        scores = probabilities.max(axis=1)
        kept = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > MIN_SCORE)]
        return scores[kept], probabilities.argmax(axis=1)[kept], boxes.reshape(-1, 4)[kept]


def matched_count(expected: Detections, actual: Detections) -> int:
    """Match each of `actual` in turn to the free detection of its class that it overlaps most, as COCO does."""
    overlaps = np.where(actual[1][:, None] == expected[1], box_iou(actual[2], expected[2]), 0)
    count = 0
    for row in overlaps if overlaps.size else ():
        if row.max() >= MIN_IOU:
            overlaps[:, row.argmax()] = 0
            count += 1
    return count


def box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The intersection over union of each pair of boxes, given as centre x, centre y, width and height."""
    low = np.maximum((a[:, :2] - a[:, 2:] / 2)[:, None], b[:, :2] - b[:, 2:] / 2)
    high = np.minimum((a[:, :2] + a[:, 2:] / 2)[:, None], b[:, :2] + b[:, 2:] / 2)
    shared = np.maximum(high - low, 0).prod(axis=2)
    return np.asarray(shared / np.maximum(a[:, 2:].prod(axis=1)[:, None] + b[:, 2:].prod(axis=1) - shared, 1e-30))
