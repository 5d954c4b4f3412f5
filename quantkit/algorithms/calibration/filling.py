"""More samples for a model that cannot write its own, where the user's data is thin or repeats itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from quantkit.algorithms.calibration.sample_store import StoredSample
from quantkit.data import Sample

_MAX_VARIANTS = 7  # of each image or clip
_MAX_SHIFT = 0.25  # of an axis
MEDIA_INPUTS = {
    "pixel_values": (-2, -1),
    "input_values": (-1,),
    "input_features": (-1,),
}  # and their axes of space or time


def distinct(samples: Sequence[StoredSample]) -> list[StoredSample]:
    return list({sample.digest: sample for sample in samples}.values())


def shifted_copies(samples: Sequence[StoredSample], name: str) -> Iterator[Sample]:
    """Seeded variants of images or clips. Each is shifted cyclically, and every other image is mirrored."""
    axes = MEDIA_INPUTS[name]
    for variant, stored in itertools.product(range(_MAX_VARIANTS), samples):
        inputs, random = stored.load().inputs, np.random.default_rng([variant, int(stored.digest, 16)])
        if (values := inputs.get(name)) is not None and values.ndim >= len(axes):
            shifts = [round(random.uniform(-_MAX_SHIFT, _MAX_SHIFT) * values.shape[axis]) for axis in axes]
            values = np.roll(values, shifts, axes)
            is_mirrored = name == "pixel_values" and variant % 2 == 0
            yield Sample(inputs | {name: np.ascontiguousarray(values[..., ::-1]) if is_mirrored else values})
