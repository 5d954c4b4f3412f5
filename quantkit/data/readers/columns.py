"""Chooses a table's text, pair, file and label columns: by the flags, else by name, else by content."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantkit.base.errors import InputError, brief, suggestion
from quantkit.data.options import DataOptions
from quantkit.data.readers import conll, names
from quantkit.data.readers.conversations import holds_messages
from quantkit.data.readers.labels import Classes
from quantkit.data.readers.records import ColumnLayout, format_columns
from quantkit.data.readers.tables import Table


class Columns:
    """Assigns roles to a table's columns, at most one to each."""

    def __init__(self, table: Table, options: DataOptions, read_labels: bool = True) -> None:
        self._table = table
        self._names = [names.normalize(name) for name in table.columns]
        head = table.head()
        self._cells = [
            [row.cells[index] for row in head if not names.is_empty(row.cells[index])]
            for index in range(len(table.columns))
        ]
        self._chosen: dict[str, int] = {}
        self._declined: set[str] = set()
        self._warnings: list[str] = []
        for role in ("text", "file", "pair", "label"):
            flag = getattr(options, f"{role}_column")
            if (role in ("pair", "label") and declined(flag)) or (role == "label" and not read_labels):
                self._declined.add(role)
            elif flag is not None:
                self._chosen[role] = self._flagged(role, flag)

    def conversations(self) -> ColumnLayout | None:
        """The layout of a table of messages, segments, or prompts and responses. None if it holds plain text."""
        flagged = self._chosen.get("text")
        index = self._named((*names.MESSAGES, "segments")) if flagged is None else flagged
        if index is not None and self._holds_conversations(index):
            found = {"segments" if self._names[index] == "segments" else "messages": index}
            reply = self._named(["chosen"])  # In preference data, the messages may be only the prompt.
            if reply is not None and all(isinstance(cell, dict | str) for cell in self._cells[reply]):
                found["response"] = reply
        elif flagged is not None or "pair" in {*self._chosen, *self._declined} or not (found := self._turns()):
            return None
        extras = {"system": names.SYSTEM, "history": ("history",), "tools": ("tools", "functions")}
        for role, wanted in extras.items() if "segments" not in found else ():
            if (index := self._named(wanted)) is not None:
                found[role] = index
        self._chosen |= found
        used = ("text_column",) if flagged is not None else ()
        self._name_unused_labels()
        return ColumnLayout(
            self._table, found, tuple(self._warnings), (*used, *self._label_flags()), {}, self._unread(found)
        )

    def by_name(self, roles: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """Each role's column, where a flag gives one or the table has one of its usual names."""
        for role, wanted in roles.items():
            self._choose(role, None if role in self._chosen else self._named(wanted))
        return {role: self._chosen[role] for role in roles if role in self._chosen}

    def task_layout(self, columns: dict[str, int], advice: str, needs: str | None = None) -> ColumnLayout:
        """The layout of a task that chose its own columns. `needs` is its word for the labels, if it expects some."""
        is_missing = needs and "label" not in {*columns, *self._declined}
        warnings = (f"found no {needs}. Give --label-column, or none to only compare the models.",) * bool(is_missing)
        used = tuple(f"{role}_column" for role in columns)
        return ColumnLayout(self._table, columns, warnings, used, {}, self._unread(columns), advice)

    def _holds_conversations(self, index: int) -> bool:
        first = next(iter(self._cells[index]), None)
        listed = isinstance(first, list) and all(isinstance(item, dict) for item in first)
        named = self._names[index] in (*names.MESSAGES, "segments")
        return listed or holds_messages(first) or (named and str(first).lstrip().startswith("["))

    def _turns(self) -> dict[str, int]:
        """The columns of a prompt, its context and its response. Empty if the table has none."""
        prompt = self._named(names.PROMPT)
        replies = (index for name in names.RESPONSE if (index := self._named([name])) is not None)
        response = next((index for index in replies if self._holds_replies(index)), None)
        if prompt is None or response is None:
            whole = prompt if response is None else response
            return {"messages": whole} if whole is not None and self._holds_conversations(whole) else {}
        others = [name for name in names.CONTEXT if name != self._names[prompt]]
        context = None if self._holds_conversations(prompt) else self._named(others)
        return {"prompt": prompt, **({} if context is None else {"context": context}), "response": response}

    def _holds_replies(self, index: int) -> bool:
        """Whether a column holds responses. One named "answer" may hold classes or choice numbers instead."""
        if not self._cells[index] or self._holds_conversations(index):
            return bool(self._cells[index])
        return self._names[index] not in ("answer", "targets") or not self._is_categorical(index)

    def texts(
        self, label_names: Sequence[str] = (), pair_label_names: Sequence[str] = (), classes: Classes | None = None
    ) -> ColumnLayout:
        """The layout of a table of texts or pairs. The arguments list the label column's usual names for each."""
        if "text" not in self._chosen:
            self._find_texts()
        elif "pair" not in {*self._chosen, *self._declined}:
            self._choose("pair", self._named([b for a, b in names.PAIRS if a == self._names[self._chosen["text"]]]))
        layout = self._layout(("text", "pair"), pair_label_names if "pair" in self._chosen else label_names, classes)
        return replace(layout, unread=self._unread(layout.columns))

    def sources_and_targets(self) -> ColumnLayout:
        """The layout of an encoder-decoder's table: its inputs as "text" and, if it has any, its targets as "pair"."""
        is_flagged = "text" in self._chosen
        for role, wanted in (("text", names.SOURCE), ("pair", names.TARGET)):
            index = None if role in self._chosen else self._named(wanted)
            self._choose(role, index if index is not None and self._is_textual(index) else None)
        if "text" in self._chosen and "pair" not in self._chosen:  # a question's context is not its target
            self._declined.add("pair")
        layout = self.texts()
        is_prompt = self._names[self._chosen["text"]] in names.PROMPT and not is_flagged
        if is_prompt and (context := self._named(names.CONTEXT)) is not None:
            unread = tuple(index for index in layout.unread if index != context)
            return replace(layout, columns=layout.columns | {"context": context}, unread=unread)
        return layout

    def files(self, label_names: Sequence[str], classes: Classes | None = None) -> ColumnLayout:
        if "file" not in self._chosen:
            listing = [index for index in self._unassigned() if all(map(names.is_file_name, self._cells[index]))]
            named = self._named(names.FILE)
            if named is None and len(listing) != 1:
                raise self.unclear("file names", "--file-column")
            self._choose("file", listing[0] if len(listing) == 1 else named)
        if "text" in self._chosen:  # A transcript is both a text and a label.
            self._chosen.setdefault("label", self._chosen["text"])
        return self._layout(("file",), label_names, classes)

    def _find_texts(self) -> None:
        if any(map(conll.are_chunk_tags, self._cells)):
            raise InputError(
                f"{self._table.path}: holds a tagged word on each row. Save it as CoNLL, with a word, a tab and its "
                "tag on each line and an empty line after each sentence. Or give --text-column, to read rows alone."
            )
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
        textual = [
            index for index in self._unassigned() if self._is_textual(index) and self._names[index] not in names.CLASS
        ]
        prose = [index for index in textual if self._is_prose(index)] or textual
        if len(prose) > 1:
            prose = [index for index in prose if not self._is_categorical(index)] or prose
        if not 1 <= len(prose) <= (1 if self._table.named else 2):
            raise self.unclear("text", "--text-column")
        for role, index in zip(("text", "pair"), prose, strict=False):
            self._choose(role, index)

    def _layout(self, roles: tuple[str, ...], label_names: Sequence[str], classes: Classes | None) -> ColumnLayout:
        by_class: dict[str, int] = {}
        if not label_names:
            self._name_unused_labels()
        elif "label" not in self._declined:
            self._choose("label", None if "label" in self._chosen else self._named(label_names))
            by_class = self._class_columns(classes) if classes and self._table.named else {}
            if not by_class and "label" not in self._chosen:
                self._find_labels(classes)
        wanted = (*roles, "label") if label_names and not by_class else roles
        columns = {role: self._chosen[role] for role in wanted if role in self._chosen}
        used = [f"{role}_column" for role, index in self._chosen.items() if index in columns.values()]
        used += ["labels"] if classes and (by_class or "label" in columns) else []
        return ColumnLayout(self._table, columns, tuple(self._warnings), (*used, *self._label_flags()), by_class)

    def _find_labels(self, classes: Classes | None) -> None:
        others = [index for index in self._unassigned() if not self._is_index(index)]
        if not self._table.named:
            if len(others) > 1:
                raise self.unclear("labels", "--label-column (none, to use no labels)")
            self._choose("label", next(iter(others), None))
        elif classes and classes.multi_label and len(indicators := list(filter(self._holds_indicators, others))) > 1:
            listed = format_columns([self._table.columns[index] for index in indicators])
            self._warnings.append(
                f"found no labels: {listed} do not name each of the "
                f"model's classes, {brief(classes.names, 160)}. Map them with --labels COLUMN=CLASS."
            )
        elif classes and classes.multi_label and any(classes.find(self._table.columns[index]) for index in others):
            self._warnings.append("found no labels: each of the model's classes needs a column of 0 and 1.")
        elif others:
            first = brief(self._table.columns[others[0]])
            self._warnings.append(f"found no labels. If {first} holds them, give --label-column.")

    def _class_columns(self, classes: Classes) -> dict[str, int]:
        """The one-hot label column for each class name. Empty if the table has none."""
        label, header = self._chosen.get("label"), self._table.columns
        taken = {index for role, index in self._chosen.items() if role != "label"}
        indicators = [
            i for i in range(len(header)) if i not in taken and not self._is_index(i) and self._holds_indicators(i)
        ]
        named = {index: min(found) for index in indicators if len(found := classes.find(header[index])) == 1}
        generic = all(name == f"LABEL_{index}" for index, name in enumerate(classes.names))
        if len(classes.names) < 2 or (label is not None and not (classes.multi_label and label in indicators)):
            return {}
        if sorted(named.values()) == list(range(len(classes.names))) and label in (None, *named):
            found_columns = {header[index]: index for index in named}
        elif classes.multi_label and generic and not named and len(indicators) == len(classes.names):
            found_columns = dict(zip(classes.names, indicators, strict=True))
            listed = format_columns([header[index] for index in indicators])
            self._warnings.append(f"the model's classes have no names, so {listed} are taken in that order.")
        elif label in named:
            raise InputError(
                f"{self._table.path}: column {brief(header[label])} holds one of the model's {len(classes.names):,} "
                "labels. Leave out --label-column, and give each class a column or map them with --labels COLUMN=CLASS."
            )
        else:
            return {}
        if label is not None:
            self._warnings.append(f"{brief(header[label])} holds only one class, so each class's column is read.")
        return found_columns

    def _holds_indicators(self, index: int) -> bool:
        cells = self._cells[index]
        return sum(names.as_indicator(cell) is None for cell in cells) * 2 <= len(cells)

    def _name_unused_labels(self) -> None:
        if "label" in self._declined:
            return
        wanted = (*names.CLASS, *names.SCORE, *names.TAGS, "answer", "answerkey")
        found = [self._chosen["label"]] if "label" in self._chosen else self._unassigned()
        if unused := [self._table.columns[i] for i in found if "label" in self._chosen or self._names[i] in wanted]:
            self._warnings.append(
                f"the labels in {format_columns(unused)} are not used: for this task, only the two models' outputs are "
                "compared. --label-column none silences this."
            )

    def _label_flags(self) -> tuple[str, ...]:
        """The label flags that need no "not used" warning, as unused labels get a warning of their own."""
        return ("label_column", "labels") if "label" in self._declined else ("label_column",)

    def _unread(self, columns: dict[str, int]) -> tuple[int, ...]:
        known = {*columns.values(), self._chosen.get("label")}
        labels = (*names.CLASS, *names.INDEX, *names.TAGS)
        return tuple(i for i, name in enumerate(self._names) if i not in known and name not in labels)

    def _choose(self, role: str, index: int | None) -> None:
        if index is not None and role not in self._declined:
            self._chosen.setdefault(role, index)

    def _unassigned(self) -> list[int]:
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
        elif names.normalize(text) in self._names:
            index = self._names.index(names.normalize(text))
        elif text.isdecimal() and len(text) < 9 and 1 <= int(text) <= len(columns):
            index = int(text) - 1
        else:
            hint = suggestion(text, columns) or f" It has {brief(columns, 160)}."
            raise InputError(f"--{role}-column: {self._table.path} has no column {brief(flag)}.{hint}")
        if index in self._chosen.values():
            raise InputError(f"--{role}-column: column {brief(columns[index])} is given for two purposes.")
        return index

    def _is_textual(self, index: int) -> bool:
        cells = self._cells[index]
        return sum(isinstance(cell, str) and names.as_number(cell) is None for cell in cells) * 2 > len(cells)

    def _is_prose(self, index: int) -> bool:
        """Whether most cells have several words, or are in a script that has no spaces."""
        texts = [str(cell).strip() for cell in self._cells[index]]
        return sum(" " in text or not text.isascii() for text in texts) * 2 > len(texts)

    def _is_categorical(self, index: int) -> bool:
        texts = [str(cell) for cell in self._cells[index]]
        return not self._is_textual(index) or (len(set(texts)) * 2 <= len(texts) and max(map(len, texts)) < 25)

    def _is_index(self, index: int) -> bool:
        if self._table.named:
            return self._names[index] in names.INDEX
        numbers = [names.as_number(cell) for cell in self._cells[index]]
        counting = any(numbers == list(range(first, first + len(numbers))) for first in (0, 1))
        return index == 0 and len(numbers) > 2 and counting

    def unclear(self, what: str, flag: str) -> InputError:
        columns = brief(self._table.columns, 160)
        return InputError(f"{self._table.path}: cannot tell which of {columns} holds the {what}. Give {flag}.")


def declined(flag: str | int | None) -> bool:
    """Whether a column flag is "none", which asks for no such column."""
    return str(flag).lower() == "none" and flag is not None
