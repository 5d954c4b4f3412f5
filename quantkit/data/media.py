"""Reads images and audio from a folder, a table that lists files, one file, or the synthetic sample."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError
from quantkit.data.options import DataOptions
from quantkit.data.preprocess import audio, images
from quantkit.data.preprocess.log_mel import LogMelProcessor
from quantkit.data.readers.columns import Columns, declined
from quantkit.data.readers.dataset_folders import open_dataset
from quantkit.data.readers.folders import ListedFiles, list_folder
from quantkit.data.readers.labels import Classes, count_unlabelled, label_parser
from quantkit.data.readers.records import Record
from quantkit.data.readers.tables import open_table
from quantkit.data.readers.text import open_binary
from quantkit.data.samples import Inputs, Sample
from quantkit.data.stream import ReadLog, SampleStream
from quantkit.data.synthetic import synthetic_clip, synthetic_image

_METADATA = ("metadata.csv", "metadata.jsonl")  # the datasets library's names for a folder's table


@dataclass(frozen=True)
class Modality:
    """How to read, preprocess and synthesize the files of one modality: images or audio."""

    unit: str
    suffixes: tuple[str, ...]
    read: Callable[[Path], Any]
    prepare: Callable[[Any, object], Inputs]
    synthesize: Callable[[str], Any]
    synthetic_count: int


def takes_media(traits: Traits) -> bool:
    return not traits.takes_raw_tensors and traits.inputs[0] in ("pixel_values", "input_values", "input_features")


def modality_for(folder: Path, traits: Traits) -> Modality:
    if traits.inputs[0] != "pixel_values":
        processor = (audio.AudioProcessor if traits.inputs[0] == "input_values" else LogMelProcessor)(folder)
        return Modality("clip", audio.SUFFIXES, audio.read_audio, processor, synthetic_clip, 8)
    return Modality(
        "image", images.SUFFIXES, images.read_image, images.load_image_processor(folder), synthetic_image, 32
    )


def data_path(options: DataOptions) -> Path:
    """The data's file or folder, or the folder's own table."""
    path = Path(options.data)
    return next((path / name for name in _METADATA if (path / name).is_file()), path)


def open_media(folder: Path, traits: Traits, options: DataOptions, split: str) -> SampleStream:
    modality = modality_for(folder, traits)
    if options.data is None:
        return _synthetic(modality, options, split)
    parse_label, label_names = label_parser(traits, options)
    label_names = () if traits.is_embedder else label_names
    path = data_path(options)
    records: Callable[[ReadLog], Iterator[Record]]
    by_class = traits.is_classifier and not declined(options.label_column)
    classes = Classes(traits, options) if by_class else None
    count: int | None
    if path.suffix.lower() in modality.suffixes and not path.is_dir():
        records, labelled, count = lambda log: iter([Record(str(path), path)]), False, 1
    elif table := open_dataset(path, modality.suffixes, options, split) if path.is_dir() else open_table(path, options):
        layout = Columns(table, options, split != "calibration").files(label_names, classes)
        records, labelled, count = layout.records, layout.labelled, table.estimate
    else:
        listing = list_folder(path, modality.suffixes, classes, options.limit)
        records, labelled, count = listing.records, listing.labels is not None, len(listing.files)

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        listed = ListedFiles(path if path.is_dir() else path.parent)
        for record in records(log):
            with _file_of(record, listed) as (file, display):
                label = (
                    count_unlabelled(parse_label(record.label, record.where), record.label, log) if labelled else None
                )
                inputs = modality.prepare(modality.read(file), file)
                log.update_hash(_file_digest(file))
            yield Sample(inputs, label=label, display=display)

    return SampleStream(read, options, modality.unit, count)


@contextmanager
def _file_of(record: Record, listed: ListedFiles) -> Iterator[tuple[Path, str]]:
    """A record's file, and its name for reports. A Parquet or Arrow cell may hold the file's bytes."""
    content = record.main.get("bytes") if isinstance(record.main, dict) else record.main
    if not isinstance(content, bytes):
        file = record.main if isinstance(record.main, Path) else listed.find(record.main, record.where)
        yield file, str(file)
        return
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cell")).write_bytes(content)
        try:
            yield file, record.where
        except InputError as error:
            raise InputError(str(error).replace(str(file), record.where)) from error


def _synthetic(modality: Modality, options: DataOptions, split: str) -> SampleStream:
    def read(log: ReadLog) -> Generator[Sample, None, None]:
        for number in range(1, modality.synthetic_count + 1):
            name = f"synthetic {modality.unit} {number}"
            log.update_hash(split, name)
            yield Sample(modality.prepare(modality.synthesize(f"{split} {number}"), name), display=name)

    return SampleStream(read, options, modality.unit, modality.synthetic_count, synthetic=True)


def _file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with open_binary(path) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
