"""Images with the names of classes, for a model that embeds both images and texts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantkit.architectures.traits import Traits
from quantkit.base import progress
from quantkit.base.errors import InputError, warn
from quantkit.data.media import data_path, open_media
from quantkit.data.options import DataOptions
from quantkit.data.preprocess import images
from quantkit.data.preprocess.sentences import SentenceEncoder
from quantkit.data.readers import names
from quantkit.data.readers.columns import Columns, declined
from quantkit.data.readers.dataset_folders import open_dataset
from quantkit.data.readers.folders import walk
from quantkit.data.readers.labels import given_names
from quantkit.data.readers.tables import open_table
from quantkit.data.samples import Inputs, Sample
from quantkit.data.stream import ReadLog, SampleStream

PROMPT = "This is a photo of {}."  # as in transformers' pipeline
_MAX_CLASSES = 25_000
_BUILTIN_CLASSES = (
    "a person", "a crowd", "a dog", "a cat", "a bird", "a fish", "a horse", "an insect", "a reptile", "a wild animal",
    "a flower", "a tree", "fruit", "a meal", "a drink", "a car", "a boat", "an aircraft", "a bicycle", "a building",
    "a street", "a room", "furniture", "a tool", "a machine", "a musical instrument", "clothing", "a toy", "a screen",
    "a document", "a landscape", "an abstract pattern",
)  # fmt: skip


class TextInputs:
    """Tokenizes texts for the text tower."""

    def __init__(self, folder: Path, traits: Traits) -> None:
        self._encoder = SentenceEncoder(folder, traits, DataOptions())
        self._padded_length = traits.max_tokens if traits.similarity and traits.similarity.pads_text else None

    def __call__(self, text: str) -> Inputs:
        inputs, _, is_cut = self._encoder.encode(text.strip())
        if is_cut:
            warn(f"A text was cut to the model's {self._encoder.window:,} tokens.")
        if self._padded_length is None:
            return inputs
        tokenizer, ids = self._encoder.tokenizer, inputs["input_ids"]
        if (padding := tokenizer.special_id("pad")) is None:
            raise InputError(f"{tokenizer.folder}: the tokenizer has no pad token. Check tokenizer_config.json.")
        return {"input_ids": np.pad(ids, (0, self._padded_length - len(ids)), constant_values=padding)}

    def of_class(self, name: str) -> Inputs:
        return self(PROMPT.format(name.replace("_", " ")))


def class_names(labels: str | Path | Sequence[str]) -> tuple[str, ...]:
    """The classes that --labels names."""
    given = given_names(labels) if isinstance(labels, str | Path) else list(labels)
    if (
        not isinstance(given, list)
        or not 2 <= len(given) <= _MAX_CLASSES
        or not all(isinstance(n, str) and n.strip() for n in given)
    ):
        raise InputError(
            f"For zero-shot classification, --labels must name 2 to {_MAX_CLASSES:,} classes, such as cat,dog."
        )
    return tuple(given)


def open_zero_shot(folder: Path, traits: Traits, options: DataOptions, split: str) -> SampleStream:
    """Each sample is an image. Its `second` is the prompt of each class in turn, which calibration runs too."""
    if options.is_arrays:
        raise InputError(f"{options.data}: this model takes images and the names of classes. Give a folder or a table.")
    classes = _names_in_data(options, split) if options.labels is None else class_names(options.labels)
    if not classes:
        classes, options = _BUILTIN_CLASSES, replace(options, label_column="none")
        progress.note(f"No classes are named, so {len(classes)} everyday ones are used. Name your own with --labels.")
    classifier = Traits("image-classification", traits.inputs[:1], labels=classes)
    stream, texts = open_media(folder, classifier, replace(options, labels=None), split), TextInputs(folder, traits)

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        log.update_hash(classes)
        log.details["classes"] = len(classes)
        for index, sample in enumerate(stream.read(log)):
            yield replace(sample, second=texts.of_class(classes[index % len(classes)]), classes=classes)

    return replace(stream, read=read)


def _names_in_data(options: DataOptions, split: str) -> tuple[str, ...]:
    """The names in a table's label column, or those of a folder's subfolders. Empty if there are not two."""
    if options.data is None or declined(options.label_column):
        return ()
    path = data_path(options)
    if path.suffix.lower() in images.SUFFIXES and not path.is_dir():
        return ()
    if table := open_dataset(path, images.SUFFIXES, options, split) if path.is_dir() else open_table(path, options):
        cells = (record.label for record in Columns(table, options).files(names.CLASS).records(ReadLog()))
    else:
        cells = (
            file.relative_to(path).parts[0] for file in walk(path, images.SUFFIXES, Counter()) if file.parent != path
        )
    found = {str(cell).strip() for cell in cells if not names.is_missing(cell)}
    if found and all(names.as_number(name) is not None for name in found):
        warn(f"{path}: its labels are numbers, so accuracy is not measured. Give their names in order with --labels.")
        return ()
    return class_names(sorted(found)) if len(found) > 1 else ()
