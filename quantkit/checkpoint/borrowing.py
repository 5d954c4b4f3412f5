"""Completing a model's own config, tokenizer and preprocessor files with those of `--config`, or of its base."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import xxhash

from quantkit.base import atomic, progress
from quantkit.base.documents import read_json_object
from quantkit.base.errors import InputError, warn
from quantkit.base.paths import cache_folder
from quantkit.checkpoint import sidecars


def completed_folder(own: Path | None, lender: Path) -> Path:
    """A folder with the model's own files, plus those that it lacks from `lender`, the `--config` model."""
    if own is None or own.resolve() == lender:
        return lender
    kept = sidecars.sidecars(own)
    if "config.json" in kept and _names_a_model(lender) and not _names_a_model(own):
        warn(f"{own / 'config.json'}: names no model_type, so that of {lender} is used in its place.")
        kept.remove("config.json")
    if not kept:
        return lender
    borrowed = _missing(own, kept, lender)
    if not borrowed:
        warn(f"--config lends only what a model lacks, so nothing of {lender} is used: {own} has its own config.json.")
        return own
    progress.note(f"Keeping {', '.join(kept)} of {own}, and borrowing {', '.join(borrowed)} from {lender}.")
    return copy_to_cache({name: own / name for name in kept} | {name: lender / name for name in borrowed})


def adapted_folder(adapter: Path, base: Path, config_changes: dict[str, Any]) -> Path:
    """A folder with the files that were saved with an adapter, such as its tokenizer, and the rest from its base."""
    own = [] if adapter.resolve() == base.resolve() else sidecars.sidecars(adapter)
    if not own and not config_changes:
        return base
    rest = _missing(adapter, own, base) if own else sidecars.sidecars(base)
    if not config_changes.get("architectures", ["Model"])[0].endswith("Model"):  # a head takes the place of pooling
        pipeline, modules = sidecars.matching(base, sidecars.PIPELINE_FILES), sidecars.module_folders(base)
        rest = [name for name in rest if base / name not in pipeline and (base / name).parent not in modules]
    files = {name: adapter / name for name in own} | {name: base / name for name in rest}
    if not config_changes:
        return copy_to_cache(files)
    with atomic.temporary_folder() as scratch:
        config = read_json_object(files["config.json"]) | config_changes
        (scratch / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        return copy_to_cache(files | {"config.json": scratch / "config.json"})


def _json_or_empty(file: Path) -> dict[str, Any]:
    return read_json_object(file) if file.is_file() else {}


def _names_a_model(folder: Path) -> bool:
    """Whether config.json describes a model. A training script's settings are often saved under that name too."""
    return not {"model_type", "architecture"}.isdisjoint(_json_or_empty(folder / "config.json"))


def _missing(own: Path, kept: list[str], lender: Path) -> list[str]:
    """The files to take from `lender`. Sets that belong together, such as a tokenizer's files, are never mixed."""
    excluded: list[str] = []
    if sidecars.matching(own, sidecars.VOCABULARY_FILES):
        excluded += [*sidecars.VOCABULARY_FILES, *sidecars.TOKENIZER_FILES]
    if sidecars.matching(own, sidecars.TEMPLATE_FILES) or _json_or_empty(own / "tokenizer_config.json").get(
        "chat_template"
    ):
        excluded += sidecars.TEMPLATE_FILES
    if sidecars.matching(own, sidecars.PROCESSOR_FILES):
        excluded += sidecars.PROCESSOR_FILES
    ours, theirs = (_json_or_empty(folder / "config.json").get("architectures") for folder in (own, lender))
    # An embedder's pooling would take the place of the head that was trained on top of it.
    if "modules.json" in kept or ("config.json" in kept and ours and ours != theirs):
        excluded += sidecars.PIPELINE_FILES
    skipped = set(sidecars.matching(lender, excluded))
    modules = sidecars.module_folders(lender) if lender / "modules.json" in skipped else []
    return [
        name
        for name in sidecars.sidecars(lender)
        if name not in kept and lender / name not in skipped and (lender / name).parent not in modules
    ]


def copy_to_cache(files: dict[str, Path]) -> Path:
    """Copy the files into one cache folder, named after their content."""
    content = {name: sidecars.checksum(file) for name, file in sorted(files.items())}
    folder = cache_folder() / "configs" / xxhash.xxh3_64_hexdigest(ascii(content).encode())
    if {name: sidecars.checksum(folder / name) for name in sidecars.sidecars(folder)} == content:
        return folder
    try:
        with atomic.staged_folder(folder) as staged:
            for name, file in files.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, staged / name)
    except InputError as error:
        if not folder.is_dir():  # or else another run has just copied the same files
            raise InputError(f"{error} QUANTKIT_CACHE moves it.") from error
    return folder
