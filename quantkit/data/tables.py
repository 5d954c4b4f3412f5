"""CSV, TSV, JSON Lines and lines of text, all read as a table of rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.base import limits
from quantkit.base.documents import parse_json
from quantkit.base.errors import InputError, brief
from quantkit.data import names
from quantkit.data.delimited import DELIMITERS, Splitter, is_blank, usual_width
from quantkit.data.options import DataOptions
from quantkit.data.stream import Tally
from quantkit.data.text import read_lines, read_whole

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES)

_HEAD_ROWS = 200  # The layout is judged on these, or on as many as fit in _HEAD_CHARACTERS.
_HEAD_CHARACTERS = 500_000
_TITLE_ROWS = 12
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)


class Row(NamedTuple):
    where: str
    cells: list[Any]  # one for each column; None where the row lacks it


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]  # positions from "1" where there is no header
    named: bool
    rows: Callable[[Tally], Iterator[Row]]

    def head(self) -> list[Row]:
        return _take_head(self.rows(Tally()), lambda row: sum(len(str(cell)) for cell in row.cells))


def is_table(path: Path, options: DataOptions) -> bool:
    """Whether the file's name or the flags say so."""
    flags = (options.delimiter, options.header, options.text_column, options.file_column)
    return path.suffix.lower() in TABLE_SUFFIXES or any(flag is not None for flag in flags)


def open_table(path: Path, options: DataOptions) -> Table:
    lines = partial(read_lines, path, options.encoding)
    head = _take_head((line for line in lines() if line.strip()), len)
    if path.suffix.lower() in JSON_SUFFIXES or (head and re.fullmatch(r'\s*\{\s*".*\}\s*', head[0])):
        return _json_table(path, options, head)
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    if is_table(path, options):
        delimiter = options.delimiter or (hint[1] if hint else _find_delimiter(head, path, options))
    elif len(head) > 1 and all("\t" in line.strip() for line in head):  # as Excel saves "Unicode text"
        delimiter = "\t"
    else:
        return Table(path, ["1"], False, partial(_line_rows, path, lines))

    def split() -> Iterator[tuple[int, list[str]]]:
        return islice(Splitter(lines(), delimiter, path), 1 if hint else 0, None)

    return _delimited_table(path, options, split)


def _take_head(items: Iterable[Any], size: Callable[[Any], int]) -> list[Any]:
    head, total = [], 0
    for item in islice(items, _HEAD_ROWS):
        head.append(item)
        total += size(item)
        if total > _HEAD_CHARACTERS:
            break
    return head


def _line_rows(path: Path, lines: Callable[[], Iterator[str]], tally: Tally) -> Iterator[Row]:
    for number, line in enumerate(lines(), 1):
        if line.strip():
            yield Row(f"{path}, line {number}", [line])
        else:
            tally.count("blank_lines")


def _known(cells: list[str], options: DataOptions) -> int:
    """How many of the cells are names of columns."""
    flags = (options.text_column, options.pair_column, options.label_column, options.file_column)
    given = {names.plain(flag) for flag in flags if flag is not None and not str(flag).isdecimal()} - {"none"}
    return len({names.plain(cell) for cell in cells if len(cell) < 100} & (names.KNOWN | given))


def _find_delimiter(head: list[str], path: Path, options: DataOptions) -> str:
    def evidence(delimiter: str) -> tuple[int, bool, float]:
        try:
            rows = [cells for _, cells in Splitter(head, delimiter, path) if not is_blank(cells)]
        except InputError:  # Too many columns: prose with many commas, if another delimiter fits.
            return 0, False, 0
        wide = [cells for cells in rows if len(cells) > 1]
        named = max((_known(cells, options) for cells in wide[:1]), default=0)
        named = max([named, *(count for cells in wide[:_TITLE_ROWS] if (count := _known(cells, options)) > 1)])
        titles = next((index for index, cells in enumerate(rows[:_TITLE_ROWS]) if len(cells) > 1), 0)
        throughout = len(wide) >= max(0.9 * (len(rows) - titles), min(2, len(rows)), len(rows) / 2)
        return named * (named > 1 or throughout), throughout, usual_width(wide)[1]

    found = {delimiter: evidence(delimiter) for delimiter in DELIMITERS}
    best = max(found, key=found.__getitem__)
    named, throughout, _ = found[best]
    single = head and _known(head[:1], options) and not any(mark in head[0] for mark in DELIMITERS)
    if path.suffix.lower() != ".csv" and found["\t"][1]:
        return best if named > found["\t"][0] else "\t"
    return best if named > 1 or (throughout and not single) else ""


def _find_header(rows: list[list[str]], path: Path, options: DataOptions) -> tuple[int, bool]:
    """Where the table starts, below any title, and whether its first row is a header."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    several = sum(count > 1 for count in filled) * 2 >= len(rows)
    start = next((index for index, count in enumerate(filled[:_TITLE_ROWS]) if count > 1), 0) if several else 0
    if options.header is False:
        return start, False
    for index, cells in enumerate(rows[:_TITLE_ROWS]):
        known = _known(cells, options)
        below = {cell for later in rows[index + 1 :] if later != cells for cell in later}
        fresh = all(names.as_number(cell) is None and (cell not in below or not cell) for cell in cells)
        if known > 1 or (known and fresh and (index <= start or not several) and (filled[index] > 1) >= several):
            return index, True
        if known and not several and index == 0:
            return index, True
    return start, options.header or _looks_like_header(rows[start], rows[start + 1 :], path)


def _looks_like_header(first: list[str], others: list[list[str]], path: Path) -> bool:
    """For names that we do not know: a header differs in kind from the cells below it."""
    columns = [[cells[i] for cells in others if i < len(cells) and cells[i].strip()] for i in range(len(first))]
    for is_kind in (lambda cell: names.as_number(cell) is not None, names.is_file_name):
        if any(is_kind(cell) for cell in first):
            return False
        typed = (top for top, below in zip(first, columns, strict=True) if below and all(map(is_kind, below)))
        if any(top.strip() for top in typed):
            return True
    repeated = any(top in below for top, below in zip(first, columns, strict=True))
    prose = any(sum(" " in cell.strip() for cell in below) * 2 > len(below) for below in columns)
    if prose and not repeated and all(re.fullmatch(r"\s*\w*\s*", cell) for cell in first):
        raise InputError(f"{path}: cannot tell whether {brief(first)} is a header. Give --header or --no-header.")
    return False


def _delimited_table(path: Path, options: DataOptions, split: Callable[[], Iterator[tuple[int, list[str]]]]) -> Table:
    head = _take_head((cells for _, cells in split() if not is_blank(cells)), lambda cells: sum(map(len, cells)))
    if not head:
        raise InputError(f"{path}: holds no rows.")
    start, named = _find_header(head, path, options)
    width = len(head[start]) if named else usual_width(head[start:])[0]
    columns = [cell.strip() for cell in head[start]] if named else [str(index + 1) for index in range(width)]

    def rows(tally: Tally) -> Iterator[Row]:
        seen = 0
        for number, cells in split():
            if is_blank(cells):
                tally.count("blank_lines")
                continue
            seen += 1
            if seen <= start:
                tally.skipped["title lines above the table"] += 1
            elif named and [cell.strip(" \ufeff") for cell in cells] == columns and seen > start + 1:
                tally.skipped["repeats of the header"] += 1
            elif not is_blank(cells[width:]):
                raise InputError(
                    f"{path}, line {number}: {len(cells)} cells, in a table of {width} columns. "
                    "Put quotes around text that holds the delimiter, or name the right one with --delimiter."
                )
            elif seen > start + named:
                yield Row(f"{path}, line {number}", [*cells[:width], *[None] * (width - len(cells))])

    return Table(path, columns, named, rows)


def _json_values(path: Path, options: DataOptions, head: list[str], tally: Tally) -> Iterator[tuple[str, Any]]:
    first = head[0].strip() if head else ""
    one_a_line = len(head) > 1 and first.endswith(("}", "]", '"'))
    if first.startswith(("[", "{")) and not one_a_line and (path.suffix.lower() == ".json" or len(first) == 1):
        yield from ((f"{path}, item {n}", item) for n, item in enumerate(_json_document(path, options), 1))
        return
    for where, (line,) in _line_rows(path, partial(read_lines, path, options.encoding), tally):
        yield where, parse_json(line.lstrip("\ufeff"), where, strict=False)


def _json_document(path: Path, options: DataOptions) -> list[Any]:
    value = parse_json(read_whole(path, options.encoding), path, strict=False)
    if isinstance(value, dict) and len(value) == 1 and names.plain(*value) not in names.KNOWN:
        (value,) = value.values()  # {"data": [...]}
    return value if isinstance(value, list) else [value]


def _record(value: object, where: str) -> dict[str, Any]:
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise InputError(f'{where}: must be an object such as {{"text": "..."}}, not {brief(value)}.')
    return value


def _json_table(path: Path, options: DataOptions, head: list[str]) -> Table:
    keys: dict[str, str] = {}
    for where, value in _take_head(_json_values(path, options, head, Tally()), lambda item: len(str(item))):
        for key in _record(value, where):
            keys.setdefault(names.plain(key), key)
        if len(keys) > limits.TABLE_COLUMNS:
            raise InputError(f"{where}: over the limit of {limits.TABLE_COLUMNS:,} columns.")
    if not keys:
        raise InputError(f"{path}: holds no rows.")

    def rows(tally: Tally) -> Iterator[Row]:
        for where, value in _json_values(path, options, head, tally):
            record = _record(value, where)
            loosely = {names.plain(key): cell for key, cell in record.items()}
            yield Row(where, [record.get(key, loosely.get(name)) for name, key in keys.items()])

    return Table(path, list(keys.values()), True, rows)
