"""Both models' accuracy on labelled data, and the answers that flipped between them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quantkit.base.errors import brief, warn
from quantkit.base.words import percent
from quantkit.data.samples import Label
from quantkit.evaluation.accumulators import Accumulators, Counts, Mean
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import CHANCE, GAIN, MISTAKE_RATE, Metric
from quantkit.evaluation.tasks.base import Scores
from quantkit.evaluation.unit_errors import ErrorsByMetric

ACCURACY_METRICS = {
    "accuracy_delta": Metric("the change in accuracy", GAIN, percent=True, worst=-1, unchanged=0),
    "flips": Metric("answers that went from right to wrong, or back", MISTAKE_RATE, percent=True, worst=1),
}
ACCURACY_FIGURES = {"accuracy": Metric("how often the prediction is the label", GAIN, percent=True, worst=CHANCE)}
_MIN_ROWS = 6  # needed to suspect that the labels are in the wrong order
_NEAR_CHANCE = 0.15  # as a fraction of the range from chance to 100%


def accuracy_accumulators(labels: Sequence[Label], expected: Sequence[Label], actual: Sequence[Label]) -> Accumulators:
    rows = [row for row in zip(labels, expected, actual, strict=True) if row[0] is not None]
    if not rows:
        return {}
    before, after = np.array([[label == first, label == second] for label, first, second in rows], np.int64).T
    return {
        "float_correct": Mean.of(before),
        "quantized_correct": Mean.of(after),
        "accuracy_delta": Mean.of(after - before),
        "flips": Mean.of(after != before),
        "confusion": Counts(Counter(row[:2] for row in rows if isinstance(row[0], int))),
    }


def accuracy_errors(labels: Sequence[Label], expected: Sequence[Label], actual: Sequence[Label]) -> ErrorsByMetric:
    rows = zip(labels, expected, actual, strict=True)
    lost = np.array([int(label == first) - int(label == second) for label, first, second in rows])
    labelled = [int(label is not None) for label in labels]
    return {"accuracy_delta": (lost, labelled), "flips": (np.abs(lost), labelled)}


def with_accuracy(scores: Scores, accumulated: Accumulators, name: Callable[[int], str] | None = None) -> Scores:
    """Add the accuracy metrics to `scores`, if the data had labels. `name` names a class, where there are any."""
    if "flips" not in accumulated:
        return scores
    before, after = accumulated["float_correct"].value, accumulated["quantized_correct"].value
    delta, flips = accumulated["accuracy_delta"].difference(), accumulated["flips"].proportion()
    if math.isnan(scores.metrics["kl"].value):  # The argmax of logits that overflowed is meaningless.
        before, after, delta, flips = math.nan, math.nan, Estimate(math.nan), Estimate(math.nan)
    elif name:
        _check_label_order(accumulated["confusion"].counts, name)
    gained = round((accumulated["flips"].total + accumulated["accuracy_delta"].total) / 2)
    lost = round(accumulated["flips"].total) - gained
    change = (
        f"goes from {percent(before, 2)} to {percent(after, 2)}" if lost != gained else f"stays at {percent(before, 2)}"
    )
    detail = f" ({lost:,} turned wrong and {gained:,} right)" if lost or gained else ""
    significance = f", {delta.significance(0)}" if lost != gained else ""
    return replace(
        scores,
        original=scores.original | {"accuracy": before},
        quantized=scores.quantized | {"accuracy": after},
        metrics=scores.metrics | {"accuracy_delta": delta, "flips": flips},
        sentence=f"{scores.sentence}, and its accuracy {change}{detail}{significance}",
    )


def _check_label_order(confusion: Counter[tuple[int, int]], name: Callable[[int], str]) -> None:
    """Warn if the float model's confusion matrix suggests that the labels are in another order than its classes."""
    rows = confusion.total()
    if rows < _MIN_ROWS:
        return
    labels: Counter[int] = Counter()
    classes: Counter[int] = Counter()
    for (label, predicted), count in confusion.items():
        labels[label] += count
        classes[predicted] += count
    accuracy = sum(confusion[label, label] for label in labels) / rows
    # With one label in the data, the model's own frequencies would make any accuracy equal to chance.
    chance = min(sum(count * classes[label] for label, count in labels.items()) / rows**2, 1 / max(len(labels), 2))
    confused = (
        (label, predicted)
        for (label, predicted), count in confusion.most_common()
        if label != predicted and count >= _MIN_ROWS and count > 0.7 * labels[label]
    )
    mistaken = [(label, other) for label, other in confused if confusion[other, other] < 0.3 * max(labels[other], 1)]
    example = "".join(f" Most rows labelled {brief(name(a))} are taken for {brief(name(b))}." for a, b in mistaken[:1])
    advice = "The labels may be in another order than the model's: map them with --labels LABEL=CLASS."
    if accuracy <= chance + _NEAR_CHANCE * (1 - chance):
        warn(f"The float model's accuracy of {accuracy:.1%} is near chance ({chance:.1%}) or below.{example} {advice}")
    elif len(mistaken) > 1:
        warn(f"The float model's accuracy is only {accuracy:.1%}.{example} {advice}")
