"""Which column holds what: as the flags say, else by name, else by what the cells look like."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.base.errors import InputError, brief, suggestion
from quantkit.data import names
from quantkit.data.options import DataOptions
from quantkit.data.stream import Tally
from quantkit.data.tables import Table


@dataclass(frozen=True)
class Record:
    where: str
    main: Any  # a text, a conversation or a file's name
    pair: Any = None
    label: Any = None
    tools: Any = None  # what a conversation's assistant may call


@dataclass(frozen=True)
class Layout:
    table: Table
    columns: dict[str, int]  # by role; the first is "text", "messages" or "file"
    unused: tuple[str, ...] = ()  # columns that may be labels under a name that we do not know

    def records(self, tally: Tally) -> Iterator[Record]:
        tally.details["columns"] = {role: self.table.columns[index] for role, index in self.columns.items()}
        if self.unused:
            tally.warnings.append(f"found no labels. If {brief(self.unused[0])} holds them, give --label-column.")
        role = next(iter(self.columns))
        for where, cells in self.table.rows(tally):
            found = {role: cells[index] for role, index in self.columns.items()}
            if names.is_empty(found[role]) or names.is_empty(found.get("pair", "-")):
                tally.skipped[f"rows with no {role}"] += 1
            else:
                yield Record(where, found[role], found.get("pair"), found.get("label"), found.get("tools"))


class Columns:
    """Hands out a table's columns, each once."""

    def __init__(self, table: Table, options: DataOptions) -> None:
        self._table = table
        self._names = [names.plain(name) for name in table.columns]
        head = table.head()
        self._cells = [
            [row.cells[index] for row in head if not names.is_empty(row.cells[index])]
            for index in range(len(table.columns))
        ]
        self._chosen: dict[str, int] = {}
        self._declined: set[str] = set()
        for role in ("text", "file", "pair", "label"):
            flag = getattr(options, f"{role}_column")
            if role in ("pair", "label") and declined(flag):
                self._declined.add(role)
            elif flag is not None:
                self._chosen[role] = self._flagged(role, flag)

    def conversations(self) -> Layout | None:
        index = self._chosen.get("text", self._named(names.MESSAGES))
        if index is None or not self._cells[index]:
            return None
        first = self._cells[index][0]
        listed = isinstance(first, list) and all(isinstance(item, dict) for item in first)
        if not listed and not (self._names[index] in names.MESSAGES and str(first).lstrip().startswith("[")):
            return None
        tools = self._named(["tools"])
        return Layout(self._table, {"messages": index} | ({} if tools is None else {"tools": tools}))

    def texts(self, label_names: Sequence[str] = (), pair_label_names: Sequence[str] = ()) -> Layout:
        """One text or a pair, and the column with one of the names that labels of such rows have."""
        if "text" not in self._chosen:
            self._find_texts()
        elif "pair" not in {*self._chosen, *self._declined}:
            self._choose("pair", self._named([b for a, b in names.PAIRS if a == self._names[self._chosen["text"]]]))
        return self._layout(("text", "pair"), pair_label_names if "pair" in self._chosen else label_names)

    def files(self, label_names: Sequence[str]) -> Layout:
        if "file" not in self._chosen:
            listing = [index for index in self._free() if all(map(names.is_file_name, self._cells[index]))]
            named = self._named(names.FILE)
            if named is None and len(listing) != 1:
                raise self._unclear("file names", "--file-column")
            self._choose("file", listing[0] if len(listing) == 1 else named)
        if "text" in self._chosen:  # A transcript is both a text and a label.
            self._chosen.setdefault("label", self._chosen["text"])
        return self._layout(("file",), label_names)

    def _find_texts(self) -> None:
        for a, b in names.PAIRS:
            first, second = self._named([a]), self._named([b])
            if first is not None and second is not None and not (b == "answer" and self._is_categorical(second)):
                self._choose("text", first)
                self._choose("pair", second)
                return
        self._choose("text", self._named(names.TEXT))
        if len(self._names) == 1 and not self._table.named:
            self._choose("text", 0)
        if "text" in self._chosen:
            return
        wordy = [index for index in self._free() if self._is_wordy(index) and self._names[index] not in names.CLASS]
        prose = [index for index in wordy if self._is_prose(index)] or wordy
        if len(prose) > 1:
            prose = [index for index in prose if not self._is_categorical(index)] or prose
        if not 1 <= len(prose) <= (1 if self._table.named else 2):
            raise self._unclear("text", "--text-column")
        for role, index in zip(("text", "pair"), prose, strict=False):
            self._choose(role, index)

    def _layout(self, roles: tuple[str, ...], label_names: Sequence[str]) -> Layout:
        unused: tuple[str, ...] = ()
        if label_names and "label" not in {*self._chosen, *self._declined}:
            self._choose("label", self._named(label_names))
            others = [] if "label" in self._chosen else [i for i in self._free() if not self._is_index(i)]
            if self._table.named:
                unused = tuple(self._table.columns[index] for index in others)
            elif len(others) > 1:
                raise self._unclear("labels", "--label-column (none, to use no labels)")
            elif others:
                self._choose("label", others[0])
        wanted = (*roles, "label") if label_names else roles
        return Layout(self._table, {role: self._chosen[role] for role in wanted if role in self._chosen}, unused)

    def _choose(self, role: str, index: int | None) -> None:
        if index is not None and role not in self._declined:
            self._chosen.setdefault(role, index)

    def _free(self) -> list[int]:
        return [index for index, cells in enumerate(self._cells) if cells and index not in self._chosen.values()]

    def _named(self, wanted: Sequence[str]) -> int | None:
        for name in wanted if self._table.named else ():
            found = [i for i, own in enumerate(self._names) if own == name and i not in self._chosen.values()]
            if len(found) > 1 and self._cells[found[0]] != self._cells[found[1]]:
                raise InputError(
                    f"{self._table.path}: columns {found[0] + 1} and {found[1] + 1} are both named {brief(name)}. "
                    "Choose by position, with --text-column, --pair-column, --label-column or --file-column."
                )
            if found:
                return found[0]
        return None

    def _flagged(self, role: str, flag: str | int) -> int:
        columns, text = self._table.columns, str(flag).strip()
        if text in columns:
            index = columns.index(text)
        elif names.plain(text) in self._names:
            index = self._names.index(names.plain(text))
        elif text.isdecimal() and len(text) < 9 and 1 <= int(text) <= len(columns):
            index = int(text) - 1
        else:
            hint = suggestion(text, columns) or f" It has {brief(columns, 160)}."
            raise InputError(f"--{role}-column: {self._table.path} has no column {brief(flag)}.{hint}")
        if index in self._chosen.values():
            raise InputError(f"--{role}-column: column {brief(columns[index])} is given for two purposes.")
        return index

    def _is_wordy(self, index: int) -> bool:
        cells = self._cells[index]
        return sum(isinstance(cell, str) and names.as_number(cell) is None for cell in cells) * 2 > len(cells)

    def _is_prose(self, index: int) -> bool:
        """Several words, or a script that has no spaces."""
        texts = [str(cell).strip() for cell in self._cells[index]]
        return sum(" " in text or not text.isascii() for text in texts) * 2 > len(texts)

    def _is_categorical(self, index: int) -> bool:
        texts = [str(cell) for cell in self._cells[index]]
        return not self._is_wordy(index) or (len(set(texts)) * 2 <= len(texts) and max(map(len, texts)) < 25)

    def _is_index(self, index: int) -> bool:
        if self._table.named:
            return self._names[index] in names.INDEX
        numbers = [names.as_number(cell) for cell in self._cells[index]]
        counting = any(numbers == list(range(first, first + len(numbers))) for first in (0, 1))
        return index == 0 and len(numbers) > 2 and counting

    def _unclear(self, what: str, flag: str) -> InputError:
        columns = brief(self._table.columns, 160)
        return InputError(f"{self._table.path}: cannot tell which of {columns} holds the {what}. Give {flag}.")


def declined(flag: str | int | None) -> bool:
    return str(flag).lower() == "none" and flag is not None


def as_text(cell: object, where: str) -> str:
    if isinstance(cell, list) and all(isinstance(word, str) for word in cell):
        return " ".join(cell)  # Data for token classifiers comes split into words.
    if not isinstance(cell, str | int | float):
        raise InputError(f"{where}: {brief(cell)} is not text. Name another column with --text-column.")
    return str(cell)
