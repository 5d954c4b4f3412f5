"""One file for each kind of model output, and which serves which task."""

from __future__ import annotations

from pathlib import Path

from quantkit.architectures import Traits
from quantkit.evaluation.tasks.base import Task
from quantkit.evaluation.tasks.causal_lm import CausalLM

TASKS: dict[str, type[Task]] = {
    "causal-lm": CausalLM,
}


def task_for(traits: Traits, folder: Path) -> Task:
    return TASKS[traits.task](traits, folder)
