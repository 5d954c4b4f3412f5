"""One file for each kind of model output, and which serves which task."""

from __future__ import annotations

from pathlib import Path

from quantkit.architectures import Traits
from quantkit.evaluation.tasks.base import Task
from quantkit.evaluation.tasks.causal_lm import CausalLM
from quantkit.evaluation.tasks.classification import Classification
from quantkit.evaluation.tasks.embeddings import Embeddings
from quantkit.evaluation.tasks.masked_lm import MaskedLM
from quantkit.evaluation.tasks.speech import Speech
from quantkit.evaluation.tasks.tensors import Tensors
from quantkit.evaluation.tasks.token_classification import TokenClassification

TASKS: dict[str, type[Task]] = {
    "causal-lm": CausalLM,
    "masked-lm": MaskedLM,
    "token-classification": TokenClassification,
    "text-classification": Classification,
    "embeddings": Embeddings,
    "image-classification": Classification,
    "speech-ctc": Speech,
    "tensors": Tensors,
}


def task_for(traits: Traits, folder: Path) -> Task:
    return TASKS[traits.task](traits, folder)
