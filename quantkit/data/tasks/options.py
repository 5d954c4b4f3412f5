"""The options that choose a task, and say how it prompts and scores."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from quantkit.base.errors import InputError, brief, check_count, check_keys
from quantkit.data.options import DATA_KEYS, DataOptions
from quantkit.data.readers.text import argument_text


@dataclass(frozen=True)
class TaskOptions:
    """Each field is a flag of `eval`, `compare` and `search`, a keyword of their functions, and a key of a job file."""

    task: str | None = None  # None is the model's own
    template: str | None = None  # the prompt, with column names in braces
    shots: int | None = None
    shots_data: str | Path | None = None  # None takes the shots from the start of the data
    chat: bool = False
    system: str | None = None
    max_new_tokens: int | None = None
    stop: tuple[str, ...] = ()
    answer_pattern: str | None = None
    query_prefix: str | None = None
    document_prefix: str | None = None
    candidates: int | None = None  # the documents that a reranker gets for each query
    metric: str | Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        for name in ("task", "template", "system", "answer_pattern", "query_prefix", "document_prefix"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _text(name, value))
        stops = self.stop if isinstance(self.stop, list | tuple) else [self.stop] * (self.stop is not None)
        object.__setattr__(self, "stop", tuple(_text("stop", each) for each in stops))
        if "" in self.stop:
            raise InputError("--stop must not be empty.")
        for name, low in (("shots", 0), ("max_new_tokens", 1), ("candidates", 2)):
            if getattr(self, name) is not None:
                check_count(flag_of(name), getattr(self, name), low, 2**20)
        if not isinstance(self.chat, bool):
            raise InputError(f"--chat must be true or false, not {brief(self.chat)}.")
        if not (self.metric is None or isinstance(self.metric, str) or callable(self.metric)):
            raise InputError(f"--metric takes file.py:function, not {brief(self.metric)}.")
        if self.shots_data is not None and not (self.shots and isinstance(self.shots_data, str | os.PathLike)):
            raise InputError("--shots-data takes a path, and needs --shots, the number of its rows to use.")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise InputError(f"--answer-pattern is not a regular expression: {error}.") from None

    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults, other than the task."""
        changed = (item.name for item in fields(self) if getattr(self, item.name) != item.default)
        return {name: getattr(self, name) for name in changed if name != "task"}


TASK_KEYS = tuple(item.name for item in fields(TaskOptions))
DEFAULT_TASK = TaskOptions()


def split_options(function: str, keywords: Mapping[str, Any]) -> tuple[DataOptions, TaskOptions]:
    check_keys(function, keywords, (*DATA_KEYS, *TASK_KEYS))
    data, task = ({key: keywords[key] for key in keys if key in keywords} for keys in (DATA_KEYS, TASK_KEYS))
    return DataOptions(**data), TaskOptions(**task)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _text(name: str, value: object) -> str:
    """A shell passes \\n on as two characters. A regular expression gives them their meaning itself."""
    if not isinstance(value, str):
        raise InputError(f"{flag_of(name)} must be text, not {brief(value)}.")
    text = argument_text(flag_of(name), value)
    return text if name == "answer_pattern" else text.replace("\\n", "\n")
