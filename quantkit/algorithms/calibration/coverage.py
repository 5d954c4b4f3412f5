"""Whether calibration data holds enough different inputs. docs/schemes.md has the measurements behind the amounts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from quantkit.algorithms.calibration.filling import distinct
from quantkit.algorithms.calibration.sample_store import BATCH_TOKENS, StoredSample, batches_filled
from quantkit.algorithms.registry import algorithms_for
from quantkit.base.words import counted
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

_MIN_IMAGES = 4
_NGRAM = 8  # a token is a repeat if the n-gram that it ends was seen before
_AUDIO_RATE, _FRAMES_A_SECOND = 16_000, 50  # wav2vec2's; a frame stands for a token
_BLANK = 0.02  # the standard deviation within a channel of a normalized image that shows nothing


def shortfall(
    samples: Sequence[StoredSample], first_input: str, uses: Sequence[tuple[TensorInfo, Settings]]
) -> str | None:
    """A warning that the samples are too few for the most demanding algorithm, or None where they are enough."""
    used = (algorithm for pair in uses for algorithm in algorithms_for(*pair) if algorithm.statistics)
    if (algorithm := max(used, key=lambda each: each.min_tokens, default=None)) is None:
        return None
    needed = algorithm.min_tokens
    arrays = (
        inputs[first_input]
        for sample in distinct(samples)
        for inputs in sample.load().all_inputs
        if first_input in inputs
    )
    if first_input == "input_ids":
        unit, ignored, found = "token", "repeated passages", _new_tokens(arrays, needed)
    elif first_input == "pixel_values":
        unit, ignored, needed = "image", "copies and blank images", _MIN_IMAGES
        found = sum(bool(image.reshape(len(image), -1).std(axis=1).max() > _BLANK) for image in arrays)
    elif first_input == "input_values":
        unit, ignored, needed = "second", "copies and silent clips", needed // _FRAMES_A_SECOND
        found = sum(clip.size for clip in arrays if np.ptp(clip)) // _AUDIO_RATE
    elif first_input == "input_features":
        unit, ignored, needed = "second", "copies and silence", needed // _FRAMES_A_SECOND
        found = sum(int(np.count_nonzero(np.ptp(clip, axis=0))) for clip in arrays) // (2 * _FRAMES_A_SECOND)
    else:
        unit, ignored, found = "row", "copies", sum(math.prod(array.shape[:-1]) for array in arrays)
    if found >= needed:
        return None
    return (
        f"Calibration has {counted(found, unit)}, not counting {ignored}, "
        f"and {algorithm.title} needs at least {counted(needed, unit)}."
    )


def varied_batches(samples: Sequence[StoredSample], first_input: str) -> float:
    """How many batches the samples fill, without copies, and for text, without repeated passages."""
    if first_input != "input_ids":
        return batches_filled(distinct(samples))
    arrays = (
        inputs[first_input] for each in distinct(samples) for inputs in each.load().all_inputs if first_input in inputs
    )
    return _new_tokens(arrays, 2**31) / BATCH_TOKENS


def _new_tokens(sequences: Iterable[np.ndarray], enough: int) -> int:
    """Count the tokens that end a new n-gram, up to about `enough`. Whole windows would hide a repeated text."""
    seen: set[bytes] = set()
    opening = 0  # a sequence's first tokens end no whole run, and count with its first
    for ids in sequences:
        runs = [ids[start : start + _NGRAM].tobytes() for start in range(max(len(ids) - _NGRAM, 0) + 1)]
        opening += (min(len(ids), _NGRAM) - 1) * (runs[0] not in seen)
        seen.update(runs)
        if len(seen) + opening >= enough:
            break
    return len(seen) + opening
