"""`quantkit export`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from quantkit.base.units import format_size
from quantkit.cli import flags, terminal


@flags.with_voice
@flags.with_naming
def command(
    model: flags.QuantizedArgument = None,
    *,
    format: Annotated[str, Option(metavar="float|gguf|compressed-tensors|onnx", help="The format to write.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="OUT", help="A folder, or a .safetensors, .gguf or .onnx file.")
    ],
    force: flags.Force = False,
    dtype: Annotated[str | None, Option(metavar="f32|f16|bf16", help="For float. 16 bits round a second time.")] = None,
    data: Annotated[str | None, Option(metavar="FILE.npz", help="For onnx: an input of a model of your own.")] = None,
    naming: dict[str, Any],
    threads: flags.Threads = None,
    max_memory: Annotated[str | None, Option(metavar="8GB", help="Refuse to start if this would not do.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Write a quantized model for another runtime, with its codes and scales unchanged."""
    from quantkit.workflows.export import export_model

    path = export_model(
        model,
        format=format,
        output=output,
        force=force,
        dtype=dtype,
        data=data,
        threads=threads,
        max_memory=max_memory,
        **naming,
    )
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    if as_json:
        terminal.show_json({"output": str(path), "format": format, "bytes": size})
    else:
        terminal.show(f"Wrote {path}: {format}, {format_size(size)}.")
