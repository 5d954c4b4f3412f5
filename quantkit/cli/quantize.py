"""`quantkit quantize`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from quantkit.base.shell import command_line
from quantkit.base.units import format_size
from quantkit.cli import flags, recipe_flags, terminal
from quantkit.cli.data_flags import with_data_flags


@flags.with_voice
@flags.with_engine
@flags.with_naming
@with_data_flags
@recipe_flags.with_setting_flags
def command(
    model: flags.ModelArgument,
    *,
    output: flags.Output = None,
    force: flags.Force = False,
    preset: Annotated[
        str | None, Option(metavar="plain|fast|accurate", help="plain, the default, needs no data; the others use it.")
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="FILE.toml", help="Settings by layer; or a quantized model, for those that made it.")
    ] = None,
    target: recipe_flags.Target = None,
    exclude: recipe_flags.Exclude = None,
    settings: dict[str, Any],
    data_options: dict[str, Any],
    naming: dict[str, Any],
    engine: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Quantize a float model. It writes ./<name>-int8/, or one file if OUT ends in .safetensors."""
    from quantkit.checkpoint import open_checkpoint
    from quantkit.workflows.quantize import quantize

    given = {
        key: value for key, value in data_options.items() if value is not None and (key, value) != ("min_context", 0)
    }
    path = quantize(
        model,
        output,
        preset=preset,
        recipe=recipe,
        target=target,
        exclude=exclude or (),
        force=force,
        **settings,
        **given,
        **naming,
        **engine,
    )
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
        f"Wrote {path}: {count} tensors quantized, {format_size(written.nbytes)}, {bits_per_weight:.2f} bits a weight."
    )
    own = ["--architecture", naming["architecture"]] if naming["architecture"] else []  # no output records it
    terminal.show(f"See what it cost with: {command_line('quantkit', 'eval', path, *own)}")
