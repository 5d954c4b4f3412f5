"""The samples that every data reader yields, and their collation into batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from quantkit.architectures.traits import DECODER_INPUTS

DECODER_IDS, DECODER_MASK = DECODER_INPUTS
Inputs = dict[str, np.ndarray]
Label = int | tuple[int, ...] | float | str | None  # a class, several classes, a score or a transcript


@dataclass(frozen=True, eq=False)
class Sample:
    """A window of text, a row, an image or a clip. Confidence intervals treat each one as an independent unit."""

    inputs: Inputs  # with no batch axis and no padding
    second: Inputs | None = None  # the second text of a pair, if the two are embedded separately
    scored: np.ndarray | None = None  # for each token, whether it is a target; a causal model's first never is
    label: Label = None
    display: str = ""  # the text, or the file's path, for reports
    classes: tuple[str, ...] = ()  # for zero-shot classification, the names of the classes that `label` counts in
    more: tuple[Inputs, ...] = ()  # further texts that the models run for it, such as a question's other choices
    shared: int = 0  # how many first tokens those have in common with `inputs`, and run only once

    @property
    def all_inputs(self) -> list[Inputs]:
        return [self.inputs, *([self.second] if self.second else []), *self.more]

    @property
    def key(self) -> int:
        return fingerprint(*self.all_inputs)


class Samples(Protocol):
    """A lazy data set, whose memory does not grow with its size. Every iteration yields the same samples."""

    def __iter__(self) -> Iterator[Sample]: ...

    def estimated_count(self) -> int | None:
        """A cheap estimate of the number of samples, for a progress bar."""

    def describe(self) -> dict[str, Any]:
        """The report's "data" entry: what was read, how, and what was skipped or truncated."""


def is_text(inputs: Inputs) -> bool:
    """Whether a sample is unpadded tokens alone. The arrays of an imported graph may have token ids among others."""
    ids = inputs.get("input_ids")
    if ids is None or ids.ndim != 1 or "attention_mask" in inputs:
        return False
    return all(
        array.shape == ids.shape and array.dtype.kind in "iu" for name, array in inputs.items() if name != DECODER_IDS
    )


def token_count(batch: Inputs) -> int:
    count = np.count_nonzero(batch["attention_mask"]) if "attention_mask" in batch else batch["input_ids"].size
    return int(count + np.count_nonzero(batch.get("decoder_attention_mask", 0)))


def collate(samples: Sequence[Inputs]) -> Inputs:
    """Stack samples into a batch. Token ids are right-padded and get a mask; other inputs must have equal shapes."""
    if DECODER_IDS in samples[0] and DECODER_MASK not in samples[0]:
        sources = collate([{name: sample[name] for name in sample if name != DECODER_IDS} for sample in samples])
        targets = collate([{"input_ids": sample[DECODER_IDS]} for sample in samples])
        return sources | {DECODER_IDS: targets["input_ids"], DECODER_MASK: targets["attention_mask"]}
    if not is_text(samples[0]):
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    lengths = np.array([len(sample["input_ids"]) for sample in samples])
    mask = np.arange(lengths.max()) < lengths[:, None]
    batch = {"attention_mask": mask.astype(np.int64)}
    for name in samples[0]:
        batch[name] = np.zeros(mask.shape, np.int64)
        batch[name][mask] = np.concatenate([sample[name] for sample in samples])
    return batch


def fingerprint(*inputs: Inputs | None) -> int:
    """A hash of a sample's inputs, which identifies it regardless of order and batching."""
    return xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for each in inputs if each for array in each.values()))
