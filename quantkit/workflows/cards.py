"""Writing the model card and the Modelfile that go with an export. A file that the user wrote or edited is kept."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from quantkit.base import atomic
from quantkit.base.errors import InputError, warn
from quantkit.checkpoint import Checkpoint
from quantkit.formats.gguf.container import read_container
from quantkit.report import card
from quantkit.report.text import Document


def card_path(export: Path) -> Path:
    stem = export.name.removesuffix(".gguf").removesuffix(".onnx")
    return export / "README.md" if export.is_dir() else export.with_name(f"{stem}.md")


def write_card(quantized: Checkpoint, format: str, export: Path, staged_folder: Path | None = None) -> None:
    """The card of a folder goes into `staged_folder`, which will take its place."""
    file = export / "README.md" if staged_folder else card_path(export)
    if file.exists() and card.unedited_text(file) is None:
        warn(f"{file}: not quantkit's own text, so it is kept, and no model card is written.")
        if staged_folder:
            shutil.copyfile(file, staged_folder / file.name)
    else:
        atomic.write_text(staged_folder / file.name if staged_folder else file, card.model_card(quantized, format))


def own_card(export: Path) -> str:
    if (text := card.unedited_text(file := card_path(export))) is None:
        raise InputError(f"{file}: --card adds figures to an export's model card, and this one is missing or edited.")
    return text


def add_figures(export: Path, report: Document) -> None:
    atomic.write_text(card_path(export), card.with_figures(own_card(export), report))


def check_modelfile(format: str | None, export: Path) -> None:
    if format != "gguf":
        raise InputError("--modelfile is for a GGUF file. Add -o NAME.gguf.")
    if re.search(r'["\x00-\x1f]', export.name):
        raise InputError(f"{export}: a Modelfile cannot name this file. Choose a plainer name with -o.")
    if (file := export.with_suffix(".Modelfile")).exists() and card.unedited_text(file) is None:
        raise InputError(f"{file}: exists and is not quantkit's own text, so it is kept. Move it, or drop --modelfile.")


def write_modelfile(export: Path) -> None:
    atomic.write_text(export.with_suffix(".Modelfile"), card.modelfile(export.name, read_container(export).metadata))
