"""Calibration samples on disk. They are drawn and batched by a hash of their content, so their order is irrelevant."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from quantkit.base import progress
from quantkit.data import DataOptions, Inputs, Sample, Samples, collate
from quantkit.data.in_memory import write_arrays
from quantkit.data.samples import DECODER_IDS, is_text

BATCH_TOKENS = 1024
BATCH_VALUES = 610_000  # of pixels or audio: four images of 224 x 224
_MIN_BATCH_FRACTION = 1 / 64  # however small the sample
_MAX_IMAGE_FRACTION = 0.6  # however large the image: it still runs alone, and one never stands for all the data
OVERSAMPLING = 8  # read this many times the data needed and sample from it, as a file's start is often uniform


@dataclass(frozen=True, order=True)
class StoredSample:
    """A sample in a scratch file. Sorted by digest, samples are shuffled, and the same way on every run."""

    digest: str
    file: Path
    batch_fraction: float
    shapes: tuple[tuple[int, ...], ...]
    padded: bool  # it may share a batch with samples of other shapes
    max_batch: int | None = None  # the model's limit on the samples in a batch

    def load(self) -> Sample:
        sample: Sample = pickle.loads(self.file.read_bytes())
        return sample


@dataclass(frozen=True)
class SampleStore:
    """The samples that were read from the data, sorted by digest."""

    samples: list[StoredSample]
    options: DataOptions
    unit: str  # what one sample is called, such as "window"

    def select(self, batch_count: float) -> list[StoredSample]:
        """The samples that fill so many batches, or with --limit, all that were read."""
        return take_batches(self.samples, batch_count if self.options.limit is None else None)

    def describe(self, used: Sequence[StoredSample]) -> dict[str, Any]:
        """The data's name, and the count and hash of the samples used, as reports record them."""
        data = self.options.data
        name = "built-in sample" if data is None else Path(data).absolute().name
        digest = xxhash.xxh3_128_hexdigest("".join(sorted(sample.digest for sample in used)).encode())
        return {"name": name, "builtin": data is None, "units": len(used), "unit": self.unit, "hash": digest}


def store_samples(
    samples: Samples, folder: Path, batch_count: float | None, max_batch: int | None = None
) -> list[StoredSample]:
    """Write enough samples to `folder` to draw so many batches from, or with None, all of them."""
    stored: list[StoredSample] = []
    room = math.inf if batch_count is None else OVERSAMPLING * batch_count
    with progress.track("Reading data", samples.estimated_count() if batch_count is None else None) as advance:
        for sample in samples:
            stored.append(_store(sample, folder / f"sample-{len(stored)}", max_batch))
            advance(1)
            if (room := room - stored[-1].batch_fraction) <= 0:
                break
    return sorted(stored)


def store_more(samples: Iterable[Sample], stem: Path, batch_count: float, max_batch: int | None) -> list[StoredSample]:
    """Write samples to files named after `stem`, until they fill so many batches."""
    stored = []
    for index, sample in enumerate(samples if batch_count > 0 else ()):
        stored.append(_store(sample, stem.with_name(f"{stem.name}-{index}"), max_batch))
        if (batch_count := batch_count - stored[-1].batch_fraction) <= 0:
            break
    return stored


def batches_filled(stored: Iterable[StoredSample]) -> float:
    return sum(sample.batch_fraction for sample in stored)


def _store(sample: Sample, file: Path, max_batch: int | None) -> StoredSample:
    file.write_bytes(pickle.dumps(sample))
    arrays = [inputs[name] for inputs in sample.all_inputs for name in sorted(inputs)]
    digest = xxhash.xxh3_128_hexdigest(b"".join(array.tobytes() for array in arrays))
    if tokens := is_text(sample.inputs):
        texts = (inputs[name] for inputs in sample.all_inputs for name in ("input_ids", DECODER_IDS) if name in inputs)
        batch_fraction = sum(ids.size for ids in texts) / BATCH_TOKENS
    else:
        batch_fraction = sum(array.size for array in arrays) / BATCH_VALUES
        batch_fraction = min(batch_fraction, _MAX_IMAGE_FRACTION) if "pixel_values" in sample.inputs else batch_fraction
    # Tokens that come with an image or a clip are padded, so their number does not keep two samples apart.
    fixed = arrays if tokens else [sample.inputs[name] for name in sorted(sample.inputs) if name != DECODER_IDS]
    shapes = tuple(array.shape for array in fixed)
    return StoredSample(
        digest,
        file,
        max(batch_fraction, _MIN_BATCH_FRACTION),
        shapes,
        tokens,
        max_batch,
    )


def take_batches(stored: Sequence[StoredSample], batch_count: float | None) -> list[StoredSample]:
    """The samples that fill so many batches, and at least one."""
    if batch_count is None:
        return list(stored)
    filled = np.cumsum([sample.batch_fraction for sample in stored])
    return list(stored[: max(int(np.searchsorted(filled, batch_count * (1 + 1e-9), side="right")), 1)])


def write_batches(stored: Iterable[StoredSample], stem: Path, tokens: int | None = None) -> list[Path]:
    """Write padded batches to .npz files named after `stem`. Texts are cut to `tokens`, if that is given."""
    files: list[Path] = []
    for members in _batches(sorted(stored, key=lambda sample: (sample.shapes, sample.digest))):
        every = sorted((inputs for member in members for inputs in member.load().all_inputs), key=is_text)
        for alike in (list(group) for _, group in itertools.groupby(every, is_text)):  # images apart from their texts
            for start in range(0, len(alike), size := members[0].max_batch or len(alike)):
                batch = collate(alike[start : start + size])
                if tokens is not None:
                    batch = {name: values[:, :tokens] for name, values in batch.items()}
                files.append(stem.with_name(f"{stem.name}-{len(files)}.npz"))
                write_arrays(files[-1], batch)
    return files


def load_inputs(file: Path) -> Inputs:
    with np.load(file) as arrays:
        return dict(arrays)


def _batches(stored: list[StoredSample]) -> Iterator[list[StoredSample]]:
    members: list[StoredSample] = []
    filled = 0.0
    for sample in stored:
        if members and (
            filled + sample.batch_fraction > 1 or not (sample.padded or sample.shapes == members[0].shapes)
        ):
            yield members
            members, filled = [], 0.0
        members.append(sample)
        filled += sample.batch_fraction
    if members:
        yield members
