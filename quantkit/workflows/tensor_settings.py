"""Resolving a recipe into each tensor's settings, within what the target format can store."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from quantkit import nn
from quantkit.algorithms.matrix import Matrix
from quantkit.algorithms.registry import expected_plan
from quantkit.algorithms.sizes import fitted_to_plain
from quantkit.architectures.build import LoadedModel
from quantkit.base import progress
from quantkit.base.errors import InputError, brief, warn
from quantkit.quant import InputPlan, Scheme
from quantkit.quant.named_schemes import named_scheme
from quantkit.quant.recipe import Recipe, Settings
from quantkit.quant.roles import TensorInfo
from quantkit.quant.scale_format import overflows_f16

if TYPE_CHECKING:
    from quantkit.formats.constraints import FormatConstraints


def choose_settings(loaded: LoadedModel, recipe: Recipe) -> dict[str, Settings]:
    """The settings of each tensor that the recipe quantizes, by name."""
    if not loaded.tensors:
        where = loaded.checkpoint.location.weights
        raise InputError(f"{where}: has no float `*weight` tensor of two or more axes to quantize.")
    constraints = constraints_for(loaded, recipe.target)
    recipe.check_against(loaded.tensors.values(), loaded.checkpoint.tensors)
    chosen = {name: found for name, tensor in loaded.tensors.items() if (found := recipe.settings_for(tensor))}
    if recipe.scheme and constraints:
        chosen |= _fitted_to_scheme(
            loaded, recipe, {n: s for n, s in chosen.items() if constraints.can_quantize(loaded.tensors[n])}
        )
    if recipe.fit_plain:
        chosen = fitted_to_plain(loaded.tensors, chosen, _fused_groups(loaded))
    chosen = _apply_constraints(constraints, loaded, chosen) if constraints else chosen
    for name, settings in chosen.items():
        tensor = loaded.tensors[name]
        try:
            settings.scheme_for(tensor).stored_bytes(tensor.shape, tensor.input_axis)
        except InputError as error:
            raise InputError(f"{brief(name)}: {error}") from None
    return chosen


def _fitted_to_scheme(loaded: LoadedModel, recipe: Recipe, chosen: Mapping[str, Settings]) -> dict[str, Settings]:
    """What a named scheme decides by the model's shapes: a GGUF mix's types, or a group size that divides every row."""
    free = {name: settings for name, settings in chosen.items() if not recipe.sets_format(loaded.tensors[name])}
    if recipe.target == "gguf":
        from quantkit.formats.gguf.layout import layout_of
        from quantkit.formats.gguf.mixes import with_types

        return with_types(layout_of(loaded), str(recipe.scheme), free)
    usual = recipe.defaults.block_size
    size = math.gcd(usual, *(loaded.tensors[name].shape[1] for name in free))
    if (
        recipe.scheme != "W4A16"
        or usual != named_scheme(recipe.scheme).settings["block_size"]
        or not 32 <= size < usual
    ):
        return {}
    progress.note(f"Groups of {usual} do not divide this model's rows, so the groups are of {size}.")
    return {name: replace(each, block_size=size) for name, each in free.items() if each.block_size == usual}


def _fused_groups(loaded: LoadedModel) -> list[tuple[str, ...]]:
    """All tensors in the model's order. Those of one fused matmul, such as q, k and v, form one group."""
    modules = loaded.architecture.modules() if loaded.architecture else ()
    groups = [tuple(layer.path for layer in module.layers) for module in modules if isinstance(module, nn.Fused)]
    shared = {name: group for group in groups for name in group}
    return list(dict.fromkeys(shared.get(name, (name,)) for name in loaded.tensors))


def constraints_for(loaded: LoadedModel, target: str | None) -> FormatConstraints | None:
    """The constraints of the target format, if there is one. A model that the format cannot hold is refused."""
    if target is None:
        return None
    from quantkit.formats.constraints import FORMAT_CONSTRAINTS

    if reason := FORMAT_CONSTRAINTS[target].model_obstacle(loaded):
        raise InputError(f"{loaded.checkpoint.location.weights}: {reason}. Drop --target, or choose another.")
    if target == "gguf":
        from quantkit.formats.gguf.writer import check_model

        check_model(loaded)
    return FORMAT_CONSTRAINTS[target]


def expected_scheme_and_plan(tensor: TensorInfo, settings: Settings) -> tuple[Scheme, InputPlan]:
    """The weight scheme and the input plan that a tensor will have once it is quantized."""
    return settings.scheme_for(tensor), expected_plan(tensor, settings)


def _apply_constraints(
    constraints: FormatConstraints, loaded: LoadedModel, chosen: Mapping[str, Settings]
) -> dict[str, Settings]:
    """Leave in float the tensors that the format cannot store quantized, and refuse settings that it cannot hold."""
    where, tensors = loaded.checkpoint.location.weights, loaded.tensors
    kept = {name: settings for name, settings in chosen.items() if constraints.can_quantize(tensors[name])}
    too_large = _overflowing_f16_scales(loaded, kept) if constraints.name == "gguf" else []
    kept = {name: settings for name, settings in kept.items() if name not in too_large}
    if not kept:
        raise InputError(f"{where}: {constraints.name} can quantize none of the chosen tensors. Drop --target.")
    if unsupported := [name for name in chosen if name not in kept and name not in too_large]:
        first = brief(unsupported[0])
        progress.note(f"{len(unsupported)} tensors stay float, as {constraints.name} cannot quantize them: {first}...")
    for name in too_large:
        warn(f"{brief(name)} stays float, as its weights are too large for the f16 scales of {constraints.name}.")
    choices = {name: expected_scheme_and_plan(tensors[name], settings) for name, settings in kept.items()}
    if reason := next(constraints.obstacles(loaded, choices), None):
        raise InputError(
            f"--target {constraints.name} cannot hold this recipe: {reason}. Change that, or drop --target."
        )
    for note in constraints.notes(loaded, choices):
        progress.note(note)
    scale_format = constraints.scale_format(loaded)
    return {name: replace(settings, scale_format=scale_format) for name, settings in kept.items()}


def _overflowing_f16_scales(loaded: LoadedModel, chosen: Mapping[str, Settings]) -> list[str]:
    """The tensors whose scales could overflow f16. One with NaN or infinity is refused later, by quantization."""

    def overflows(tensor: TensorInfo, settings: Settings) -> bool:
        peak = Matrix(tensor, loaded.checkpoint.tensors[tensor.name]).peak()
        return math.isfinite(peak) and overflows_f16(settings.scheme_for(tensor), peak)

    return [name for name, settings in chosen.items() if overflows(loaded.tensors[name], settings)]
