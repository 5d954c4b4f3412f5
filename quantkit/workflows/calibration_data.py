"""Choosing what to calibrate on: the user's samples, those that fill in for what they lack, and a few held out."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.algorithms.base import Statistic
from quantkit.algorithms.calibration import coverage, filling, own_text, sample_store
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.pipeline import Choices
from quantkit.algorithms.calibration.provenance import options_note
from quantkit.algorithms.calibration.sample_store import BATCH_TOKENS, SampleStore, StoredSample, batches_filled
from quantkit.algorithms.registry import statistics_for
from quantkit.architectures.build import LoadedModel
from quantkit.base import progress
from quantkit.base.errors import InputError, muting_warnings, warn
from quantkit.base.words import counted, plural
from quantkit.data import DataOptions, Sample, decoding_within, open_samples
from quantkit.data.preprocess.tokenizer import has_tokenizer
from quantkit.data.preprocess.windows import choose_window
from quantkit.evaluation.own_outputs import with_own_outputs
from quantkit.evaluation.tasks import Task
from quantkit.quant.settings import Settings

# How much data is used without --limit, in batches of 1,024 tokens or four images.
BATCHES_FOR_HESSIANS = 16  # GPTQ
_BATCHES_FOR_HISTOGRAMS = 16  # static activation ranges
_BATCHES_FOR_CHANNEL_STATISTICS = 4  # SmoothQuant
_HELD_OUT_BATCHES = 1
_MAX_HELD_OUT_SHARE = 1 / 8  # of data that has no samples to spare
_THIN = 1 / 2  # data that fills less than this share of the batches is filled up
_SAMPLE_NAMES = {
    "causal-lm": "window",
    "image-classification": "image",
    "object-detection": "image",
    "zero-shot-image-classification": "image",
    "speech-ctc": "clip",
    "speech-seq2seq": "clip",
}


@dataclass(frozen=True)
class CalibrationData:
    store: SampleStore
    given: list[StoredSample]  # the user's, or the built-in sample's
    added: list[StoredSample]  # the model's own text, or what fills up thin data
    held_out: list[StoredSample]
    unwritten: bool = False  # whether blank windows still stand for the model's own text, to estimate its cost by

    def written(self, loaded: LoadedModel, context: CalibrationContext) -> CalibrationData:
        """With no given samples, those held out are the model's own too."""
        if not self.unwritten:
            return self
        blanks = self.added if self.given else [*self.added, *self.held_out]
        length = _own_window(loaded, self.store.options)
        windows = own_text.write_windows(loaded.network, loaded.folder, range(len(blanks)), length, context)
        stored, count = sample_store.store_more(windows, context.folder / "own", math.inf, None), len(self.added)
        return CalibrationData(self.store, self.given, stored[:count], self.held_out if self.given else stored[count:])

    @property
    def used(self) -> list[StoredSample]:
        return [*self.given, *self.added]

    def batch_files(self, context: CalibrationContext) -> list[Path]:
        return sample_store.write_batches(self.used, context.folder / "calibration")

    def notes(self, context: CalibrationContext) -> dict[str, Any]:
        """What the output records about its calibration data. The scratch folder is beside the output."""
        summary = self.store.describe(self.given or self.added) | (
            {"added_units": len(self.added)} if self.given and self.added else {}
        )
        summary |= {} if self.given else {"name": "the model's own text"}
        return {"calibration": summary} | options_note(self.store.options, context.folder.parent)


def default_batches(loaded: LoadedModel, chosen: Mapping[str, Settings]) -> int:
    """The batches of calibration data that the chosen algorithms need, or 0 if they need none."""
    needs = [
        (loaded.tensors[name], statistics_for(loaded.tensors[name], settings)) for name, settings in chosen.items()
    ]
    if any(Statistic.GRADIENTS & statistics for _, statistics in needs):
        return 2 * BATCHES_FOR_HESSIANS
    if any(Statistic.HESSIAN in statistics and tensor.role != "conv" for tensor, statistics in needs):
        return BATCHES_FOR_HESSIANS  # a convolution needs fewer, as each pixel adds a row to its Hessian
    if any(Statistic.HISTOGRAM in statistics for _, statistics in needs):
        return _BATCHES_FOR_HISTOGRAMS
    return _BATCHES_FOR_CHANNEL_STATISTICS if any(statistics for _, statistics in needs) else 0


def read_samples(
    loaded: LoadedModel,
    options: DataOptions,
    context: CalibrationContext,
    batch_count: float,
    calibration: bool = True,
    task: Task | None = None,
) -> SampleStore:
    """Read the data into scratch files: enough to fill `batch_count`, or what --limit asks for.

    With a `task`, the samples are those that it scores.
    """
    traits = loaded.network.traits
    samples = task.samples(options) if task else open_samples(loaded.folder, traits, options, calibration=calibration)
    with decoding_within(context.memory):
        wanted = batch_count if options.limit is None else None
        if wanted and loaded.network.traits.decoding:  # each sample may take a generation, so fewer are drawn from
            wanted *= 2 / sample_store.OVERSAMPLING
        complete = with_own_outputs(samples, loaded.network, context.backend, context.memory)
        stored = sample_store.store_samples(complete, context.folder, wanted, loaded.network.traits.max_batch)
    if options.data is None and samples.describe().get("smoke_test"):
        warn("No --data was given, and the built-in images and sounds are synthetic. Accuracy may suffer on real ones.")
    elif options.data is None:
        progress.note("No --data was given, so the built-in sample is used. Your own data serves better.")
    return SampleStore(stored, options, (task and task.unit) or _SAMPLE_NAMES.get(traits.task, "row"))


def choose_data(
    loaded: LoadedModel,
    choices: Choices,
    batch_count: int,
    own_share: float,
    options: DataOptions,
    context: CalibrationContext,
    holds_out: bool,
) -> CalibrationData:
    """With an `own_share`, a language model is to write its own text, and another model's thin data is filled up."""
    writes = own_share > 0 and own_text.can_write(loaded.network)
    if writes and options.data is None:
        progress.note("No --data was given, so the model writes its own calibration text.")
        count = options.limit or 2 * batch_count * BATCH_TOKENS // _own_window(loaded, options)
        spare = min(count, math.ceil(_HELD_OUT_BATCHES * BATCH_TOKENS / _own_window(loaded, options)))
        blanks = _blank_windows(loaded, count + spare, options, context)
        return CalibrationData(SampleStore([], options, "window"), [], blanks[:count], blanks[count:], unwritten=True)
    wanted = 2 * batch_count * (1 - own_share) if writes else batch_count
    store = read_samples(loaded, options, context, wanted)
    given, held_out = _split_off_held_out(loaded, store, wanted, context) if holds_out else (store.select(wanted), [])
    if len(given) < len(store.samples):
        progress.note(
            f"Calibrating on {len(given)} {plural(store.unit)}, sampled from the data's first {len(store.samples):,}. "
            "--limit N takes the first N."
        )
    added: list[StoredSample] = []
    if writes:
        added = own_windows_beside(loaded, given if options.limit else wanted, own_share, options, context)
    else:
        warn_if_too_little_data(loaded, choices, store, given)
        if own_share and options.limit is None and options.data is not None:
            added = _fill_up(loaded, given, wanted, options, context)
    if writes and batches_filled(added) * BATCH_TOKENS < 2 * own_text.WINDOW:
        warn_if_too_little_data(loaded, choices, store, given)
    return CalibrationData(store, given, added, held_out, unwritten=writes)


def own_windows_beside(
    loaded: LoadedModel,
    given: Sequence[StoredSample] | float,
    share: float,
    options: DataOptions,
    context: CalibrationContext,
) -> list[StoredSample]:
    """Blank windows that make up `share` of all the text, beside the given samples, or beside so many batches."""
    batches = batches_filled(given) if isinstance(given, Sequence) else given
    count = math.ceil(batches * share / (1 - share) * BATCH_TOKENS / _own_window(loaded, options) - 1e-6)
    progress.note(f"The model writes {counted(count, 'window')} of calibration text itself.")
    return _blank_windows(loaded, count, options, context)


def _own_window(loaded: LoadedModel, options: DataOptions) -> int:
    return choose_window(loaded.network.traits, options, own_text.WINDOW)


def _blank_windows(
    loaded: LoadedModel, count: int, options: DataOptions, context: CalibrationContext
) -> list[StoredSample]:
    blank = Sample({"input_ids": np.zeros(_own_window(loaded, options), np.int64)})
    return sample_store.store_more([blank], context.folder / "blank", math.inf, None) * count


def _split_off_held_out(
    loaded: LoadedModel, store: SampleStore, batch_count: float, context: CalibrationContext
) -> tuple[list[StoredSample], list[StoredSample]]:
    """The samples to calibrate on, and others. Those follow the first --limit samples, or are taken from the rest."""
    given, limit = store.select(batch_count), store.options.limit
    spare = store.samples[len(given) :]
    if limit is not None:
        with contextlib.suppress(InputError), muting_warnings():  # what lies past the limit need not be valid
            following = _samples(loaded, replace(store.options, limit=2 * limit), context, limit)
            spare = sample_store.store_more(
                following, context.folder / "held-out", _HELD_OUT_BATCHES, loaded.network.traits.max_batch
            )
    elif not spare and (count := int(len(given) * _MAX_HELD_OUT_SHARE)):
        spare = sample_store.take_batches(given[::-1][:count], _HELD_OUT_BATCHES)
        given = given[: -len(spare)]
    seen = {sample.digest for sample in given}
    fresh = [sample for sample in filling.distinct(spare) if sample.digest not in seen]
    return given, fresh and sample_store.take_batches(fresh, _HELD_OUT_BATCHES)


def _samples(
    loaded: LoadedModel, options: DataOptions, context: CalibrationContext, skipped: int = 0
) -> Iterable[Sample]:
    samples = open_samples(loaded.folder, loaded.network.traits, options, calibration=True)
    return itertools.islice(with_own_outputs(samples, loaded.network, context.backend, context.memory), skipped, None)


def _fill_up(
    loaded: LoadedModel,
    given: list[StoredSample],
    batch_count: float,
    options: DataOptions,
    context: CalibrationContext,
) -> list[StoredSample]:
    """The built-in text, or variants of the images or clips, where the data is thin or repeats itself."""
    traits, first = loaded.network.traits, loaded.network.traits.inputs[0]
    if (room := _THIN * batch_count - coverage.varied_batches(given, first)) <= 0:
        return []
    if first in filling.MEDIA_INPUTS and not traits.outputs:
        more: Iterable[Sample] = filling.shifted_copies(filling.distinct(given), first)
    elif traits.takes_text and has_tokenizer(loaded.folder):
        more = _samples(loaded, DataOptions(window=options.window), context)
    else:
        return []
    with muting_warnings():
        added = sample_store.store_more(more, context.folder / "added", room, traits.max_batch)
    kind = "shifted and mirrored copies" if first in filling.MEDIA_INPUTS else "built-in texts"
    progress.note(
        f"The data is thin or repeats itself, so {len(added)} {kind} are added. --own-text 0 leaves them out."
    )
    return added


def warn_if_too_little_data(
    loaded: LoadedModel, choices: Choices, store: SampleStore, used: Sequence[StoredSample], remark: str = ""
) -> None:
    pairs = [(loaded.tensors[name], settings) for name, candidates in choices.items() for settings in candidates]
    if shortfall := coverage.shortfall(used, loaded.network.traits.inputs[0], pairs):
        limited = store.options.limit == len(store.samples)
        remedy = "Give a larger --limit, and varied data." if limited else "Give more varied --data."
        warn(f"{shortfall} With less, the model can lose much accuracy. {remark}{remedy}")
