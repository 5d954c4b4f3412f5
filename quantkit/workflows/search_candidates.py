"""The search space of mixed precision: each layer's candidate schemes, with the size and estimated error of each."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from quantkit import nn
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.pipeline import QuantizedWeights, quantize_weights
from quantkit.algorithms.folding import unfolded
from quantkit.algorithms.search import knapsack
from quantkit.algorithms.search.knapsack import Option
from quantkit.algorithms.search.layer_error import measure_layer_errors, merged_errors
from quantkit.algorithms.search.ranking import rank_by_sensitivity
from quantkit.algorithms.sizes import float_bytes, quantized_bytes
from quantkit.architectures.build import LoadedModel
from quantkit.checkpoint.origin import adapter_notes
from quantkit.quant.number_formats import FP8, GGML_FORMATS, MXFP4, NVFP4, NumberFormat
from quantkit.quant.presets import default_calibration
from quantkit.quant.recipe import Recipe, Rule, Settings, pattern_for, resolve_recipe
from quantkit.quant.roles import by_stack
from quantkit.workflows.calibration import fold_notes, graph_bytes, output_bytes
from quantkit.workflows.outputs import stack_notes
from quantkit.workflows.tensor_settings import choose_settings, constraints_for, expected_scheme_and_plan


def _blocks(bits: int, size: int) -> dict[str, Any]:
    calibration = default_calibration(bits)
    return {"granularity": "block", "block_size": size, "bits": bits, "scale_dtype": "f16", "calibration": calibration}


def _in_format(number_format: NumberFormat) -> dict[str, Any]:
    bits = number_format.bits
    return {"number_format": number_format.name, "bits": bits, "calibration": default_calibration(bits)}


_PER_CHANNEL = {"granularity": "channel", "scale_dtype": "f32"}
_CHANNELS = _PER_CHANNEL | {"bits": 8, "calibration": "minmax"}
_FLOAT = {"float": True}
# The schemes to try for each target, as recipe rules. A layer's sensitivity is measured with the first that fits it.
_CANDIDATE_RULES = {
    None: (_blocks(4, 32), _blocks(4, 64), _blocks(5, 32), _blocks(6, 32), _CHANNELS, _blocks(8, 32)),
    "gguf": (
        *(_blocks(bits, 32) for bits in (4, 5, 8)),
        *(_in_format(each) for each in GGML_FORMATS),
    ),
    "compressed-tensors": (
        *(_blocks(4, size) for size in (32, 128, 64)),
        *(_CHANNELS, _blocks(8, 32), _in_format(NVFP4), _in_format(MXFP4), _in_format(FP8) | _PER_CHANNEL),
    ),
    "onnx": (_blocks(4, 32), _CHANNELS),
}
_METADATA_BYTES = 3000  # the header's source, the small files' checksums, and the recipe without its tensor names
_OVERFLOW_ERROR = 1e30  # the error of a layer that makes the output overflow

LayerGroup = tuple[str, ...]  # one layer, its experts, or the layers that the target format needs in one scheme
Assignment = tuple[int, ...]  # for each group of layers, the index of its chosen candidate


@dataclass(frozen=True)
class Candidate:
    """One scheme for a group of layers: its recipe rule, and each tensor's settings. For float, there are none."""

    rule: dict[str, Any]
    settings: Mapping[str, Settings]
    size: int = 0  # in bytes; `measure_search_space` sets this and `error`
    error: float = 0.0  # the estimated error at the model's output


@dataclass(frozen=True, eq=False)
class SearchSpace:
    """Every group of layers, quantized with each of its candidate schemes."""

    loaded: LoadedModel
    base: Recipe
    quantized: QuantizedWeights
    candidates: dict[LayerGroup, list[Candidate]]
    fixed_bytes: int  # of the metadata, and of the tensors that are never quantized

    def chosen(self, assignment: Assignment) -> list[Candidate]:
        return [candidates[index] for candidates, index in zip(self.candidates.values(), assignment, strict=True)]

    def size(self, assignment: Assignment) -> int:
        """The size of the model's file, slightly overestimated."""
        return self.fixed_bytes + sum(candidate.size for candidate in self.chosen(assignment))

    def best_within(self, size: float) -> Assignment:
        """The assignment with the least estimated error within `size` bytes, or the smallest if none fits."""
        options = [[Option(each.size, each.error) for each in candidates] for candidates in self.candidates.values()]
        return tuple(knapsack.best_within(options, int(min(size, 2**62)) - self.fixed_bytes))

    def largest_quantized_size(self) -> int:
        """The size of the largest assignment that leaves no layer in float."""
        largest = (max(each.size for each in candidates if each.settings) for candidates in self.candidates.values())
        return self.fixed_bytes + sum(largest)

    def settings(self, assignment: Assignment) -> dict[str, Settings]:
        return {name: settings for each in self.chosen(assignment) for name, settings in each.settings.items()}

    def shares(self, assignment: Assignment) -> dict[str, float]:
        """The fraction of the weights in each scheme."""
        tensors, chosen = self.loaded.tensors, self.settings(assignment)
        counts: Counter[str] = Counter()
        for name, tensor in tensors.items():
            counts[str(chosen[name].scheme_for(tensor)) if name in chosen else "float"] += math.prod(tensor.shape)
        return {scheme: count / counts.total() for scheme, count in counts.most_common()}

    def recipe(self, assignment: Assignment) -> Recipe:
        chosen = dict(zip(self.candidates, self.chosen(assignment), strict=True))
        tensors, rules = self.loaded.tensors.values(), []
        for rule in (*_CANDIDATE_RULES[self.base.target], _FLOAT):
            if names := [name for group, each in chosen.items() if each.rule == rule for name in group]:
                units = by_stack(self.loaded.tensors[name] for name in names)
                rules.append(Rule(dict(rule), tuple(pattern_for(unit, tensors) for unit in units)))
        return self.base.with_rules(*rules)


def search_recipe(target: str | None, exclude: str | Iterable[str]) -> Recipe:
    """The base recipe of a search: `accurate`, with block sizes left for the search to choose.

    It is not sequential, since each layer must suit any choice for the layers before it.
    """
    return replace(resolve_recipe("accurate", None, exclude, target, sequential=False), fit_plain=False)


def list_candidates(loaded: LoadedModel, base: Recipe) -> dict[LayerGroup, list[Candidate]]:
    """The candidate schemes of each group of layers. A recipe or a model that the target cannot hold is refused."""
    constraints, chosen, tensors = constraints_for(loaded, base.target), choose_settings(loaded, base), loaded.tensors
    groups = (constraints and constraints.fused_tensors(loaded)) or _expert_groups(loaded, chosen)
    fused = {name: group for group in groups for name in group}
    found = {}
    for group in dict.fromkeys(fused.get(name, (name,)) for name in chosen):
        candidates: dict[object, Candidate] = {}
        for rule in _CANDIDATE_RULES[base.target]:
            settings = {name: replace(chosen[name], **rule) for name in group}
            formats = {name: expected_scheme_and_plan(tensors[name], settings[name]) for name in group}
            if not (constraints and any(constraints.obstacle(tensors[name], *formats[name]) for name in group)):
                candidates.setdefault(tuple(formats.values()), Candidate(rule, settings))
        found[group] = list(candidates.values())
    return found


def _expert_groups(loaded: LoadedModel, chosen: Mapping[str, Settings]) -> list[LayerGroup]:
    """Each layer's gate and up projections, and its down projections. With one scheme, each is a grouped matmul."""
    groups = []
    for module in loaded.network.modules():
        if isinstance(module, nn.Experts):
            for layers in (
                [layer for mlp in module.mlps for layer in mlp.gate_up.layers],
                [mlp.down for mlp in module.mlps],
            ):
                groups.append(tuple(layer.path for layer in layers if layer.path in chosen))
    return groups


def settings_by_tensor(by_group: Mapping[LayerGroup, list[Candidate]]) -> dict[str, list[Settings]]:
    return {name: [each.settings[name] for each in by_group[group]] for group in by_group for name in group}


def smallest_size(loaded: LoadedModel, base: Recipe) -> int:
    """An estimate of the smallest assignment's size, which needs no quantization."""
    smallest = {
        name: min(candidates, key=partial(quantized_bytes, loaded.tensors[name]))
        for name, candidates in settings_by_tensor(list_candidates(loaded, base)).items()
    }
    return output_bytes(loaded, smallest) + _METADATA_BYTES


def measure_search_space(
    loaded: LoadedModel,
    base: Recipe,
    by_group: Mapping[LayerGroup, list[Candidate]],
    calibration_files: list[Path],
    sensitivity_files: list[Path],
    context: CalibrationContext,
    notes: Mapping[str, Any],
) -> SearchSpace:
    """Quantize every layer with each of its candidates, and estimate the error of each at the model's output.

    That error is found for a layer's first candidate. For the others, it is scaled by the ratio of the errors at
    the layer's own output.
    """
    network, tensors, stored = loaded.network, loaded.tensors, loaded.checkpoint.tensors
    choices = settings_by_tensor(by_group)
    quantized = quantize_weights(loaded, choices, calibration_files, context)
    folds = quantized.folds
    variants = {
        name: [unfolded(name, quantized.tensors[name, each], tensors[name].input_axis, folds) for each in settings]
        for name, settings in choices.items()
    }
    units = by_stack(tensors[name] for name in choices)
    layer_errors = merged_errors(measure_layer_errors(network, variants, sensitivity_files, context), units)
    first_variants = [{name: variants[name][0] for name in units[unit]} for unit in layer_errors]
    measured = rank_by_sensitivity(network, first_variants, sensitivity_files, context)[0]
    errors = {name: [0.0] * len(choices[name]) for name in choices}  # a tensor that never runs adds no error
    for (unit, layer_error), error in zip(layer_errors.items(), measured.tolist(), strict=True):
        local = (layer_error.weights + layer_error.activations).tolist()
        scaled = [max(error, 0) * part / local[0] if local[0] else 0.0 for part in local]
        errors[units[unit][0]] = [value if value < _OVERFLOW_ERROR else _OVERFLOW_ERROR for value in scaled]

    def size(name: str, settings: Settings) -> int:
        scale_dtype = quantized.tensors[name, settings].scheme.scale_dtype
        return quantized_bytes(tensors[name], replace(settings, scale_dtype=scale_dtype)) + len(name) + 8

    def with_cost(candidate: Candidate, index: int) -> Candidate:
        nbytes = sum(size(name, settings) for name, settings in candidate.settings.items())
        return replace(candidate, size=nbytes, error=sum(errors[name][index] for name in candidate.settings))

    space = {group: [with_cost(each, index) for index, each in enumerate(by_group[group])] for group in by_group}
    # A layer with folded SmoothQuant scales cannot go back to its float weights, as its neighbours were rescaled to
    # match. The least sensitive group is always quantized, so that the output is a quantized model.
    folded = {name for fold in folds for name in (*fold.layers, fold.target.matrix)}
    least_sensitive = min(space, key=lambda group: min(each.error for each in space[group]))
    for group, candidates in space.items():
        if folded.isdisjoint(group) and group != least_sensitive:
            nbytes = sum(float_bytes(name, stored[name].nbytes) + len(name) + 8 for name in group)
            candidates.append(Candidate(_FLOAT, {}, nbytes))
    rescaled = {name: vector for fold in folds for name, vector in fold.vectors(stored).items()}
    unquantized = {
        name: tensor
        for name, tensor in (stored | rescaled).items()
        if name not in choices and name not in loaded.copies
    }
    fixed = sum(float_bytes(name, tensor.nbytes) for name, tensor in unquantized.items()) + _METADATA_BYTES
    recorded = [
        notes,
        stack_notes(loaded),
        fold_notes(quantized),
        base.to_dict(),
        str(loaded.checkpoint.location.weights),
        *filter(None, [adapter_notes(loaded.checkpoint.location, Path())]),
    ]
    fixed += graph_bytes(loaded) + len(json.dumps(json.dumps(recorded)))
    return SearchSpace(loaded, base, quantized, space, fixed)
