"""A preset's check of itself against `plain`, on samples that calibration did not see."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from quantkit.algorithms.calibration import sample_store
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.pipeline import QuantizedWeights, quantize_weights
from quantkit.algorithms.calibration.stages import error_metric
from quantkit.algorithms.folding import unfolded
from quantkit.algorithms.search.sensitivity import measure_sensitivity
from quantkit.architectures.build import LoadedModel
from quantkit.base import progress
from quantkit.base.errors import InputError, warn
from quantkit.base.words import counted
from quantkit.quant.recipe import Recipe
from quantkit.quant.settings import ALGORITHM_KEYS, Settings
from quantkit.workflows.calibration_data import CalibrationData

_NO_ALGORITHMS: dict[str, Any] = {**dict.fromkeys((*ALGORITHM_KEYS.values(), "float_pixels"), False), "algorithms": ()}


def check_against_plain(
    loaded: LoadedModel, recipe: Recipe, quantized: QuantizedWeights, data: CalibrationData, context: CalibrationContext
) -> dict[str, Any]:
    """Say how the two errors compare, with a warning if `plain`'s is the lower. Returns what the output records."""
    skipped = f"{recipe.preset} is not checked against plain"
    if not data.held_out:
        progress.note(f"No sample was left to hold out, so {skipped}.")
        return {}
    plain = quantize_weights(loaded, {name: [_plain(recipe, each)] for name, each in quantized.tensors}, [], context)
    variants = [
        {
            name: unfolded(name, each, loaded.tensors[name].input_axis, made.folds)
            for (name, _), each in made.tensors.items()
        }
        for made in (quantized, plain)
    ]
    files = sample_store.write_batches(data.held_out, context.folder / "held-out-batch")
    try:
        error, plain_error = measure_sensitivity(loaded.network, variants, files, context).tolist()
    except InputError as reason:  # such as too little memory
        progress.note(f"{skipped}. {reason}")
        return {}
    metric, samples = error_metric(loaded.network), counted(len(data.held_out), f"held-out {data.store.unit}")
    figures = f"On {samples}, {metric} is {error:.3g} with {recipe.preset}, and {plain_error:.3g} with plain."
    if error <= plain_error:
        progress.note(figures)
    else:
        warn(f"{figures} So {recipe.preset} is worse here. Give it more varied --data, or use --preset plain.")
    summary = data.store.describe(data.held_out) | (
        {} if data.given else {"name": data.notes(context)["calibration"]["name"]}
    )
    found = {"metric": metric, "error": error, "plain_error": plain_error, "data": summary}
    return {"held_out": found} if math.isfinite(error + plain_error) else {}


def _plain(recipe: Recipe, settings: Settings) -> Settings:
    """The tensor's settings under `plain`, in the same number format. A target keeps its layout too."""
    changes: dict[str, Any] = _NO_ALGORITHMS | {"activations": settings.activations.replace("static", "dynamic")}
    if recipe.target is None and recipe.preset == "fast" and settings.scheme.format.is_integer:
        changes |= {key: getattr(Settings(), key) for key in ("granularity", "block_size", "scale_dtype")}
    if not recipe.scheme and recipe.target != "onnx":
        changes["calibration"] = "minmax"
    return replace(settings, **changes)
