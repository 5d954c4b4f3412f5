"""The flags that override a preset's settings for every tensor."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from quantkit.cli.flags import flag_group

Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="Keep these tensors float. May be repeated.")]
Target = Annotated[
    str | None, Option(metavar="gguf|compressed-tensors|onnx", help="Keep to what `export` can write in this format.")
]


def _either(name: str, help: str) -> Any:
    return Option(f"--{name}/--no-{name}", help=help, show_default=False)


def _setting_flags(
    bits: Annotated[int | None, Option(metavar="8|4", help="Bits in a code. Tables and the head stay at 8.")] = None,
    granularity: Annotated[str | None, Option(metavar="tensor|channel|block", help="What shares a scale.")] = None,
    block_size: Annotated[int | None, Option(metavar="N", help="Weights in a block.")] = None,
    affine: Annotated[bool | None, Option("--affine/--symmetric", help="With or without zero points.")] = None,
    scale_dtype: Annotated[str | None, Option(metavar="f16|f32", help="How scales are stored.")] = None,
    activations: Annotated[str | None, Option(metavar="dynamic|static|float", help="How inputs are rounded.")] = None,
    calibration: Annotated[str | None, Option(metavar="minmax|percentile|mse", help="How ranges are chosen.")] = None,
    percentile: Annotated[float | None, Option(metavar="P", help="What a percentile range keeps: 99.99.")] = None,
    rotate: Annotated[bool | None, _either("rotate", "Spread outliers with a Hadamard matrix.")] = None,
    smooth: Annotated[bool | None, _either("smooth", "Balance each input against its weights.")] = None,
    gptq: Annotated[bool | None, _either("gptq", "Make up for each rounding with those after it.")] = None,
) -> None: ...


with_setting_flags = flag_group(_setting_flags, into="settings")
