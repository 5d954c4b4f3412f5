"""Entries for a report's list of the inputs that changed most."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.base.errors import InputError
from quantkit.data import Sample
from quantkit.data.preprocess.images import load_image_processor
from quantkit.evaluation.accumulators import TopK
from quantkit.evaluation.tasks.logits import softmax

_KINDS = {"input_ids": "text", "pixel_values": "image", "input_values": "audio", "input_features": "audio"}
_CANDIDATES = 3  # of each model


def entry(sample: Sample, change: float, words: Mapping[str, str | None] | None = None) -> dict[str, Any]:
    """One item of `Scores.changed`. `words` may describe the "float" and "quantized" predictions and the "label"."""
    kind = next((kind for name, kind in _KINDS.items() if name in sample.inputs), "array")
    texts = {
        key: _encodable(text) for key, text in {"input": sample.display, **(words or {})}.items() if text is not None
    }
    return {"change": float(change), "kind": kind, **texts, "pixels": sample.inputs.get("pixel_values")}


def candidates(
    before: np.ndarray,
    after: np.ndarray,
    name: Callable[[int], str],
    to_probabilities: Callable[[np.ndarray], np.ndarray] = softmax,
) -> dict[str, Any]:
    """The part of an entry that lists both models' top candidates, from a row of each one's logits."""
    first, second = to_probabilities(before), to_probabilities(after)
    tops = (_top(each) for each in (first, second))
    listed = dict.fromkeys(index for top in tops for index in top)
    return {"candidates": [[_encodable(name(index)), float(first[index]), float(second[index])] for index in listed]}


def _top(values: np.ndarray) -> list[int]:
    kept = np.sort(np.argpartition(-values, min(_CANDIDATES, len(values)) - 1)[:_CANDIDATES])
    return list(kept[np.argsort(-values[kept], kind="stable")].tolist())


def with_thumbnails(changed: TopK, folder: Path) -> list[dict[str, Any]]:
    entries = [dict(each) for each in changed.entries]
    for each in entries:
        pixels = each.pop("pixels")
        with contextlib.suppress(InputError):  # Pixels from an .npz file may fit no processor that we know.
            if pixels is not None and (url := load_image_processor(folder).thumbnail(pixels)):
                each["thumbnail"] = url
    return entries


def _encodable(text: str) -> str:
    """File names and JSON may hold lone surrogates, which cannot be encoded in a report."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="replace")
    except UnicodeEncodeError:
        return text.encode(errors="replace").decode()
