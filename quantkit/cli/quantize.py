"""`quantkit quantize`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from quantkit.base.units import format_size
from quantkit.cli import flags, terminal


@flags.with_voice
def command(
    model: flags.ModelArgument,
    output: flags.Output = None,
    force: flags.Force = False,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Keep these tensors float. May be repeated.")
    ] = None,
    granularity: Annotated[str | None, Option(metavar="tensor|channel|block", help="What shares a scale.")] = None,
    block_size: Annotated[int | None, Option(metavar="N", help="Weights in a block.")] = None,
    bits: Annotated[int | None, Option(metavar="8|4", help="Bits in a code.")] = None,
    affine: Annotated[bool | None, Option("--affine/--symmetric", help="With or without zero points.")] = None,
    scale_dtype: Annotated[str | None, Option(metavar="f16|f32", help="How scales are stored.")] = None,
    activations: Annotated[str | None, Option(metavar="dynamic|static|float", help="How inputs are rounded.")] = None,
    revision: flags.Revision = None,
    config: flags.Config = None,
    architecture: flags.Architecture = None,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Quantize a float model. It writes ./<name>-int8/, or one file if OUT ends in .safetensors."""
    from quantkit.checkpoint import open_checkpoint
    from quantkit.workflows.quantize import quantize

    path = quantize(
        model,
        output,
        force=force,
        exclude=exclude or (),
        granularity=granularity,
        block_size=block_size,
        bits=bits,
        affine=affine,
        scale_dtype=scale_dtype,
        activations=activations,
        revision=revision,
        config=config,
        architecture=architecture,
        threads=threads,
    )
    written = open_checkpoint(path)
    count = sum(tensor.scheme is not None for tensor in written.tensors.values())
    bits_per_weight = 8 * written.nbytes / written.weight_count
    if as_json:
        facts = {"bytes": written.nbytes, "bits_per_weight": bits_per_weight, "quantized_tensors": count}
        terminal.show_json({"output": str(path), **facts, "recipe": written.record and written.record.recipe})
        return
    terminal.show(
        f"Wrote {path}: {count} tensors quantized, {format_size(written.nbytes)}, {bits_per_weight:.2f} bits a weight."
    )
    terminal.show(f"See what it cost with: quantkit eval {terminal.quoted(path)}")
