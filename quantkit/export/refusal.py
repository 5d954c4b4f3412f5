"""Refusing a quantized model that a format cannot hold, with the command that would make one that fits."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from quantkit.architectures.build import Built
from quantkit.base.errors import InputError
from quantkit.checkpoint import Checkpoint
from quantkit.export.capacity import Capacity, Choice

_BARE = re.compile(r"[\w@%+=:,./\\-]+")


def check_fit(built: Built, capacity: Capacity) -> None:
    checkpoint = built.checkpoint
    where = checkpoint.location.weights
    if reason := capacity.model_obstacle(built):
        raise InputError(f"{where}: {reason}. `--format float` holds any model.")
    choices = {
        name: (source.scheme, source.plan)
        for name, tensor in built.tensors.items()
        if (source := checkpoint.tensors[name]).scheme and tensor.role != "other"
    }
    reasons = list(capacity.obstacles(built, choices))
    if not any(capacity.can_quantize(built.tensors[name]) for name in choices):
        reasons.append("none of the tensors that it stores as codes is quantized")
    if reasons:
        more = f" (and {len(reasons) - 1} more)" * (len(reasons) > 1)
        raise InputError(
            f"{where}: {capacity.name} cannot hold this recipe: {reasons[0]}{more}. "
            f"This would fit: {fitting_command(checkpoint, capacity.name, list(choices.values()))}"
        )


def _short(path: Path) -> str:
    with contextlib.suppress(ValueError):  # on another Windows drive
        return min(os.path.relpath(path), os.path.normpath(path), key=len)
    return os.path.normpath(path)


def fitting_command(checkpoint: Checkpoint, target: str, choices: list[Choice]) -> str:
    """It keeps the float model, the preset and the width of the codes."""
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
    if any(scheme.bits == 4 for scheme, _ in choices):
        words += ["--bits", "4"]
    elif target == "compressed-tensors" and choices and all(plan.activations == "float" for _, plan in choices):
        words += ["--activations", "float"]
    words += ["-o", f"{location.name}-{target}"]
    return " ".join(word if _BARE.fullmatch(word) else f'"{word}"' for word in words)
