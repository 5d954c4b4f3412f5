"""Reads multiple-choice questions in the layouts of ARC, PIQA and MMLU, prompted as lm-evaluation-harness does."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError, brief
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.data.preprocess.windows import choose_window, token_array
from quantkit.data.readers import names
from quantkit.data.readers.columns import Columns
from quantkit.data.readers.labels import count_unlabelled
from quantkit.data.readers.records import ColumnLayout
from quantkit.data.readers.tables import Table
from quantkit.data.samples import Sample
from quantkit.data.stream import ReadLog, SampleStream
from quantkit.data.tasks import prompts
from quantkit.data.tasks.options import TaskOptions
from quantkit.data.tasks.prompts import Prompter, turn
from quantkit.data.tasks.rows import cell_text, data_path, structured, table_at

_ROLES = {
    "text": ("question", "goal", "questionstem", "query", "prompt"),
    "pair": ("choices", "options", "endings", "answers"),
    "label": ("answerkey", "answeridx", "answerindex", "answer", "label", "gold", "target", "correct", "correctanswer"),
    "context": ("context", "passage", "article"),
    "subject": ("subject",),
}
_CHOICE_COLUMN = re.compile(r"(sol|choice|option|ending|answer|op|)([a-j]|\d\d?)")
_MMLU_SYSTEM = "The following are multiple choice questions (with answers) about {}.\n\n"
_HEAD_ROWS = 200


@dataclass(frozen=True, eq=False)
class ChoiceSample(Sample):
    """Has one input for each choice: the context, which is its first `shared` tokens, and then the choice."""

    choices: tuple[str, ...] = ()  # as they are scored


@dataclass(frozen=True)
class _Question:
    where: str
    prompt: str
    choices: list[str]
    label: int | None
    system: str | None


def open_multiple_choice(folder: Path, traits: Traits, options: DataOptions, task: TaskOptions) -> SampleStream:
    table = table_at(data_path(options, "multiple-choice", "a table of questions, choices and answers"), options)
    prompter, window = (
        Prompter(load_tokenizer(folder), task.chat),
        choose_window(traits, options, prompts.DEFAULT_WINDOW),
    )

    form = _label_form(_layout(table, options, task), ReadLog())

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        shots, questions = prompts.take_shots(partial(_questions, options, task, form), table, options, task, log)
        examples = []
        for shot in shots:
            if shot.label is None:
                raise InputError(f"{shot.where}: a shot needs its answer.")
            examples += [turn("user", shot.prompt), turn("assistant", shot.choices[shot.label])]
        for question in questions:
            messages = prompts.with_system([*examples, turn("user", question.prompt)], question.system)
            text = prompter.text(prompts.with_system(messages, task.system), question.where)
            context = prompter.tokens(text.rstrip())  # Its last spaces belong to the choice's first token.
            endings = [
                prompter.tokens(text + " " * (not task.chat) + each)[len(context) :] for each in question.choices
            ]
            if not all(endings) or (room := window - max(map(len, endings))) < 1:
                raise InputError(f"{question.where}: each choice needs from 1 to {window - 1:,} tokens. See --window.")
            log.truncated += len(context) > room
            context = prompter.last_tokens(context, room)
            first, *more = ({"input_ids": token_array(context + each, traits, prompter.tokenizer)} for each in endings)
            log.update_hash(context, endings)
            yield ChoiceSample(
                first,
                more=tuple(more),
                shared=len(context),
                label=question.label,
                display=question.prompt,
                choices=tuple(question.choices),
            )

    scoring = {"window": window, "shots": task.shots or 0, "chat": task.chat}
    return SampleStream(read, options, "question", table.estimate, scoring)


def _questions(options: DataOptions, task: TaskOptions, form: str, table: Table, log: ReadLog) -> Iterator[_Question]:
    """`form` is that of the data's answers, which a file of shots is taken to share where it can."""
    layout = _layout(table, options, task)
    template = task.template or _default_template(layout)
    log.details["template"] = template
    find_label = _LABEL_FORMS[_label_form(layout, log, form)]
    for where, cells in layout.rows(log):
        texts, marks = _choices(cells, where)
        label = None
        if "label" in cells:
            label = find_label(cells["label"], texts, marks)
            if label is None and not (names.is_missing(cells["label"]) or names.as_number(cells["label"]) == -1):
                raise InputError(f"{where}: the answer {brief(cells['label'])} is none of its {len(texts)} choices.")
            count_unlabelled(label, cells["label"], log)
        fields = {f"{{{role}}}": cells.get(role) for role in ("context",)} | cells
        if "text" in cells:
            stem = cells["text"].get("stem") if isinstance(cells["text"], dict) else cells["text"]
            fields["{question}"] = cell_text(stem, "the question", where)
        if is_lettered := "{choices}" in template.replace(" ", ""):
            if len(texts) > len(ascii_uppercase):
                raise InputError(f"{where}: {len(texts)} choices are too many for letters. Leave out {{choices}}.")
            fields["{choices}"] = "\n".join(map("{}. {}".format, ascii_uppercase, texts))
            fields["{question}"] = str(fields.get("{question}", "")).strip()
        subject = None if task.template or names.is_empty(cells.get("subject")) else str(cells["subject"])
        yield _Question(
            where,
            prompts.fill_template(template, fields, where),
            list(ascii_uppercase[: len(texts)]) if is_lettered else texts,
            label,
            subject and _MMLU_SYSTEM.format(subject.replace("_", " ")),
        )


def _layout(table: Table, options: DataOptions, task: TaskOptions) -> ColumnLayout:
    columns, width = Columns(table, options), len(table.columns)
    found = columns.by_name({role: _ROLES[role] for role in list(_ROLES)[: 3 if task.template else None]})
    if not table.named and width > 3:  # MMLU's own files
        found = {"text": 0, "label": width - 1} | found
    if "pair" not in found:
        matches = {index: _CHOICE_COLUMN.fullmatch(names.normalize(name)) for index, name in enumerate(table.columns)}
        numbered = sorted(
            (match[2].zfill(2), index) for index, match in matches.items() if match and index not in found.values()
        )
        found |= {f"choice {number}": index for number, (_, index) in enumerate(numbered, 1)}
    provided = ["choices", *["question"] * ("text" in found)]
    found |= prompts.template_columns(task.template, table, provided)
    if "text" not in found and task.template is None:
        raise columns.unclear("question", "--text-column or --template")
    nested = "text" in found and any(isinstance(row.cells[found["text"]], dict) for row in table.head())
    if not (nested or "pair" in found or "choice 2" in found):
        raise columns.unclear("choices", "--pair-column for a column of lists, or name them choice1, choice2 and so on")
    return columns.task_layout(found, "Name it in --template.", "answers")


def _default_template(layout: ColumnLayout) -> str:
    """lm-evaluation-harness lists MMLU's choices and scores their letters. Elsewhere it scores their texts."""
    named = {names.normalize(layout.table.columns[index]) for index in layout.columns.values()}
    context = "{context}\n" * ("context" in layout.columns)
    if named & {"subject", "a"} or not layout.table.named:
        return context + "{question}\n{choices}\nAnswer:"
    return context + "Question: {question}\nAnswer:"


def _choices(cells: Mapping[str, Any], where: str) -> tuple[list[str], list[str]]:
    """A row's choices, and the marks that it gives them, such as A and B, if any."""
    given: Any = [cell for role, cell in cells.items() if role.startswith("choice ")]
    while given and names.is_empty(given[-1]):
        given.pop()
    if "pair" in cells:
        given = structured(cells["pair"])
    elif isinstance(cells.get("text"), dict):  # ARC's own files
        given = cells["text"].get("choices")
    marks: Any = []
    if isinstance(given, dict):
        given, marks = (given["text"], given.get("label")) if "text" in given else ([*given.values()], [*given])
    elif isinstance(given, list) and all(isinstance(item, dict) for item in given):
        given, marks = ([item.get(key) for item in given] for key in ("text", "label"))
    if not isinstance(given, list) or len(given) < 2:
        raise InputError(f"{where}: the choices must be a list of two or more texts, not {brief(given)}.")
    is_marked = isinstance(marks, list) and len(marks) == len(given)
    return [cell_text(item, "a choice", where) for item in given], list(map(str, marks)) if is_marked else []


_LabelForm = Callable[[object, list[str], list[str]], int | None]


def _position(cell: object, among: list[str]) -> int | None:
    number = names.as_number(cell)
    wanted = (f"{number:.0f}" if number is not None and number.is_integer() else str(cell)).strip().casefold()
    return next((index for index, each in enumerate(among) if each.strip().casefold() == wanted), None)


def _text_position(cell: object, texts: list[str]) -> int | None:
    found = _position(cell, texts)
    return _position({"true": "yes", "false": "no"}.get(str(cell).lower(), ""), texts) if found is None else found


_LABEL_FORMS: dict[str, _LabelForm] = {
    "marks": lambda cell, texts, marks: _position(cell, marks),
    "numbers from 0": lambda cell, texts, marks: _position(cell, [str(n) for n in range(len(texts))]),
    "letters": lambda cell, texts, marks: _position(str(cell).strip(" ()."), list(ascii_uppercase[: len(texts)])),
    "texts": lambda cell, texts, marks: _text_position(cell, texts),
    "numbers from 1": lambda cell, texts, marks: _position(cell, [str(n + 1) for n in range(len(texts))]),
}


def _label_form(layout: ColumnLayout, log: ReadLog, preferred: str = "marks") -> str:
    """How the answers name their choice: the first form of those that fit the most of the table's first rows."""
    head = [(cells.get("label"), *_choices(cells, at)) for at, cells in islice(layout.rows(ReadLog()), _HEAD_ROWS)]
    labels = {name: [_LABEL_FORMS[name](*row) for row in head] for name in (preferred, *_LABEL_FORMS)}
    form = min(labels, key=lambda name: labels[name].count(None))
    if "label" in layout.columns:
        log.details["answers_as"] = form
    rivals = (
        name for name, each in labels.items() if each != labels[form] and each.count(None) == labels[form].count(None)
    )
    if form != "marks" and (rival := next(rivals, None)):
        log.warn(f"the answers are read as {form}, and could be {rival} too. Letters would leave no doubt.")
    return form
