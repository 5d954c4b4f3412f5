"""`quantkit diagnose`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from quantkit.base.words import counted
from quantkit.cli import data_flags, flags, terminal

EPILOG = """
Example:
  quantkit diagnose my-model-int8 --data test.txt --top 5
"""


_COLUMNS = ("layer", "scheme", "share", "weights", "inputs", "weight dB", "input dB", "weight peak", "input peak")


@flags.with_groups(
    data_flags.data,
    data_flags.data_format,
    flags.against,
    flags.loading,
    flags.adapter,
    flags.local_execution,
    flags.large_models,
)
def command(
    model: flags.QuantizedArgument = None,
    top: Annotated[int, Option(metavar="N", min=0, help="Layers to list; 0 for all. --json has all.")] = 12,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Rank the layers by their sensitivity to quantization. It also suggests what to try next."""
    from quantkit.workflows.diagnose import diagnose

    found = diagnose(model, **options).to_dict()
    if as_json:
        terminal.show_json(found)
    else:
        _show(found, top)


def _show(found: dict[str, Any], top: int) -> None:
    from quantkit.report.text import figure

    data, layers, measure = found["data"], found["layers"], found["measure"]
    name = "the built-in sample" if data["builtin"] else data["name"]
    terminal.show_line(f"{found['model']} ({found['task']}) on {name}: {counted(data['units'], data['unit'])}")
    terminal.show_line(
        f"The model's {measure} is {figure(measure, found['error'])}: {found['weights_share']:.0%} from weights, "
        f"and {found['activations_share']:.0%} from activations."
    )
    terminal.show_line(f"Quantized one at a time, the layers' errors sum to {figure(measure, found['sum_of_layers'])}.")
    terminal.show()
    terminal.show_table(_COLUMNS, map(_row, layers[: top or None]), left=2)
    if rest := layers[top or len(layers) :]:
        terminal.show_line(
            f"The other {len(rest)} carry {sum(layer['share'] for layer in rest):.0%}. --top 0 lists them."
        )
    terminal.show("\ndB is the SQNR at the layer's output. A peak is the largest magnitude over the RMS.")
    if found["suggestions"]:
        terminal.show("\nWhat to try next:")
    for suggestion in found["suggestions"]:
        terminal.show_line(f"- {suggestion['why']}")
        terminal.show_line(f"    {suggestion['command']}")


def _row(layer: dict[str, Any]) -> list[str]:
    def cells(form: str, *keys: str) -> list[str]:
        return ["" if layer[key] is None else form.format(layer[key]) for key in keys]

    return [
        layer["name"],
        layer["scheme"] + ", static" * (layer["activations"] == "static"),
        *cells("{:.1%}", "share", "weights_share", "activations_share"),
        *cells("{:.1f}", "weight_sqnr_db", "activation_sqnr_db"),
        *cells("{:.0f}x", "weight_outlier", "input_outlier"),
    ]
