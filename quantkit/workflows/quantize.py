"""`quantkit quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantkit.architectures.build import build
from quantkit.architectures.registry import Factory
from quantkit.base.errors import InputError, warn
from quantkit.checkpoint import open_checkpoint
from quantkit.checkpoint.writer import Entry
from quantkit.execution import Threads, resolve_threads
from quantkit.quant import InputPlan
from quantkit.quant.recipe import Recipe, Settings
from quantkit.workflows.outputs import choose_output, save_quantized

_MOST_THREADS = 8  # the disk is the limit by then, and each thread holds a piece


def quantize(
    model: str | Path,
    output: str | Path | None = None,
    *,
    preset: str | None = None,
    exclude: Sequence[str] = (),
    force: bool = False,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    threads: int | None = None,
    **settings: Any,
) -> Path:
    """Quantize a float model, and return the path written."""
    recipe = Recipe(Settings(**{key: value for key, value in settings.items() if value is not None}), tuple(exclude))
    checkpoint = open_checkpoint(model, revision, config)
    checkpoint.require_float()
    path = choose_output(checkpoint, output, recipe.defaults.bits, force)
    built = build(checkpoint, architecture)
    if not built.tensors:
        raise InputError(
            f"{checkpoint.location.weights}: has no float `*weight` tensor of two or more axes to quantize."
        )
    if built.known is None:
        warn(
            f"No known architecture, as {built.why_unknown}. The weights are quantized, but accuracy cannot be measured."
        )
    recipe.check_against(built.tensors.values())
    entries = {}
    for name, tensor in built.tensors.items():
        if chosen := recipe.settings_for(tensor):
            plan = InputPlan("float" if tensor.role in ("embedding", "other") else chosen.activations)
            entries[name] = Entry(checkpoint.tensors[name], chosen.scheme_for(tensor), tensor.input_axis, plan)
    save_quantized(built, path, entries, recipe.to_dict(), {}, Threads(min(resolve_threads(threads), _MOST_THREADS)))
    return path
