"""Task heads: the pooling and classifier layers that follow a transformer's hidden states."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from quantkit import nn
from quantkit.architectures.base import Batch, UnknownArchitectureError
from quantkit.architectures.config import Config
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.base.errors import InputError, brief, warn

ENCODER_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "masked-lm",
}


class TaskHead(nn.Module):
    """Concatenates each sequence's `poolings`, and applies `layers`. With no pooling, `layers` run on every token."""

    def __init__(self, poolings: Sequence[str], *layers: nn.Module) -> None:
        self.poolings, self.layers = tuple(poolings), nn.Sequential(*layers)

    def forward(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        if self.poolings:
            assert batch.sequences is not None
            pooled = [ops.pool_tokens(x, batch.sequences, mode) for mode in self.poolings]
            x = ops.concat(pooled) if len(pooled) > 1 else pooled[0]
        return self.layers.forward(ops, x)


def named_task(config: Config, tasks: Mapping[str, str]) -> str | None:
    """The task of the transformers class that the config names, by the end of that name. None if it names none."""
    classes = config.classes()
    for ending, task in tasks.items():
        # A class such as Qwen2ForRewardModel ends as a bare model does, but has a head.
        if any(name.endswith(ending) and not re.search("For[A-Z]", name.removesuffix(ending)) for name in classes):
            return task
    if classes:
        raise UnknownArchitectureError(f"quantkit does not run the head of {brief(classes[0])}")
    return None


def classifier(
    config: Config, weights: Weights, path: str, inputs: int, bias: bool = True
) -> tuple[nn.Linear, tuple[str, ...]]:
    """The layer that gives the logits, and its labels. Where the config names none, they are numbered."""
    labels = label_names(config)
    stored = weights.shape(f"{path}.weight")
    layer = weights.linear(path, len(labels) or (stored[0] if stored else 1), inputs, bias)
    if layer.outputs > 1 and config.get("problem_type") == "regression":
        warn(
            f"{config.where}: this model gives {layer.outputs} scores by regression, and they are taken for the logits "
            "of classes. So no figure shows a change that all of them share."
        )
    return layer, labels or tuple(f"LABEL_{index}" for index in range(layer.outputs))


def is_multi_label(config: Config) -> bool:
    return bool(config.get("problem_type") == "multi_label_classification")


def label_names(config: Config) -> tuple[str, ...]:
    key = "id2label" if config.get("id2label") else "label_names"  # the second is timm's
    names = config.get(key, ())
    if isinstance(names, list | tuple):
        return tuple(map(str, names))
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise InputError(f"{config.where}: {key!r} must name each class from 0 up, not {brief(names)}.")
    return tuple(str(names[str(index)]) for index in range(len(names)))
