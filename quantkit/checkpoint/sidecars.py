"""The small files beside the weights that a model needs to run: config, tokenizer and preprocessor."""

from __future__ import annotations

import shutil
from pathlib import Path, PurePosixPath

import xxhash

from quantkit.base.documents import marked_encoding, read_json
from quantkit.base.errors import InputError, brief

NAMES = (
    "added_tokens.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "feature_extractor_config.json",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "sentencepiece.bpe.model",
    "source.spm",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "target.spm",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
MODULE_FILES = ("config.json", "model.safetensors")


def inside(folder: Path, name: object, named_by: Path) -> Path:
    """The path that a model's own file names, which may not lead out of its folder."""
    if not isinstance(name, str) or len(name) > 250 or not name.isprintable():
        raise InputError(f"{named_by}: {brief(name)} is not a file name.")
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name:
        raise InputError(f"{named_by}: {brief(name)} lies outside the model's folder.")
    return folder / path


def sidecars(folder: Path | None) -> list[str]:
    """Their names within `folder`, with those of a sentence-transformers pipeline's modules."""
    if folder is None:
        return []
    paths = [folder / name for name in NAMES]
    listing = folder / "modules.json"
    modules = read_json(listing) if listing.is_file() else []
    for module in modules if isinstance(modules, list) else []:
        if isinstance(module, dict) and (place := inside(folder, module.get("path", ""), listing)) != folder:
            paths += [place / name for name in MODULE_FILES]
    return sorted({path.relative_to(folder).as_posix() for path in paths if path.is_file()})


def copy_sidecars(folder: Path | None, target: Path) -> None:
    for name in sidecars(folder):
        assert folder is not None
        (target / name).parent.mkdir(exist_ok=True, parents=True)
        shutil.copyfile(folder / name, target / name)


def checksum(path: Path) -> str:
    """Of a text file's content, whatever its byte-order mark and line ends, which Git and editors change."""
    raw = path.read_bytes()
    if path.suffix in (".json", ".txt", ".jinja"):
        if encoding := marked_encoding(raw):
            raw = raw.decode(encoding, "replace").encode()
        raw = raw.replace(b"\r\n", b"\n")
    return xxhash.xxh3_64_hexdigest(raw)
