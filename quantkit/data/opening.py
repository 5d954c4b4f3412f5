"""Which reader serves which task."""

from __future__ import annotations

from pathlib import Path

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError
from quantkit.data.options import DataOptions
from quantkit.data.samples import Samples
from quantkit.data.stream import SampleStream
from quantkit.data.text import read_chunks
from quantkit.data.tokenizer import load_tokenizer
from quantkit.data.windows import choose_window, read_windows


def open_samples(folder: Path, traits: Traits, options: DataOptions, *, calibration: bool = False) -> Samples:
    if traits.task != "causal-lm":
        raise InputError(f"No data reader for {traits.task} yet.")
    name = "calibration.txt" if calibration else "evaluation.txt"
    path = Path(options.data or Path(__file__).with_name("builtin") / name)
    tokenizer, window = load_tokenizer(folder), choose_window(traits, options)
    return SampleStream(
        lambda tally: read_windows(read_chunks(path, options.encoding), tokenizer, traits, options, tally),
        options,
        "window",
        scoring={"window": window, "min_context": options.min_context},
    )
