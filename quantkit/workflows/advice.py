"""The commands that `quantkit diagnose` suggests trying next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from quantkit.algorithms.calibration.provenance import given_options, recorded_options
from quantkit.architectures.build import LoadedModel
from quantkit.base import progress
from quantkit.base.errors import InputError
from quantkit.base.shell import command_line, flag_words, path_word, unused_name
from quantkit.base.units import format_size
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.locate import QUANTIZED_STEM
from quantkit.data import DataOptions, open_samples
from quantkit.quant import Scheme
from quantkit.quant.recipe import Recipe, pattern_for, resolve_recipe
from quantkit.quant.roles import by_stack
from quantkit.workflows.calibration_data import default_batches
from quantkit.workflows.options import LoadOptions
from quantkit.workflows.search import MIN_SAMPLES
from quantkit.workflows.search_candidates import search_recipe, smallest_size
from quantkit.workflows.tensor_settings import choose_settings, constraints_for

_MAX_FLOAT_LAYERS = 4
_MAX_SAMPLES_READ = 100  # when counting distinct samples
_MIN_ERROR_SHARE = 0.15  # that the layers left in float must carry together
_MIN_ERROR_PER_SIZE = 2  # a layer's share of the error, over the fraction that leaving it float adds to the size


@dataclass(frozen=True)
class LayerDiagnosis:
    """One layer's sensitivity to quantization. The shares are fractions of all the layers' summed errors."""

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
    weight_outlier: float | None  # the largest magnitude over the RMS, before SmoothQuant and rotation
    input_outlier: float | None
    measured: bool = True  # whether `error` is from running the model, or is estimated from gradients


@dataclass(frozen=True)
class Suggestion:
    why: str
    command: str


def suggestions(
    original: LoadedModel,
    quantized: Checkpoint,
    layers: Sequence[LayerDiagnosis],
    options: DataOptions,
    loading: LoadOptions,
) -> list[Suggestion]:
    """Commands that should reduce the error, the most promising first. `layers` are sorted by falling sensitivity.

    Each writes its own output. It calibrates on the model's recorded data if that still exists, or else on `options`.
    """
    assert quantized.record is not None
    location, recipe = original.checkpoint.location, quantized.record.recipe
    if callable(architecture := loading.architecture or quantized.record.notes.get("architecture")):
        architecture = f"{architecture.__module__}:{getattr(architecture, '__name__', '')}"
    borrowed = loading.config or (location.folder if quantized.record.notes.get("borrowed_config") else None)
    load_flags: dict[str, Any] = {"revision": location.revision, "config": borrowed, "architecture": architecture}
    load_flags["adapter"] = location.adapter and (location.adapter.hub_id or location.adapter.weights)
    own_data = given_options(replace(options, limit=None, min_context=0)) if options.data is not None else {}
    recorded = recorded_options(quantized)
    data = own_data if recorded is None else recorded
    weights = quantized.location.weights
    found: list[tuple[str, str, dict[str, Any]]] = []
    with progress.listening(None):
        for why, keywords in _recipe_changes(original, quantized, layers):
            base_recipe = {} if "preset" in keywords else {"recipe": _recipe_path(weights)}
            try:
                chosen = choose_settings(original, resolve_recipe(recipe=recipe if base_recipe else None, **keywords))
            except InputError:  # the target cannot hold it
                continue
            calibration = data if default_batches(original, chosen) else {}
            found.append((why, "quantize", base_recipe | keywords | calibration))
        budget, searched = 1.1 * quantized.nbytes, own_data or data
        searched = {key: value for key, value in searched.items() if key != "limit"}
        kept: dict[str, Any] = {"target": recipe.get("target"), "exclude": list(recipe.get("exclude", ()))}
        if _can_search(original, search_recipe(**kept), budget, DataOptions(**searched)):
            why = "A mixed-precision search adds 10% to the size, where that removes the most error."
            found.append((why, "search", {"max_size": format_size(budget).replace(" ", "")} | kept | searched))
    source, outputs, result = location.hub_id or path_word(location.weights), [quantized.location.name], []
    for why, command, keywords in found:
        outputs.append(unused_name(outputs[0], outputs))
        words = [command, source, *flag_words(load_flags | keywords), "-o", outputs[-1]]
        result.append(Suggestion(why, command_line("quantkit", *words)))
    return result


def _recipe_path(weights: Path) -> Path:
    """The path that gives `--recipe` this model's recipe: its folder, or the file if it was saved as a single one."""
    return weights.parent if weights.name.startswith(f"{QUANTIZED_STEM}.safetensors") else weights


def _recipe_changes(
    original: LoadedModel, quantized: Checkpoint, layers: Sequence[LayerDiagnosis]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Pairs of a reason and keywords for `quantize`. Keywords with no preset modify the model's own recipe."""
    assert quantized.record is not None
    recipe = quantized.record.recipe
    target = recipe.get("target")
    if kept := _with_fused_layers(original, target, _worth_leaving_float(original, quantized, layers), layers):
        added = format_size(max(sum(_added_bytes(original, layer) for layer in kept), 0))
        subject = "The first layer carries" if kept == list(layers[:1]) else f"{len(kept)} of the layers carry"
        why = f"{subject} {sum(layer.share for layer in kept):.0%} of the error. Float there adds {added}."
        yield why, {"exclude": [pattern_for(layer.name, original.tensors.values()) for layer in kept]}
    static = sum(layer.activations_share for layer in layers if layer.activations == "static")
    if static > 0.3 and recipe.get("activations") == "static":
        why = f"Static activations carry {static:.0%} of the error. Dynamic scales follow each input."
        yield why, {"activations": "dynamic"}
    if recipe.get("preset") not in ("accurate", "best"):
        rotates = resolve_recipe("accurate", target=target).defaults.rotate
        algorithms = "SmoothQuant and a Hadamard rotation reduce" if rotates else "SmoothQuant reduces"
        why = f"{algorithms} outliers, and GPTQ compensates for the weights' quantization error."
        number_format = resolve_recipe(recipe=recipe).defaults.scheme.format
        bits = {} if number_format is Scheme().format else {"bits": number_format.bits}
        layout = {"scheme": recipe["scheme"]} if recipe.get("scheme") else {**bits, "target": target}
        if number_format.is_integer or recipe.get("scheme"):  # no flag names another number format
            yield why, {"preset": "accurate", **layout, "exclude": list(recipe.get("exclude", ()))}
    elif (share := sum(layer.activations_share for layer in layers)) > 0.5 and target is None:
        why = f"Activations carry {share:.0%} of the error. Leaving them float costs speed, but no size."
        yield why, {"activations": "float"}


def _can_search(original: LoadedModel, recipe: Recipe, budget: float, options: DataOptions) -> bool:
    """Whether the smallest mixed-precision model fits the budget, and there are enough distinct samples to split."""
    distinct = set()
    try:
        if smallest_size(original, recipe) > budget:
            return False
        for sample in islice(
            open_samples(original.folder, original.network.traits, options, calibration=True), _MAX_SAMPLES_READ
        ):
            distinct.add(sample.key)
            if len(distinct) == MIN_SAMPLES:
                return True
    except InputError:  # the search would fail in the same way
        pass
    return False


def _added_bytes(original: LoadedModel, layer: LayerDiagnosis) -> int:
    names = by_stack(original.tensors.values())[layer.name]
    return sum(original.checkpoint.tensors[name].nbytes for name in names) - layer.bytes


def _worth_leaving_float(
    original: LoadedModel, quantized: Checkpoint, layers: Sequence[LayerDiagnosis]
) -> list[LayerDiagnosis]:
    """The most sensitive layers whose share of the error is well above what they would add to the size in float."""
    kept = [
        layer
        for layer in layers[: min(_MAX_FLOAT_LAYERS, len(layers) - 1)]
        if layer.share >= 0.5
        or layer.share
        >= max(layers[0].share / 8, _MIN_ERROR_PER_SIZE * _added_bytes(original, layer) / quantized.nbytes)
    ]
    return kept if sum(layer.share for layer in kept) >= _MIN_ERROR_SHARE else []


def _with_fused_layers(
    original: LoadedModel, target: str | None, kept: list[LayerDiagnosis], layers: Sequence[LayerDiagnosis]
) -> list[LayerDiagnosis]:
    """The `kept` layers, and those that the target format fuses with them, which need the same scheme."""
    constraints, names = constraints_for(original, target), {layer.name for layer in kept}
    fused = constraints.fused_tensors(original) if constraints else ()
    units = [{original.tensors[name].stack or name for name in group} for group in fused]
    names.update(*(group for group in units if not names.isdisjoint(group)))
    return [layer for layer in layers if layer.name in names]
