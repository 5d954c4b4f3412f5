"""Calibration as `quantize`, `diagnose` and `search` run it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantkit.algorithms.base import Statistic
from quantkit.algorithms.calibration import memory
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.cost import Cost, calibration_cost, report_cost_and_check_disk
from quantkit.algorithms.calibration.pipeline import QuantizedWeights, quantize_weights
from quantkit.algorithms.registry import statistics_for
from quantkit.algorithms.sizes import float_bytes, quantized_bytes
from quantkit.architectures.base import Architecture
from quantkit.architectures.build import LoadedModel
from quantkit.backends import get_backend
from quantkit.checkpoint.format import GRAPH_TENSOR
from quantkit.checkpoint.writer import OutputTensor
from quantkit.data import DataOptions
from quantkit.evaluation.memory import memory_limit, packed_bytes
from quantkit.execution import Inline
from quantkit.quant.recipe import Recipe
from quantkit.quant.settings import Settings
from quantkit.workflows.calibration_data import choose_data, default_batches
from quantkit.workflows.held_out import check_against_plain
from quantkit.workflows.options import ExecutionOptions

_SENSITIVITY_BATCHES = {"input_ids": 0.5, "input_values": 0.15, "input_features": 0.5}  # by the model's first input
_SENSITIVITY_TOKENS = 128


def calibration_context(loaded: LoadedModel, folder: Path, execution: ExecutionOptions) -> CalibrationContext:
    """Choose the backend and the memory limit for calibrating a model, with `folder` for scratch files."""
    blocks = (loaded.architecture.blocks or [loaded.architecture]) if loaded.architecture else []
    ops = get_backend(execution.backend, execution.threads, 8 * max(map(packed_bytes, blocks), default=0))
    # This machine's free memory says nothing about a GPU's or a worker's.
    limited = ops.device == "cpu" and (execution.executor is None or execution.max_memory is not None)
    limit = memory_limit(execution.max_memory) if limited else None
    return CalibrationContext(folder.resolve(), ops, execution.executor or Inline(), limit)


def sensitivity_batches(network: Architecture) -> float:
    """The batches to measure per-layer sensitivity on. They are few, as each two layers cost about one forward pass."""
    return _SENSITIVITY_BATCHES.get(network.traits.inputs[0], 1) if sensitivity_tokens(network) is None else 1


def sensitivity_tokens(network: Architecture) -> int | None:
    """The length that a language model's windows are cut to for sensitivity, as many short ones rank layers better."""
    return _SENSITIVITY_TOKENS if "log-likelihood" in network.traits.capabilities else None


def output_bytes(loaded: LoadedModel, chosen: Mapping[str, Settings]) -> int:
    """The size of the output, with the chosen tensors quantized and every other in float."""
    return graph_bytes(loaded) + sum(
        quantized_bytes(loaded.tensors[name], chosen[name]) if name in chosen else float_bytes(name, tensor.nbytes)
        for name, tensor in loaded.checkpoint.tensors.items()
        if name not in loaded.copies
    )


def graph_bytes(loaded: LoadedModel) -> int:
    graph = loaded.checkpoint.graph
    return 0 if graph is None else float_bytes(GRAPH_TENSOR, len(graph))


def calibrate(
    loaded: LoadedModel,
    recipe: Recipe,
    chosen: Mapping[str, Settings],
    options: DataOptions,
    context: CalibrationContext,
) -> tuple[dict[str, OutputTensor], dict[str, Any]]:
    """Quantize the chosen tensors, with calibration data if they need it.

    Returns the tensors to write, and the notes that the output's metadata records about them.
    """
    choices = {name: [settings] for name, settings in chosen.items()}
    files, notes, data, is_checked = [], {}, None, recipe.preset != "plain"
    if batch_count := default_batches(loaded, chosen):
        data = choose_data(loaded, choices, batch_count, recipe.own_text, options, context, is_checked)
        files = data.batch_files(context)
    cost = calibration_cost(loaded, choices, files, context) + Cost(output=output_bytes(loaded, chosen))
    if data:
        hessians = any(Statistic.HESSIAN in statistics_for(loaded.tensors[name], each) for name, each in chosen.items())
        remedy = ", or use --preset fast, which needs less" if hessians else ""
        memory.check_limit("Calibrating", cost.memory, context.memory, remedy)
    report_cost_and_check_disk(cost, context)
    if data:
        files = (data := data.written(loaded, context)).batch_files(context) if data.unwritten else files
        notes = data.notes(context)
    quantized = quantize_weights(loaded, choices, files, context)
    if data and is_checked:
        notes |= check_against_plain(loaded, recipe, quantized, data, context)
    return output_tensors(loaded, quantized, chosen), notes | fold_notes(quantized)


def output_tensors(
    loaded: LoadedModel, quantized: QuantizedWeights, chosen: Mapping[str, Settings]
) -> dict[str, OutputTensor]:
    """The chosen quantized tensors, and the norm weights and biases that absorbed SmoothQuant scales."""
    tensors = {name: OutputTensor(quantized.tensors[name, settings]) for name, settings in chosen.items()}
    for fold in quantized.folds:
        tensors |= {name: OutputTensor(vector) for name, vector in fold.vectors(loaded.checkpoint.tensors).items()}
    return tensors


def fold_notes(quantized: QuantizedWeights) -> dict[str, Any]:
    """What the output records about SmoothQuant scales that were folded into the preceding layers."""
    return {"folded": [fold.to_dict() for fold in quantized.folds]} if quantized.folds else {}
