"""`quantkit quantize`: resolve the recipe, quantize each tensor, and write the model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantkit.algorithms.registry import initial_plan, quantizes_while_writing, statistics_for
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.custom import is_torch_module
from quantkit.architectures.registry import Factory
from quantkit.base import atomic
from quantkit.base.errors import InputError, brief, check_choice, check_keys, warn
from quantkit.base.paths import user_path
from quantkit.checkpoint import open_checkpoint
from quantkit.checkpoint.writer import OutputTensor
from quantkit.execution import Threads, resolve_threads
from quantkit.quant.presets import TARGETS
from quantkit.quant.recipe import Recipe, RecipeLike, resolve_recipe
from quantkit.quant.settings import SETTING_KEYS
from quantkit.workflows.cluster import connect_cluster
from quantkit.workflows.options import ExecutionOptions, LoadOptions
from quantkit.workflows.outputs import check_output_path, choose_output, save_quantized
from quantkit.workflows.tensor_settings import choose_settings

if TYPE_CHECKING:
    from quantkit.backends import Backend
    from quantkit.data import DataOptions

MAX_WRITER_THREADS = 8  # more would only wait for the disk, and each holds a chunk in memory


def quantize(
    model: Any,
    output: str | Path | None = None,
    *,
    scheme: str | None = None,
    format: str | None = None,
    preset: str | None = None,
    recipe: RecipeLike | None = None,
    target: str | None = None,
    exclude: str | Iterable[str] = (),
    force: bool = False,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    adapter: str | Path | None = None,
    backend: str | Backend = "auto",
    threads: int | None = None,
    max_memory: str | int | None = None,
    cluster: str | None = None,
    modelfile: bool = False,
    **options: Any,
) -> Path:
    """Quantize a float model or a torch module, and return the path written.

    A recipe's keys, such as `bits`, are keywords that override the preset. So are `data` and the other data flags.
    With `format`, or an `output` that ends in .gguf or .onnx, the model is exported, and only the export is kept.
    """
    if (size := options.pop("group_size", None)) is not None and options.get("block_size") not in (None, size):
        raise InputError("group_size is another name of block_size. Give one.")
    options |= {} if size is None else {"block_size": size}
    overrides = {key: value for key, value in options.items() if key in (*SETTING_KEYS, "own_text")}
    data_options = {key: value for key, value in options.items() if key not in overrides}
    execution = ExecutionOptions(backend, threads, max_memory, cluster)
    data = _data_options(data_options)
    format = _export_format(format, output, target)
    resolved = resolve_recipe(preset, _recipe_from(recipe), exclude, format or target, scheme, **overrides)
    writer_threads = min(resolve_threads(threads), MAX_WRITER_THREADS)
    if not isinstance(model, str | os.PathLike):
        model, output = _saved_module(model, output, resolved, data, config, force)
    traces = resolved.target in (None, "onnx")  # no other format holds an imported graph
    loaded = LoadOptions(revision, config, architecture, adapter).load_float(
        model, data, traces, max_memory, resolved.target == "onnx"
    )
    label = resolved.scheme or resolved.defaults.scheme.format.name
    if format is None:
        path = choose_output(loaded.checkpoint, output, label, force)
    else:
        from quantkit.workflows.export import check_export_path

        path = user_path(output or f"{loaded.checkpoint.location.name}-{label}{'.gguf' * (format == 'gguf')}")
        check_export_path(loaded.checkpoint, format, path, force)
    if modelfile:
        from quantkit.workflows.cards import check_modelfile

        check_modelfile(format, path)
    if loaded.architecture is None and loaded.tensors and resolved.target is None:
        warn(
            f"No known architecture, as {loaded.why_unknown}. "
            "The weights are quantized, but accuracy cannot be measured"
            + (", and nothing is calibrated or rotated." if resolved.defaults.algorithm_names else ".")
        )
    chosen = choose_settings(loaded, resolved)
    needs_data = (statistics_for(loaded.tensors[name], settings) for name, settings in chosen.items())
    has_data, traits = data is not None and data.data is not None, loaded.architecture and loaded.architecture.traits
    checks_sensitivity = bool(traits and traits.outputs and (has_data or not traits.takes_raw_tensors))
    if has_data and not any(needs_data) and not checks_sensitivity:
        warn("This recipe needs no data, so --data is not read. --preset fast and --preset accurate use it.")
    if overrides.get("own_text") and not any(
        statistics_for(loaded.tensors[name], each) for name, each in chosen.items()
    ):
        warn("This recipe needs no data, so --own-text is not used.")
    # Round-to-nearest tensors are quantized in chunks as they are written. GGUF is the exception, since the writer
    # falls back to f32 for scales that overflow f16.
    outputs = {}
    for name, settings in chosen.items():
        if (
            quantizes_while_writing(tensor := loaded.tensors[name], settings)
            and resolved.target != "gguf"
            and not checks_sensitivity
        ):
            source, plan = loaded.checkpoint.tensors[name], initial_plan(tensor, settings)
            outputs[name] = OutputTensor(source, settings.scheme_for(tensor), tensor.input_axis, plan)
    notes = tracing_notes(loaded, architecture)
    with contextlib.ExitStack() as stack:
        execution = stack.enter_context(connect_cluster(execution))
        if remaining := {name: settings for name, settings in chosen.items() if name not in outputs}:
            from quantkit.workflows import calibration  # slow to import, and `plain` does not need it

            folder = stack.enter_context(atomic.workspace(path.resolve()))
            context = calibration.calibration_context(loaded, folder, execution)
            data = data or calibration.DataOptions()
            calibrated, calibration_notes = calibration.calibrate(loaded, resolved, remaining, data, context)
            outputs, notes = outputs | calibrated, notes | calibration_notes
            if checks_sensitivity:
                from quantkit.algorithms.calibration.provenance import options_note
                from quantkit.workflows.sensitive_layers import keep_sensitive_layers_float

                outputs, resolved = keep_sensitive_layers_float(loaded, resolved, outputs, data, context)
                notes |= options_note(data, folder.resolve().parent)
        writers = execution.executor or Threads(writer_threads)
        if format is None:
            save_quantized(loaded, path, outputs, resolved.to_dict(), notes, writers, force=force)
            return path
        from quantkit.workflows.export import export_model

        own = stack.enter_context(atomic.workspace(path.resolve())) / loaded.checkpoint.location.name
        save_quantized(loaded, own, outputs, resolved.to_dict(), notes, writers)
        arrays = data.data if format == "onnx" and data and data.is_arrays and not loaded.checkpoint.graph else None
        return export_model(
            own,
            format=format,
            output=path,
            force=force,
            data=arrays,
            architecture=architecture,
            threads=threads,
            modelfile=modelfile,
        )


def _export_format(format: str | None, output: str | Path | None, target: str | None) -> str | None:
    """The format that is asked for, or that the output's name implies."""
    suffix = Path(output or "").suffix.lower()[1:]
    if (format := format or (suffix if suffix in ("gguf", "onnx") else None)) is None:
        return None
    check_choice("--format", format, TARGETS)
    if target not in (None, format):
        raise InputError(f"The output is {format}, and --target is {target}. Drop one.")
    return format


def tracing_notes(loaded: LoadedModel, architecture: object) -> dict[str, Any]:
    """Notes for the output's record: why the model cannot be run, or the --architecture that it was traced from.

    `eval` shows the reason. The architecture is only quoted in suggested commands, and is never imported.
    """
    if loaded.architecture is None:
        return {"why_unknown": loaded.why_unknown}
    return {"architecture": architecture} if loaded.checkpoint.graph and isinstance(architecture, str) else {}


def _saved_module(
    module: Any,
    output: str | Path | None,
    recipe: Recipe,
    data: DataOptions | None,
    config: str | Path | None,
    force: bool,
) -> tuple[Path, Path]:
    """Save a torch module's float weights and graph beside the output. Returns that file, and the output."""
    if not is_torch_module(module):
        raise InputError(f"The model must be a path, a hub id or a torch.nn.Module, not {brief(module)}.")
    from quantkit.workflows.tracing import save_module

    path = user_path(output or f"{type(module).__name__}-{recipe.defaults.scheme.format.name}")
    if recipe.target is None or path.suffix.lower() != ".onnx":
        check_output_path(path, [], force)
    file = path.resolve().with_name(f"{path.resolve().name.removesuffix('.safetensors')}-float.safetensors")
    save_module(module, file, data, config, force)
    return file, path


def _recipe_from(recipe: RecipeLike | None) -> RecipeLike | None:
    """If `recipe` is the path of a quantized model, the recipe that it records. Otherwise `recipe` itself."""
    if not isinstance(recipe, str | os.PathLike):
        return recipe
    if not (Path(recipe).is_dir() or Path(recipe).suffix.lower() == ".safetensors"):
        return recipe
    record = open_checkpoint(Path(recipe)).record
    if record is None:
        raise InputError(f"{recipe}: is not quantized, so it has no recipe. Give --recipe a TOML file.")
    return record.recipe


def _data_options(given: dict[str, Any]) -> DataOptions | None:
    """The data options, which are checked even where the recipe reads no data. With none, no reader is imported."""
    if not given:
        return None
    from quantkit.data import DATA_KEYS, DataOptions

    check_keys("quantize", given, (*DATA_KEYS, *SETTING_KEYS, "own_text"))
    return DataOptions(**given)
