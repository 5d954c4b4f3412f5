"""From a diagnosis to the commands that are worth trying next."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.architectures.build import Built
from quantkit.base.shell import command_line
from quantkit.base.units import format_size
from quantkit.checkpoint import Checkpoint
from quantkit.quant.recipe import pattern_for
from quantkit.workflows.choices import capacity_for

_MOST_KEPT = 4
_WORTH_KEEPING = 0.15  # of the error, for all the kept layers together
_CHEAP = 2  # a layer's share of the error is so many times what keeping it adds to the size


@dataclass(frozen=True)
class Layer:
    name: str
    scheme: str
    activations: str
    transforms: list[str]
    bytes: int
    error: float  # of the model's output, with this layer alone quantized
    share: float
    weights_share: float
    activations_share: float
    weight_sqnr_db: float  # both at the layer's own output
    activation_sqnr_db: float | None
    weight_outlier: float | None  # the largest size over the root mean square, before any transform
    input_outlier: float | None


@dataclass(frozen=True)
class Suggestion:
    why: str
    command: str


def suggestions(
    original: Built,
    quantized: Checkpoint,
    model: str,
    layers: Sequence[Layer],
    data_options: Mapping[str, Any],
    architecture: object,
) -> list[Suggestion]:
    """The most promising first. `model` is the quantized one as the user named it, and `layers` are ranked."""
    assert quantized.record is not None
    location, record = original.checkpoint.location, quantized.record
    source = [location.hub_id, "--revision", location.revision] if location.hub_id else [_near(location.weights)]
    if record.notes.get("borrowed_config") and location.folder:
        source += ["--config", _near(location.folder)]
    if isinstance(architecture, str):
        source += ["--architecture", architecture]
    data = _data_words(data_options)
    again = ["--recipe", model, *(data if "calibration" in record.notes else [])]
    afresh = [*(["--target", record.recipe["target"]] if "target" in record.recipe else []), *data]
    afresh += [word for pattern in record.recipe.get("exclude", ()) for word in ("--exclude", pattern)]

    def ideas() -> Iterator[tuple[str, str, list[str]]]:
        if kept := _with_alike(
            original, record.recipe.get("target"), _worth_keeping(original, quantized, layers), layers
        ):
            excluded = [w for layer in kept for w in ("--exclude", pattern_for(layer.name, original.tensors.values()))]
            added = format_size(max(sum(_added_bytes(original, layer) for layer in kept), 0))
            subject = "The first layer carries" if kept == list(layers[:1]) else f"{len(kept)} of the layers carry"
            why = f"{subject} {sum(layer.share for layer in kept):.0%} of the error. Float there adds {added}."
            yield why, "quantize", [*again, *excluded]
        static = sum(layer.activations_share for layer in layers if layer.activations == "static")
        if static > 0.3 and record.recipe.get("activations") == "static":
            why = f"Static activations carry {static:.0%} of the error. Dynamic scales follow each input."
            yield why, "quantize", [*again, "--activations", "dynamic"]
        if record.recipe.get("preset") != "accurate":
            narrow = ["--bits", "4"] if record.recipe.get("bits") == 4 else []
            why = "Smoothing and rotation tame outliers, and GPTQ makes up for the weights' rounding."
            yield why, "quantize", ["--preset", "accurate", *narrow, *afresh]
        elif (share := sum(layer.activations_share for layer in layers)) > 0.5 and "target" not in record.recipe:
            why = f"Activations carry {share:.0%} of the error. Leaving them float costs speed, but no size."
            yield why, "quantize", [*again, "--activations", "float"]
        why = "A search spends a tenth more size where it removes the most error."
        yield why, "search", ["--max-size", format_size(1.1 * quantized.nbytes).replace(" ", ""), *afresh]

    output = _free_name(quantized.location.name)
    return [
        Suggestion(why, command_line("quantkit", verb, *source, *words, "-o", output)) for why, verb, words in ideas()
    ]


def _added_bytes(original: Built, layer: Layer) -> int:
    return original.checkpoint.tensors[layer.name].nbytes - layer.bytes


def _worth_keeping(original: Built, quantized: Checkpoint, layers: Sequence[Layer]) -> list[Layer]:
    """Of the costliest layers, those whose share of the error is well above what they would add to the size."""
    kept = [
        layer
        for layer in layers[: min(_MOST_KEPT, len(layers) - 1)]
        if layer.share >= 0.5
        or layer.share >= max(layers[0].share / 8, _CHEAP * _added_bytes(original, layer) / quantized.nbytes)
    ]
    return kept if sum(layer.share for layer in kept) >= _WORTH_KEEPING else []


def _with_alike(original: Built, target: str | None, kept: list[Layer], layers: Sequence[Layer]) -> list[Layer]:
    """And the layers that the target format needs in one scheme with them."""
    capacity, names = capacity_for(original, target), {layer.name for layer in kept}
    names.update(*(group for group in (capacity.alike(original) if capacity else ()) if not names.isdisjoint(group)))
    return [layer for layer in layers if layer.name in names]


def _data_words(options: Mapping[str, Any]) -> list[str]:
    """The flags that say how the data is read, and not how much of it."""
    words = []
    for key, value in options.items() if options.get("data") is not None else ():
        if isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no-{key}")
        elif value is not None and key not in ("limit", "window", "min_context"):
            words += [f"--{key.replace('_', '-')}", "tab" if value == "\t" else str(value)]
    return words


def _near(path: Path) -> str:
    """Relative to the current folder where it lies inside that."""
    whole = Path(os.path.normpath(path.absolute()))
    return (whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole).as_posix()


def _free_name(name: str) -> str:
    number = 2
    while Path(f"{name}-{number}").exists():
        number += 1
    return f"{name}-{number}"
