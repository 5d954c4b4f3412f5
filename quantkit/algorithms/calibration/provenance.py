"""The data flags that a quantized model records, from which a suggested command calibrates on the same samples."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.locate import QUANTIZED_STEM
from quantkit.data import DATA_KEYS, DataOptions
from quantkit.data.in_memory import InMemoryData

_NOTE = "data_options"


def given_options(options: DataOptions) -> dict[str, Any]:
    """The data options that differ from their defaults, with a Path for each that names a file."""
    given = {key: value for key, value in vars(options).items() if value != getattr(DataOptions(), key)}
    if isinstance(options.data, InMemoryData):
        given["data"] = str(options.data)  # its file is temporary
    files = [key for key in ("data", "labels") if key in given and os.path.exists(given[key])]  # noqa: PTH110
    return given | {key: Path(given[key]) for key in files}


def options_note(options: DataOptions, start: Path) -> dict[str, Any]:
    """The options as the output records them. Paths are relative to `start`, the folder that holds the output."""
    recorded = given_options(options)
    for key, value in recorded.items():
        if isinstance(value, Path):
            recorded[key] = value.absolute().as_posix()
            with contextlib.suppress(ValueError):  # on another Windows drive
                recorded[key] = Path(os.path.relpath(value.parent.resolve() / value.name, start)).as_posix()
        elif hasattr(value, "__index__") and not isinstance(value, bool):  # JSON takes no NumPy integer
            recorded[key] = int(value)
    return {_NOTE: recorded} if recorded else {}


def recorded_options(quantized: Checkpoint) -> dict[str, Any] | None:
    """The data options that a model was calibrated or traced with. None if it was not, or if that data is gone."""
    notes = quantized.record.notes if quantized.record else {}
    summary, recorded = notes.get("calibration"), notes.get(_NOTE)
    if not isinstance(recorded, Mapping):  # the first release kept only the data's name
        if not isinstance(summary, Mapping):
            return None
        recorded = {} if summary.get("builtin") else {"data": summary.get("name")}
    options = {key: value for key, value in recorded.items() if key in DATA_KEYS}
    weights = quantized.location.weights
    folder = weights.parent.resolve()
    is_in_output_folder = quantized.location.folder == weights.parent or weights.name.startswith(f"{QUANTIZED_STEM}.")
    starts = (folder.parent, folder) if is_in_output_folder else (folder,)
    for key in options.keys() & {"data", "labels"}:
        places = (start / str(options[key]) for start in (*starts, Path()))
        if found := next(filter(os.path.exists, places), None):
            options[key] = found
        elif key == "data":
            return None
    return options
