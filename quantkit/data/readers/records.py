"""Reads a table's rows through the columns that were chosen for each role, such as text or label."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from quantkit.base.errors import InputError, brief
from quantkit.data.readers import names
from quantkit.data.readers.tables import Table
from quantkit.data.stream import ReadLog

_LISTED = 8  # the most columns that a message names


@dataclass(frozen=True)
class Record:
    """One row or file, before preprocessing."""

    where: str  # its location, for messages
    main: Any  # a text, or a file's name
    pair: Any = None
    label: Any = None


@dataclass(frozen=True)
class ColumnLayout:
    """A table, and the role of each column that is read."""

    table: Table
    columns: dict[str, int]  # by role; the first holds the text, conversation or file name
    warnings: tuple[str, ...] = ()
    flags_used: tuple[str, ...] = ()
    class_columns: dict[str, int] = field(default_factory=dict)  # by class name, if labels are one-hot columns
    unread: tuple[int, ...] = ()  # columns that draw a warning if they hold text
    advice: str = "Choose with --text-column and --pair-column."  # that ends that warning

    @property
    def labelled(self) -> bool:
        return "label" in self.columns or bool(self.class_columns)

    def rows(self, log: ReadLog) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each row's location, and its cells by role."""
        header, unread = self.table.columns, set(self.unread)
        named = {
            index for index in unread if names.normalize(header[index]) in names.TEXT + names.PROMPT + names.RESPONSE
        }
        log.details["columns"] = {role: header[index] for role, index in self.columns.items()}
        if self.class_columns:
            log.details["class_columns"] = [header[index] for index in self.class_columns.values()]
        log.warnings += self.warnings
        log.flags_used.update(self.flags_used)
        for where, cells in self.table.rows(log):
            if texts := sorted(index for index in unread if _is_text(cells[index], index in named)):
                unread.difference_update(texts)
                log.details.setdefault("unread_columns", []).extend(left := [header[index] for index in texts])
                log.warn(f"the text in {format_columns(left)} is left out. {self.advice}")
            found = {role: cells[index] for role, index in self.columns.items()}
            if self.class_columns:
                found["label"] = {name: cells[index] for name, index in self.class_columns.items()}
            yield where, found

    def records(self, log: ReadLog) -> Iterator[Record]:
        role = next(iter(self.columns))
        for where, found in self.rows(log):
            if names.is_empty(found[role]) or names.is_empty(found.get("pair", "-")):
                log.skipped[f"rows with no {role}"] += 1
            else:
                if not names.is_empty(context := found.get("context")):
                    found[role] = f"{as_text(found[role], where)}\n{as_text(context, where)}"
                yield Record(where, found[role], found.get("pair"), found.get("label"))


def _is_text(cell: object, named_as_text: bool) -> bool:
    """Whether a cell is text. A single word is taken for an id or a category, unless its column is named as text."""
    if named_as_text and isinstance(cell, str):
        return bool(cell.strip()) and names.as_number(cell) is None
    return names.holds_words(cell)


def format_columns(columns: list[str]) -> str:
    more = f" and {len(columns) - _LISTED:,} more" * (len(columns) > _LISTED)
    return "column" + "s" * (len(columns) > 1) + " " + ", ".join(map(brief, columns[:_LISTED])) + more


def as_text(cell: object, where: str) -> str:
    if isinstance(cell, list) and all(isinstance(word, str) for word in cell):
        return " ".join(cell)  # Data for token classifiers comes split into words.
    if not isinstance(cell, str | int | float):
        raise InputError(f"{where}: {brief(cell)} is not text. Name another column with --text-column.")
    return str(cell)
