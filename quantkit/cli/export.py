"""`quantkit export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from quantkit.base.units import format_size
from quantkit.cli import flags, terminal

EPILOG = """
Example:
  quantkit export my-model-int8 --format gguf -o my-model-Q8_0.gguf
"""


def _output(
    format: Annotated[str, Option(metavar="float|gguf|compressed-tensors|onnx", help="The format to write.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="OUT", help="A folder, or a .safetensors, .gguf or .onnx file.")
    ],
    force: flags.Force = False,
    dtype: Annotated[
        str | None, Option(metavar="f32|f16|bf16", help="For --format float. f16 and bf16 add rounding error.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="FILE.npz", help="For --format onnx: an example input for your own architecture.")
    ] = None,
    modelfile: flags.Modelfile = False,
) -> None:
    """Output"""


def _execution(
    threads: flags.Threads = None,
    max_memory: Annotated[str | None, Option(metavar="8GB", help="Refuse to start if more RAM is needed.")] = None,
) -> None:
    """Execution"""


@flags.with_groups(_output, flags.loading, _execution)
def command(model: flags.QuantizedArgument = None, as_json: flags.Json = False, **options: Any) -> None:
    """Export a quantized model for llama.cpp, vLLM or ONNX Runtime. Its quantized values and scales are unchanged."""
    from quantkit.workflows.export import export_model

    show_export(export_model(model, **options), options["format"], as_json)


def show_export(path: Path, format: str, as_json: bool) -> None:
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    if as_json:
        terminal.show_json({"output": str(path), "format": format, "bytes": size})
    else:
        terminal.show(f"Wrote {path}: {format}, {format_size(size)}.")
