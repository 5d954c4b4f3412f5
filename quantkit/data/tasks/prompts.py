"""Builds a row's prompt from a template, worked examples (shots), a system prompt and the chat template."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from quantkit.base.errors import InputError, brief, suggestion
from quantkit.base.paths import user_path
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.chat import ChatTemplate
from quantkit.data.preprocess.tokenizer import Tokenizer
from quantkit.data.readers import names
from quantkit.data.readers.conversations import Message
from quantkit.data.readers.tables import Table
from quantkit.data.stream import ReadLog
from quantkit.data.tasks.options import TaskOptions
from quantkit.data.tasks.rows import cell_text, table_at

DEFAULT_WINDOW = 8192
BETWEEN_SHOTS = "\n\n"
_FIELD = re.compile(r"\{\{ ?([^\W\d][\w -]*?) ?\}\}|\{([^\W\d][\w -]*)\}")

Row = TypeVar("Row")


def template_columns(template: str | None, table: Table, provided: Sequence[str] = ()) -> dict[str, int]:
    """The column of each field of a template, under the field as it is written. The reader fills those `provided`."""
    if template is not None and not _FIELD.search(template):
        raise InputError(f"--template names no column. Write one in braces, such as {{{table.columns[0]}}}.")
    known, found = [names.normalize(column) for column in table.columns], {}
    for field in (match[1] or match[2] for match in _FIELD.finditer(template or "")):
        if field in provided:
            continue
        if names.normalize(field) not in known:
            hint = suggestion(field, table.columns) or f" It has {brief(table.columns, 160)}."
            raise InputError(f"--template: {table.path} has no column {brief(field)}.{hint}")
        found[f"{{{field}}}"] = known.index(names.normalize(field))
    return found


def fill_template(template: str, cells: Mapping[str, Any], where: str) -> str:
    def filled(match: re.Match[str]) -> str:
        cell = cells[field := f"{{{match[1] or match[2]}}}"]
        return "" if names.is_empty(cell) else cell_text(cell, field, where)

    return _FIELD.sub(filled, template)


def take_shots(
    read: Callable[[Table, ReadLog], Iterator[Row]], table: Table, data: DataOptions, task: TaskOptions, log: ReadLog
) -> tuple[list[Row], Iterator[Row]]:
    """The shots, which are the first rows of --shots-data or else of the table, and the rows to score."""
    rows = source = read(table, log)
    if task.shots_data is None:
        log.skipped.update(["rows that serve as shots"] * (task.shots or 0))
    elif (path := user_path(task.shots_data)).exists():
        table = table_at(path, replace(data, data=Path(path)), "calibration")
        source = read(table, ReadLog())
    else:
        raise InputError(f"{path}: no such file or folder. Check the path given as --shots-data.")
    if len(shots := list(islice(source, task.shots or 0))) < (task.shots or 0):
        raise InputError(f"{table.path}: has {len(shots):,} rows, and --shots asks for {task.shots:,}.")
    return shots, rows


@dataclass(frozen=True)
class Prompter:
    """Lays out a conversation as lm-evaluation-harness does: as plain text, or with each shot as two turns."""

    tokenizer: Tokenizer
    chat: bool

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def text(self, messages: list[Message], where: str, tools: list[Any] | None = None) -> str:
        if not self.chat:
            forms = {"system": f"{{}}{BETWEEN_SHOTS}", "user": "{}", "assistant": f" {{}}{BETWEEN_SHOTS}"}
            return "".join(
                forms[each["role"]].format(
                    each["content"].rstrip("\n") if each["role"] == "system" else each["content"]
                )
                for each in messages
            )
        messages = self._template.adapt(messages, where, tools)
        if ignored := self._template.ignored(messages, where, tools):
            raise InputError(f"{where}: the model's chat template leaves out {' and '.join(ignored)}. Give none.")
        return self._template.render(messages, where, reply=True, tools=tools)

    def tokens(self, text: str) -> list[int]:
        """A chat template writes its own special tokens."""
        ids, prefix = self.tokenizer.encode(text, False), self.tokenizer.prefix
        return ids if self.chat or ids[: len(prefix)] == prefix else prefix + ids

    def last_tokens(self, ids: list[int], room: int) -> list[int]:
        """The end of a prompt, behind its BOS."""
        prefix = self.tokenizer.prefix
        kept = len(prefix) if ids[: len(prefix)] == prefix and len(prefix) < room else 0
        return ids if len(ids) <= room else ids[:kept] + ids[len(ids) - room + kept :]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Put `system` before any system prompt that the messages have."""
    if not system:
        return messages
    if messages and messages[0]["role"] == "system":
        return [turn("system", f"{system}\n\n{messages[0]['content']}"), *messages[1:]]
    return [turn("system", system), *messages]
