"""What the tasks' readers share: opening the table, and cells that hold lists."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantkit.base.errors import InputError, brief
from quantkit.data.options import DataOptions
from quantkit.data.readers.dataset_folders import open_dataset
from quantkit.data.readers.tables import Row, Table, open_table
from quantkit.data.stream import ReadLog

_SPREADSHEETS = (".csv", ".tsv", ".tab")
_PRINTED_PART = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\d.]+)(\s+(?=['"\d-]))?|array\(|,\s*dtype=[^)]*""")


def data_path(options: DataOptions, task: str, layout: str) -> Path:
    """The data of a task that has no built-in sample. `layout` says in words what it holds."""
    if options.data is None or options.is_arrays:
        raise InputError(f"--task {task} needs --data: {layout}.")
    if options.min_context:
        raise InputError(f"--min-context is for --task causal-lm, and this task is {task}.")
    if not os.path.exists(options.data):  # noqa: PTH110 (Path.exists can raise)
        raise InputError(f"{options.data}: no such file or folder.")
    return Path(options.data)


def table_at(path: Path, options: DataOptions, purpose: str = "evaluation") -> Table:
    """A file, or the split of a data set's folder that serves the purpose."""
    if (table := open_dataset(path, (), options, purpose) if path.is_dir() else open_table(path, options)) is None:
        raise InputError(f"{path}: holds no table. Give a CSV, JSON or Parquet file.")
    if path.suffix.lower() not in _SPREADSHEETS:
        return table

    def rows(log: ReadLog) -> Iterator[Row]:
        """Spaces around a spreadsheet's cell are by chance, and would change a prompt's tokens."""
        return (
            Row(where, [cell.strip(" ") if isinstance(cell, str) else cell for cell in cells])
            for where, cells in table.rows(log)
        )

    return replace(table, rows=rows)


def structured(cell: Any) -> Any:
    """A cell, or the list or dict whose text it is: a CSV file holds those as JSON, or as pandas prints them."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    for parse in (json.loads, _printed):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):  # of invalid escapes
                value = parse(cell.strip())
            return value if isinstance(value, list | dict) else cell
    return cell


def _printed(text: str) -> Any:
    """A list or dict as Python prints it, where each list may be a NumPy array: `['a' 'b']` or `array([1, 2])`."""

    def as_python(match: re.Match[str]) -> str:
        return match[1] + "," * bool(match[2]) if match[1] else "(" * (match[0] == "array(")

    return ast.literal_eval(_PRINTED_PART.sub(as_python, text))


def is_json(text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def cell_text(cell: object, what: str, where: str) -> str:
    if not isinstance(cell, str | int | float) or not str(cell).strip():
        raise InputError(f"{where}: {what} must be text, not {brief(cell)}.")
    return str(cell)


def reference_texts(cell: object, where: str) -> tuple[str, ...]:
    """The accepted answers: a text, a list of texts, or either of SQuAD's forms."""
    parsed = structured(cell)
    items = parsed.get("text", [cell]) if isinstance(parsed, dict) else parsed
    items = items if isinstance(items, list) else [items]
    items = [item.get("text") if isinstance(item, dict) else item for item in items]
    if isinstance(cell, str) and not all(isinstance(item, str) and item.strip() for item in items):
        return (cell,)  # an answer that only looks like a list, such as "[1, 2]"
    return tuple(cell_text(item, "an answer", where) for item in items)
