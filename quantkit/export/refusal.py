"""Refusing a quantized model that a format cannot hold, with the command that would make one that fits."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from quantkit.architectures.build import Built
from quantkit.base.errors import InputError
from quantkit.base.shell import command_line
from quantkit.checkpoint import Checkpoint
from quantkit.export.capacity import Capacity, Choice


def check_fit(built: Built, capacity: Capacity) -> None:
    checkpoint = built.checkpoint
    where = checkpoint.location.weights
    if reason := capacity.model_obstacle(built):
        raise InputError(f"{where}: {reason}. `--format float` holds any model.")
    if not any(capacity.can_quantize(tensor) for tensor in built.tensors.values() if tensor.role != "other"):
        raise InputError(
            f"{where}: {capacity.name} has no codes for any of this model's tensors, under any recipe. "
            "`--format float` holds any model."
        )
    choices = {
        name: (source.scheme, source.plan)
        for name, tensor in built.tensors.items()
        if (source := checkpoint.tensors[name]).scheme and tensor.role != "other"
    }
    reasons = list(capacity.obstacles(built, choices))
    if not any(capacity.can_quantize(built.tensors[name]) for name in choices):
        reasons.append("none of the tensors that it stores as codes is quantized")
    if reasons:
        command = fitting_command(checkpoint, capacity.name, list(choices.values()), _excluded(built, capacity))
        more = f" (and {len(reasons) - 1} more)" * (len(reasons) > 1)
        raise InputError(
            f"{where}: {capacity.name} cannot hold this recipe: {reasons[0]}{more}. This would fit: {command}"
        )


def _excluded(built: Built, capacity: Capacity) -> list[str]:
    """What the recipe excluded, and with it the rest of each set of tensors that the format needs alike."""
    recorded = built.checkpoint.record.recipe.get("exclude") if built.checkpoint.record else None
    patterns = [str(pattern) for pattern in recorded] if isinstance(recorded, list) else []

    def left(name: str) -> bool:
        return any(map(built.tensors[name].matches, patterns))

    others = [name for names in capacity.alike(built) if any(map(left, names)) for name in names if not left(name)]
    layers = dict.fromkeys(name.split(".")[-2] for name in others)
    everywhere = sum(tensor.matches(layer) for tensor in built.tensors.values() for layer in layers) == len(others)
    return [*patterns, *(layers if everywhere else others)]


def _short(path: Path) -> str:
    with contextlib.suppress(ValueError):  # on another Windows drive
        return min(os.path.relpath(path), os.path.normpath(path), key=len)
    return os.path.normpath(path)


def fitting_command(checkpoint: Checkpoint, target: str, choices: list[Choice], excluded: list[str]) -> str:
    """It keeps the float model, the preset, its data, what was excluded and the width of the codes."""
    assert checkpoint.record is not None
    source, recipe, location = checkpoint.record.source, checkpoint.record.recipe, checkpoint.location
    words = ["quantkit", "quantize"]
    if source.hub_id:
        words += [source.hub_id, *(["--revision", source.revision] if source.revision else [])]
    else:
        words.append(_short(location.weights.parent / source.path) if source.path else "FLOAT")
    if checkpoint.record.notes.get("borrowed_config") and location.folder:
        words += ["--config", _short(location.folder)]
    words += ["--target", target]
    if recipe.get("preset") in ("fast", "accurate"):
        words += ["--preset", recipe["preset"]]
        data = checkpoint.record.notes.get("calibration")
        if isinstance(data, dict) and not data.get("builtin"):
            words += ["--data", str(data.get("name", "FILE"))]
    for pattern in excluded:
        words += ["--exclude", pattern]
    if any(scheme.bits == 4 for scheme, _ in choices):
        words += ["--bits", "4"]
    elif target == "compressed-tensors" and choices and all(plan.activations == "float" for _, plan in choices):
        words += ["--activations", "float"]
    words += ["-o", f"{location.name}-{target}"]
    return command_line(*words)
