"""The registry of tasks. A new task is one file in this folder and one entry in `TASKS`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from quantkit.architectures import Traits
from quantkit.base.errors import InputError, check_choice
from quantkit.data.tasks.options import DEFAULT_TASK, TaskOptions, flag_of
from quantkit.evaluation.metrics import GAIN, MISTAKE_RATE, SIZE_FIGURES, SIZE_METRICS, WEIGHT_METRICS, Metric
from quantkit.evaluation.routing import ROUTING_METRICS
from quantkit.evaluation.tasks.base import Task
from quantkit.evaluation.tasks.causal_lm import CausalLM, Seq2SeqLM
from quantkit.evaluation.tasks.classification import ArrayClassification, ImageClassification, TextClassification
from quantkit.evaluation.tasks.detection import ObjectDetection
from quantkit.evaluation.tasks.embeddings import Embeddings
from quantkit.evaluation.tasks.generation import Generation
from quantkit.evaluation.tasks.masked_lm import MaskedLM
from quantkit.evaluation.tasks.multiple_choice import MultipleChoice
from quantkit.evaluation.tasks.question_answering import QuestionAnswering
from quantkit.evaluation.tasks.retrieval import Retrieval
from quantkit.evaluation.tasks.speech import Speech, SpeechSeq2Seq
from quantkit.evaluation.tasks.tensors import Tensors
from quantkit.evaluation.tasks.token_classification import TokenClassification
from quantkit.evaluation.tasks.zero_shot import ZeroShot

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        CausalLM,
        Seq2SeqLM,
        MultipleChoice,
        Generation,
        MaskedLM,
        TokenClassification,
        QuestionAnswering,
        TextClassification,
        Embeddings,
        Retrieval,
        ImageClassification,
        ZeroShot,
        Speech,
        SpeechSeq2Seq,
        ObjectDetection,
        Tensors,
        ArrayClassification,
    )
}


def task_for(traits: Traits, folder: Path, options: TaskOptions = DEFAULT_TASK) -> Task:
    """The task that `options` name, or by default the model's own, for the model whose tokenizer is in `folder`."""
    name = traits.task if options.task is None else options.task
    check_choice("--task", name, tuple(TASKS))
    if not TASKS[name].accepts(traits):
        fitting = ", ".join(other for other, task in TASKS.items() if task.accepts(traits))
        raise InputError(f"--task {name} does not fit this {traits.task} model. The tasks that fit it are: {fitting}.")
    task = TASKS[name].create(traits, folder, options)
    if unused := next((option for option in options.given() if option not in task.option_names), None):
        fitting = " or ".join(
            other for other, kind in TASKS.items() if kind.accepts(traits) and unused in kind.option_names
        )
        advice = f"It is for --task {fitting}." if fitting else "Leave it out."
        raise InputError(f"{flag_of(unused)} does not apply to --task {name} with this model. {advice}")
    return task


def known_metrics() -> dict[str, Metric]:
    """Every task's metrics and per-model figures. A name has the same definition in each task that reports it."""
    of_tasks = {name: metric for task in TASKS.values() for name, metric in (task.metrics | task.figures).items()}
    return of_tasks | ROUTING_METRICS | WEIGHT_METRICS | SIZE_METRICS | SIZE_FIGURES


_CUSTOM_DELTA = Metric("the change in your own score", replace(GAIN, discrete=False), unchanged=0)
_CUSTOM_FLIPS = Metric("rows whose score changed", MISTAKE_RATE, percent=True, worst=1)


def metric_named(name: str) -> Metric | None:
    """A known metric, or one of those that `--metric` adds."""
    return known_metrics().get(name) or {"delta": _CUSTOM_DELTA, "flips": _CUSTOM_FLIPS}.get(name.rpartition("_")[2])
