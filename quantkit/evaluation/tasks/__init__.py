"""The registry of tasks. A new task is one file in this folder and one entry in `TASKS`."""

from __future__ import annotations

from pathlib import Path

from quantkit.architectures import Traits
from quantkit.base.errors import InputError, check_choice
from quantkit.evaluation.metrics import SIZE_FIGURES, SIZE_METRICS, WEIGHT_METRICS, Metric
from quantkit.evaluation.routing import ROUTING_METRICS
from quantkit.evaluation.tasks.base import Task
from quantkit.evaluation.tasks.causal_lm import CausalLM, Seq2SeqLM
from quantkit.evaluation.tasks.classification import ArrayClassification, ImageClassification, TextClassification
from quantkit.evaluation.tasks.detection import ObjectDetection
from quantkit.evaluation.tasks.embeddings import Embeddings
from quantkit.evaluation.tasks.masked_lm import MaskedLM
from quantkit.evaluation.tasks.question_answering import QuestionAnswering
from quantkit.evaluation.tasks.speech import Speech, SpeechSeq2Seq
from quantkit.evaluation.tasks.tensors import Tensors
from quantkit.evaluation.tasks.token_classification import TokenClassification
from quantkit.evaluation.tasks.zero_shot import ZeroShot

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        CausalLM,
        Seq2SeqLM,
        MaskedLM,
        TokenClassification,
        QuestionAnswering,
        TextClassification,
        Embeddings,
        ImageClassification,
        ZeroShot,
        Speech,
        SpeechSeq2Seq,
        ObjectDetection,
        Tensors,
        ArrayClassification,
    )
}


def task_for(traits: Traits, folder: Path, name: str | None = None) -> Task:
    """The task called `name`, or by default the model's own, for the model whose tokenizer is in `folder`."""
    name = traits.task if name is None else name
    check_choice("--task", name, tuple(TASKS))
    if not TASKS[name].accepts(traits):
        fitting = ", ".join(other for other, task in TASKS.items() if task.accepts(traits))
        raise InputError(f"--task {name} does not fit this {traits.task} model. The tasks that fit it are: {fitting}.")
    return TASKS[name](traits, folder)


def known_metrics() -> dict[str, Metric]:
    """Every task's metrics and per-model figures. A name has the same definition in each task that reports it."""
    of_tasks = {name: metric for task in TASKS.values() for name, metric in (task.metrics | task.figures).items()}
    return of_tasks | ROUTING_METRICS | WEIGHT_METRICS | SIZE_METRICS | SIZE_FIGURES
