"""Chooses the reader for a model and its data."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError
from quantkit.data.arrays import count_rows, read_arrays
from quantkit.data.media import open_media, takes_media
from quantkit.data.options import DataOptions
from quantkit.data.stream import SampleStream
from quantkit.data.texts import open_causal_text, open_rows, open_sources_and_targets
from quantkit.data.zero_shot import open_zero_shot


def open_samples(
    folder: Path, traits: Traits, options: DataOptions, *, calibration: bool = False, raw_labels: bool = False
) -> SampleStream:
    """Open the data that `options` names, as inputs for the model whose tokenizer or preprocessor is in `folder`.

    The default is the built-in sample. `calibration` has a separate one, so that no model is evaluated on its
    calibration data.
    """
    folder, split = Path(folder), "calibration" if calibration else "evaluation"
    if options.data is not None and not os.path.exists(options.data):  # noqa: PTH110 (Path.exists can raise)
        raise InputError(f"{options.data}: no such file or folder. Check the path given as --data.")
    if traits.similarity:
        return open_zero_shot(folder, traits, options, split)
    if calibration and options.data is not None and Path(options.data).is_file():
        options = replace(options, label_column="none")  # Calibration reads no labels, so none can be wrong.
    if options.min_context and not traits.is_causal_lm:
        raise InputError(f"--min-context is for causal language models, and this model's task is {traits.task}.")
    if options.is_arrays:
        path = Path(options.data)
        scoring = {"min_context": options.min_context} if traits.is_causal_lm else {}
        read = partial(read_arrays, path, traits, options, raw_labels=raw_labels)
        return SampleStream(read, options, "row", count_rows(path, traits, options), scoring)
    if takes_media(traits):
        return open_media(folder, traits, options, split)
    if not traits.takes_text:
        names = ", ".join(traits.inputs)
        raise InputError(f"This model takes arrays. Give --data an .npz file that holds {names}, from numpy.savez.")
    if traits.decoding:
        return open_sources_and_targets(folder, traits, options, split)
    return (open_causal_text if traits.is_causal_lm else open_rows)(folder, traits, options, split)
