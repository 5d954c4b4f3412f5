"""Data that a program holds as lists or arrays. It is written to a temporary file, so the usual readers check it."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.base.errors import InputError, brief

_NAME = "data in memory"
_AMBIGUOUS = (
    "`data` has a tuple of arrays, which could be inputs, labels or samples. Give one array, or a dict of arrays by "
    'input, as in {"x": x, "labels": y}.'
)


class InMemoryData(os.PathLike[str]):
    """The path of the file, which lasts as long as this does."""

    def __init__(self, data: object) -> None:
        folder = Path(tempfile.mkdtemp(prefix="quantkit-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path = _write(data, folder)

    def __fspath__(self) -> str:
        return str(self._path)

    def __str__(self) -> str:
        return _NAME

    def __reduce__(self) -> tuple[type[Path], tuple[Path]]:
        return Path, (self._path,)


def is_in_memory(data: object) -> bool:
    return isinstance(data, Iterable) and not isinstance(data, str | bytes | os.PathLike)


def is_image(value: object) -> bool:
    return hasattr(value, "getbands")  # a PIL image


def as_array(values: Any) -> np.ndarray:
    """An array from a NumPy array, a torch tensor, or nested lists of those or of numbers."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return np.asarray((values.float() if values.is_floating_point() else values).numpy())
    try:
        is_nested = isinstance(values, list | tuple) and values and hasattr(values[0], "detach")
        array = np.stack(list(map(as_array, values))) if is_nested else np.asarray(values)
    except ValueError as error:
        raise InputError("The samples of an input differ in shape. Pad them to one.") from error
    if array.dtype.kind not in "biufU":
        raise InputError(f"Expected an array of numbers, not of {array.dtype}.")
    return array


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file. numpy.savez cannot take an array named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write(data: Any, folder: Path) -> Path:
    """Arrays become an .npz file. Texts, pairs, rows, files and images become a table in JSON Lines."""
    if hasattr(data, "columns") and hasattr(data, "to_dict"):  # a pandas frame, which would iterate over its names
        data = {name: list(data[name]) for name in data.columns}
    if _is_tuple_of_arrays(data):
        raise InputError(_AMBIGUOUS)
    if not isinstance(data, Mapping):
        data = data if hasattr(data, "ndim") else list(data)
        if getattr(data, "ndim", 1) == 0 or not len(data):
            raise InputError("`data` holds no samples.")
        data = _columns(data)
    if not data or not all(hasattr(column, "__len__") and not isinstance(column, str) for column in data.values()):
        raise InputError("`data` as a dict needs a list or an array under each name, with an entry for each sample.")
    if len(lengths := {len(column) for column in data.values()}) > 1 or not min(lengths):
        raise InputError(f"The columns of `data` must be of one length and not empty, not {brief(sorted(lengths))}.")
    if all(_holds_numbers(column) for name, column in data.items() if name not in ("label", "labels")):
        write_arrays(path := folder / f"{_NAME}.npz", {str(name): as_array(column) for name, column in data.items()})
        return path
    with (path := folder / f"{_NAME}.jsonl").open("w", encoding="utf-8") as file:
        for cells in zip(*data.values(), strict=True):
            row = {str(name): cell for name, cell in zip(data, cells, strict=True)}
            print(json.dumps(row, default=lambda value: _cell(value, folder)), file=file)
    return path


def _columns(rows: Any) -> dict[str, Any]:
    first = rows[0]
    if isinstance(first, tuple | list) and _is_tuple_of_arrays(tuple(first)):  # as a DataLoader gives
        raise InputError(_AMBIGUOUS)
    if isinstance(first, Mapping):
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError("If one row of `data` is a dict, all must be.")
        return {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}
    if isinstance(first, tuple | list) and first and isinstance(first[0], str):
        if not all(isinstance(row, tuple | list) and [type(each) for each in row] == [str, str] for row in rows):
            raise InputError(
                'A row of `data` that is a tuple must be two texts. Give labels in dicts, as {"text", "label"}.'
            )
        return {"sentence1": [row[0] for row in rows], "sentence2": [row[1] for row in rows]}
    if isinstance(first, list) and first and isinstance(first[0], Mapping):
        return {"messages": rows}
    if isinstance(first, str):
        return {"text": rows}
    return {"file" if is_image(first) or isinstance(first, os.PathLike) else "input": rows}


def _is_tuple_of_arrays(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and getattr(value[0], "ndim", 0) > 0


def _holds_numbers(column: Any) -> bool:
    first = column
    while isinstance(first, list | tuple) and first:
        first = first[0]
    kind = getattr(getattr(first, "dtype", None), "kind", "f" if hasattr(first, "detach") else None)
    return isinstance(first, int | float) or (kind is not None and kind in "biuf")


def _cell(value: Any, folder: Path) -> Any:
    if is_image(value):
        with tempfile.NamedTemporaryFile(suffix=".tiff", dir=folder, delete=False) as file:
            value.save(file, "TIFF")  # which holds every mode without loss
        return Path(file.name).name
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    if not hasattr(value, "tolist"):
        raise InputError(f"`data` holds a {type(value).__name__}, which is not text, a number, a path or an image.")
    return value.tolist()
