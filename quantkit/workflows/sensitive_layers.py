"""Keeping an imported model's small and sensitive layers in float, such as a detector's stem or its box head."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import cast

from quantkit.algorithms.calibration import sample_store
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.stages import weighted_layers
from quantkit.algorithms.search.sensitivity import measure_sensitivity
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.imported.model import ImportedModel
from quantkit.base import progress
from quantkit.base.errors import brief, muting_warnings
from quantkit.base.words import counted
from quantkit.checkpoint.writer import OutputTensor
from quantkit.data import DataOptions
from quantkit.quant.recipe import Recipe, Rule, pattern_for, pattern_matches
from quantkit.workflows.calibration_data import read_samples

_MAX_DEPTH = 3  # a head's layers have fewer than this many others between them and an output
_MAX_HEADS, _MAX_SMALLEST = 24, 12  # to measure; a head costs little, and another layer up to a forward pass
_MAX_FLOAT_SHARE = 0.02  # of the quantized weights
_MIN_ERROR_SHARE = 0.1  # of the whole model's error
_BATCHES = 2


def keep_sensitive_layers_float(
    loaded: LoadedModel,
    recipe: Recipe,
    outputs: Mapping[str, OutputTensor],
    options: DataOptions,
    context: CalibrationContext,
) -> tuple[dict[str, OutputTensor], Recipe]:
    """The tensors to write, without the small layers that cause much of the error; and the recipe that says so."""
    tensors, network = loaded.tensors, loaded.network
    sizes = {name: math.prod(tensors[name].shape) for name in outputs if name in tensors}
    room, depths = _MAX_FLOAT_SHARE * sum(sizes.values()), _depths(loaded)
    named = [pattern for rule in recipe.rules for pattern in rule.match]  # the user has decided on these
    small = [name for name in sorted(sizes, key=sizes.__getitem__) if name in depths and sizes[name] <= room]
    small = [name for name in small if not any(pattern_matches(each, tensors[name]) for each in named)]
    heads = sorted((name for name in small if depths[name] < _MAX_DEPTH), key=depths.__getitem__)
    if not (candidates := list(dict.fromkeys([*heads[:_MAX_HEADS], *small[:_MAX_SMALLEST]]))):
        return dict(outputs), recipe
    with muting_warnings(), progress.listening(None):
        store = read_samples(loaded, options, context, _BATCHES / sample_store.OVERSAMPLING)
    files = sample_store.write_batches(sample_store.take_batches(store.samples, _BATCHES), context.folder / "heads")
    sources = {name: output.source for name, output in outputs.items()}
    variants = [*({name: sources[name]} for name in candidates), sources]
    *alone, whole = measure_sensitivity(network, variants, files, context).tolist()
    errors, kept = dict(zip(candidates, alone, strict=True)), []
    for name in sorted(candidates, key=lambda name: -errors[name] / sizes[name]):
        if errors[name] > _MIN_ERROR_SHARE * whole and sizes[name] <= room:
            kept.append(name)
            room -= sizes[name]
    if not kept:
        return dict(outputs), recipe
    progress.note(
        f"Keeping {counted(len(kept), 'small layer')} in float, as each alone gave over "
        f"{_MIN_ERROR_SHARE:.0%} of the error: {', '.join(map(brief, kept))}."
    )
    rule = Rule({"float": True}, tuple(pattern_for(name, tensors.values()) for name in kept))
    return {name: output for name, output in outputs.items() if name not in kept}, recipe.with_rules(rule)


def _depths(loaded: LoadedModel) -> dict[str, int]:
    """For each weight, the fewest other layers on a path from its layer to an output."""
    network = cast(ImportedModel, loaded.network)
    of_values = dict.fromkeys(network.results, 0)
    depths: dict[str, int] = {}
    for step in reversed([step for block in network.blocks for step in block.steps]):
        depth = min((of_values[name] for name in step.outputs if name in of_values), default=_MAX_DEPTH)
        paths = [layer.path for layer in weighted_layers(step)]
        depths |= dict.fromkeys(paths, depth)
        for name in step.inputs:
            of_values[name] = min(of_values.get(name, _MAX_DEPTH), depth + bool(paths))
    return depths
