"""Refusing a quantized model that a format cannot hold, with the command that would make one that fits."""

from __future__ import annotations

import os
from typing import Any

from quantkit.algorithms.calibration.provenance import recorded_options
from quantkit.algorithms.registry import initial_plan
from quantkit.architectures.build import LoadedModel
from quantkit.base.errors import InputError
from quantkit.base.shell import command_line, flag_words, path_word, unused_name
from quantkit.checkpoint.origin import recorded_adapter
from quantkit.formats.constraints import Choice, FormatConstraints
from quantkit.quant.number_formats import INT4
from quantkit.quant.presets import PRESETS
from quantkit.quant.recipe import resolve_recipe


def check_fit(loaded: LoadedModel, constraints: FormatConstraints, architecture: object = None) -> None:
    """Refuse a model that the format cannot hold. `architecture` is the user's `--architecture`, for the advice."""
    checkpoint = loaded.checkpoint
    where = checkpoint.location.weights
    if reason := constraints.model_obstacle(loaded):
        raise InputError(f"{where}: {reason}. `--format float` holds any model.")
    if not any(constraints.can_quantize(tensor) for tensor in loaded.tensors.values() if tensor.role != "other"):
        raise InputError(
            f"{where}: {constraints.name} can store none of this model's tensors quantized, under any recipe. "
            "`--format float` holds any model."
        )
    choices = {
        name: (source.scheme, source.plan)
        for name, tensor in loaded.tensors.items()
        if (source := checkpoint.tensors[name]).scheme and tensor.role != "other"
    }
    reasons = list(constraints.obstacles(loaded, choices))
    if not any(constraints.can_quantize(loaded.tensors[name]) for name in choices):
        reasons.append("all the tensors that it can store quantized are float")
    if reasons:
        more = f" (and {len(reasons) - 1} more)" * (len(reasons) > 1)
        advice = _advice(loaded, constraints, list(choices.values()), architecture)
        raise InputError(f"{where}: {constraints.name} cannot hold this recipe: {reasons[0]}{more}. {advice}")


def _excluded(loaded: LoadedModel, constraints: FormatConstraints) -> list[str]:
    """The recipe's exclusions, extended to the tensors that the runtime fuses with an excluded one."""
    recorded = loaded.checkpoint.record.recipe.get("exclude") if loaded.checkpoint.record else None
    patterns = [str(pattern) for pattern in recorded] if isinstance(recorded, list) else []

    def is_excluded(name: str) -> bool:
        return any(map(loaded.tensors[name].matches, patterns))

    others = [
        name
        for names in constraints.fused_tensors(loaded)
        if any(map(is_excluded, names))
        for name in names
        if not is_excluded(name)
    ]
    layers = dict.fromkeys(name.split(".")[-2] for name in others)
    everywhere = sum(tensor.matches(layer) for tensor in loaded.tensors.values() for layer in layers) == len(others)
    return [*patterns, *(layers if everywhere else others)]


def _fitting_settings(
    loaded: LoadedModel, constraints: FormatConstraints, choices: list[Choice], preset: str | None
) -> dict[str, Any]:
    """Keywords of `quantize` that fit the format, and keep the exclusions and the bit width."""
    keywords: dict[str, Any] = {"exclude": _excluded(loaded, constraints)}
    if INT4 in (scheme.format for scheme, _ in choices):
        keywords["bits"] = INT4.bits
    elif (
        constraints.name == "compressed-tensors" and choices and all(plan.activations == "float" for _, plan in choices)
    ):
        keywords["activations"] = "float"
    recipe = resolve_recipe(preset, target=constraints.name, **keywords)
    for tensor in filter(constraints.can_quantize, loaded.tensors.values()):
        settings = recipe.settings_for(tensor)
        if settings and constraints.obstacle(tensor, settings.scheme_for(tensor), initial_plan(tensor, settings)):
            return keywords | {"granularity": "channel"}  # for rows that the usual groups do not divide
    return keywords


def _advice(loaded: LoadedModel, constraints: FormatConstraints, choices: list[Choice], architecture: object) -> str:
    """The `quantize` command that would fit, after a note on any input of it that cannot be found."""
    checkpoint = loaded.checkpoint
    assert checkpoint.record is not None
    source, notes, location = checkpoint.record.source, checkpoint.record.notes, checkpoint.location
    weights = location.weights.resolve().parent / (source.path or "")
    model = source.hub_id or (path_word(weights) if os.path.isfile(weights) else None)  # noqa: PTH113 - any string
    missing = "" if model else "Its float model has moved: put its path for FLOAT. "
    naming = {
        "revision": source.revision,
        "config": location.folder if notes.get("borrowed_config") else None,
        "architecture": architecture if isinstance(architecture, str) else None,
        "adapter": (recorded_adapter(checkpoint) or [None])[0],
    }
    preset: str | None = None
    data: dict[str, Any] | None = {}
    if checkpoint.record.recipe.get("preset") in PRESETS[1:]:
        preset = checkpoint.record.recipe["preset"]
        if "calibration" in notes and (data := recorded_options(checkpoint)) is None:
            missing += "Its calibration data is not to be found: add it with --data. "
    keywords = naming | {"target": constraints.name, "preset": preset} | (data or {})
    keywords |= _fitting_settings(loaded, constraints, choices, preset)
    output = unused_name(f"{location.name}-{constraints.name}")
    command = command_line("quantkit", "quantize", model or "FLOAT", *flag_words(keywords), "-o", output)
    return f"{missing}This would fit: {command}"
