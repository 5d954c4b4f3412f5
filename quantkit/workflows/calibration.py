"""Calibration as `quantize`, `diagnose` and `search` run it: reading samples, and quantizing weights with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantkit.algorithms.base import Statistic
from quantkit.algorithms.calibration import coverage, memory, sample_store
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.cost import Cost, calibration_cost, report_cost_and_check_disk
from quantkit.algorithms.calibration.pipeline import Choices, QuantizedWeights, quantize_weights
from quantkit.algorithms.calibration.provenance import options_note
from quantkit.algorithms.calibration.sample_store import SampleStore, StoredSample
from quantkit.algorithms.registry import statistics_for
from quantkit.algorithms.sizes import float_bytes, quantized_bytes
from quantkit.architectures.base import Architecture
from quantkit.architectures.build import LoadedModel
from quantkit.backends import get_backend
from quantkit.base import progress
from quantkit.base.errors import warn
from quantkit.checkpoint.format import GRAPH_TENSOR
from quantkit.checkpoint.writer import OutputTensor
from quantkit.data import DataOptions, decoding_within, open_samples
from quantkit.evaluation.memory import memory_limit, packed_bytes
from quantkit.evaluation.own_outputs import with_own_outputs
from quantkit.execution import Inline
from quantkit.quant.settings import Settings
from quantkit.workflows.options import ExecutionOptions

# How much data is used without --limit, in batches of 1,024 tokens or four images.
BATCHES_FOR_HESSIANS = 16  # GPTQ
_BATCHES_FOR_HISTOGRAMS = 16  # static activation ranges
_BATCHES_FOR_CHANNEL_STATISTICS = 4  # SmoothQuant
_SENSITIVITY_BATCHES = {"input_ids": 0.5, "input_values": 0.15, "input_features": 0.5}  # by the model's first input
_SENSITIVITY_TOKENS = 128
_SAMPLE_NAMES = {
    "causal-lm": "window",
    "image-classification": "image",
    "object-detection": "image",
    "zero-shot-image-classification": "image",
    "speech-ctc": "clip",
    "speech-seq2seq": "clip",
}


def calibration_context(loaded: LoadedModel, folder: Path, execution: ExecutionOptions) -> CalibrationContext:
    """Choose the backend and the memory limit for calibrating a model, with `folder` for scratch files."""
    blocks = (loaded.architecture.blocks or [loaded.architecture]) if loaded.architecture else []
    ops = get_backend(execution.backend, execution.threads, 8 * max(map(packed_bytes, blocks), default=0))
    # This machine's free memory says nothing about a GPU's or a worker's.
    limited = ops.device == "cpu" and (execution.executor is None or execution.max_memory is not None)
    limit = memory_limit(execution.max_memory) if limited else None
    return CalibrationContext(folder.resolve(), ops, execution.executor or Inline(), limit)


def read_samples(
    loaded: LoadedModel, options: DataOptions, context: CalibrationContext, batch_count: float, calibration: bool = True
) -> SampleStore:
    """Read the data into scratch files: enough to fill `batch_count`, or what --limit asks for."""
    samples = open_samples(loaded.folder, loaded.network.traits, options, calibration=calibration)
    with decoding_within(context.memory):
        wanted = batch_count if options.limit is None else None
        if wanted and loaded.network.traits.decoding:  # each sample may take a generation, so fewer are drawn from
            wanted *= 2 / sample_store.OVERSAMPLING
        complete = with_own_outputs(samples, loaded.network, context.backend, context.memory)
        stored = sample_store.store_samples(complete, context.folder, wanted, loaded.network.traits.max_batch)
    if options.data is None and samples.describe().get("smoke_test"):
        warn("No --data was given, and the built-in images and sounds are synthetic. Accuracy may suffer on real ones.")
    elif options.data is None:
        progress.note("No --data was given, so the built-in sample is used. Your own data serves better.")
    return SampleStore(stored, options, _SAMPLE_NAMES.get(loaded.network.traits.task, "row"))


def sensitivity_batches(network: Architecture) -> float:
    """The batches to measure per-layer sensitivity on. They are few, as each two layers cost about one forward pass."""
    return _SENSITIVITY_BATCHES.get(network.traits.inputs[0], 1) if sensitivity_tokens(network) is None else 1


def sensitivity_tokens(network: Architecture) -> int | None:
    """The length that a language model's windows are cut to for sensitivity, as many short ones rank layers better."""
    return _SENSITIVITY_TOKENS if "log-likelihood" in network.traits.capabilities else None


def default_batches(loaded: LoadedModel, chosen: Mapping[str, Settings]) -> int:
    """The batches of calibration data that the chosen algorithms need, or 0 if they need none."""
    needs = [
        (loaded.tensors[name], statistics_for(loaded.tensors[name], settings)) for name, settings in chosen.items()
    ]
    if any(Statistic.HESSIAN in statistics and tensor.role != "conv" for tensor, statistics in needs):
        return BATCHES_FOR_HESSIANS  # a convolution needs fewer, as each pixel adds a row to its Hessian
    if any(Statistic.HISTOGRAM in statistics for _, statistics in needs):
        return _BATCHES_FOR_HISTOGRAMS
    return _BATCHES_FOR_CHANNEL_STATISTICS if any(statistics for _, statistics in needs) else 0


def warn_if_too_little_data(
    loaded: LoadedModel, choices: Choices, store: SampleStore, used: Sequence[StoredSample], remark: str = ""
) -> None:
    pairs = [(loaded.tensors[name], settings) for name, candidates in choices.items() for settings in candidates]
    if shortfall := coverage.shortfall(used, loaded.network.traits.inputs[0], pairs):
        limited = store.options.limit == len(store.samples)
        remedy = "Give a larger --limit, and varied data." if limited else "Give more varied --data."
        warn(f"{shortfall} With less, the model can lose much accuracy. {remark}{remedy}")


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
    loaded: LoadedModel, chosen: Mapping[str, Settings], options: DataOptions, context: CalibrationContext
) -> tuple[dict[str, OutputTensor], dict[str, Any]]:
    """Quantize the chosen tensors, with calibration data if they need it.

    Returns the tensors to write, and the notes that the output's metadata records about them.
    """
    choices = {name: [settings] for name, settings in chosen.items()}
    files, notes = [], {}
    if batch_count := default_batches(loaded, chosen):
        store = read_samples(loaded, options, context, batch_count)
        used = store.select(batch_count)
        if len(used) < len(store.samples):
            progress.note(
                f"Calibrating on {len(used)} {store.unit}s, sampled from the data's first {len(store.samples):,}. "
                "--limit N takes the first N."
            )
        warn_if_too_little_data(loaded, choices, store, used)
        files = sample_store.write_batches(used, context.folder / "calibration")
        notes = data_notes(store, used, context)
    cost = calibration_cost(loaded, choices, files, context) + Cost(output=output_bytes(loaded, chosen))
    if files:
        hessians = any(Statistic.HESSIAN in statistics_for(loaded.tensors[name], each) for name, each in chosen.items())
        remedy = ", or use --preset fast, which needs less" if hessians else ""
        memory.check_limit("Calibrating", cost.memory, context.memory, remedy)
    report_cost_and_check_disk(cost, context)
    quantized = quantize_weights(loaded, choices, files, context)
    return output_tensors(loaded, quantized, chosen), notes | fold_notes(quantized)


def data_notes(store: SampleStore, used: Sequence[StoredSample], context: CalibrationContext) -> dict[str, Any]:
    """What the output records about its calibration data. The scratch folder is beside the output."""
    return {"calibration": store.describe(used)} | options_note(store.options, context.folder.parent)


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
