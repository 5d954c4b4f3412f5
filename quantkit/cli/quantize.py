"""`quantkit quantize`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantkit.base.shell import command_line, flag_words, path_word
from quantkit.base.units import format_size
from quantkit.cli import data_flags, flags, recipe_flags, terminal
from quantkit.cli.export import show_export

if TYPE_CHECKING:
    from quantkit.checkpoint import Checkpoint


EPILOG = """
Examples:
  quantkit quantize my-model
  quantkit quantize my-model --preset accurate --bits 4 --data train.txt
  quantkit quantize my-model --scheme Q4_K_M -o my-model.gguf
"""


def _export(modelfile: flags.Modelfile = False) -> None:
    """Output"""


@flags.with_groups(
    recipe_flags.recipe,
    recipe_flags.constraints,
    recipe_flags.settings,
    flags.output,
    _export,
    data_flags.data,
    data_flags.data_format,
    flags.loading,
    flags.adapter,
    flags.local_execution,
    flags.large_models,
)
def command(model: flags.ModelArgument, as_json: flags.Json = False, **options: Any) -> None:
    """Quantize a float model. By default it writes the folder ./<name>-int8/."""
    from quantkit.checkpoint import open_checkpoint
    from quantkit.workflows.quantize import quantize

    path = quantize(model, **options)
    if options.get("format") or path.suffix.lower() in (".gguf", ".onnx"):
        show_export(path, options.get("format") or path.suffix.lower()[1:], as_json)
        if not as_json:
            terminal.show(f"Measure the accuracy loss with: {command_line('quantkit', 'eval', path_word(path))}")
        return
    written = open_checkpoint(path)
    assert written.record is not None
    count = sum(tensor.scheme is not None for tensor in written.tensors.values())
    bits_per_weight = written.bits_per_weight
    calibration = written.record.notes.get("calibration")
    if as_json:
        facts = {"bytes": written.nbytes, "bits_per_weight": bits_per_weight, "quantized_tensors": count}
        terminal.show_json({"output": str(path), **facts, "recipe": written.record.recipe, "calibration": calibration})
        return
    terminal.show(
        f"Wrote {path}: {count} tensors quantized, {format_size(written.nbytes)}, "
        f"{bits_per_weight:.2f} bits per weight."
    )
    if written.record.recipe.get("scheme"):
        target = written.record.recipe["target"]
        output = path.with_name(path.name + (".gguf" if target == "gguf" else "-vllm"))
        words = ("export", path_word(path), "--format", target, "-o", path_word(output))
        terminal.show(f"Export it with: {command_line('quantkit', *words)}")
    terminal.show(_next_step(written, path, options.get("architecture"), options.get("data")))


def _next_step(written: Checkpoint, path: Path, architecture: str | None, data: str | None) -> str:
    """Suggest an `eval` command. It needs a quantkit.nn --architecture, and --data if no built-in sample fits."""
    flags_again = flag_words({"architecture": None if written.graph else architecture})
    command = command_line("quantkit", "eval", path_word(path), *flags_again)
    if data is not None and data.lower().endswith(".npz"):
        return f"Measure the accuracy loss, best on held-out data, with: {command} {command_line('--data', data)}"
    if (architecture or written.graph) and _takes_arrays(written, architecture):
        return f"Measure the accuracy loss, on an .npz file of its inputs, with: {command} --data FILE"
    return f"Measure the accuracy loss with: {command}"


def _takes_arrays(written: Checkpoint, architecture: str | None) -> bool:
    from quantkit.architectures.build import build
    from quantkit.data.media import takes_media

    network = build(written, architecture).architecture
    return network is not None and not network.traits.takes_text and not takes_media(network.traits)
