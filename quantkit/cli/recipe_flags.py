"""The flag groups that choose how a model is quantized."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option


def _switch(name: str, help: str) -> Any:
    return Option(f"--{name}/--no-{name}", help=help, show_default=False)


def recipe(
    scheme: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="For llama.cpp: Q4_K_M, Q8_0, IQ4_XS and its other names. For vLLM: W4A16, W8A8, W8A16, FP8, "
            "FP8_BLOCK, NVFP4 or MXFP4. Under 8 bits, the default preset is then accurate.",
        ),
    ] = None,
    format: Annotated[
        str | None,
        Option(metavar="gguf|compressed-tensors|onnx", help="Export in this format. -o X.gguf or X.onnx implies it."),
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="plain|fast|accurate|best",
            help="plain, the default, is round-to-nearest in blocks of 32, and needs no data. fast is per-channel, "
            "with SmoothQuant and a Hadamard rotation. accurate is in blocks, with those two and GPTQ. "
            "best adds gradients, and is the slowest. All but plain calibrate on --data.",
        ),
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="FILE.toml", help="Per-layer settings; or a quantized model, to reuse its recipe.")
    ] = None,
) -> None:
    """Recipe"""


def constraints(
    target: Annotated[
        str | None,
        Option(metavar="gguf|compressed-tensors|onnx", help="Use only what `export` can write in this format."),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Keep these tensors in float. May be repeated.")
    ] = None,
) -> None:
    """Recipe"""


def settings(
    bits: Annotated[
        int | None, Option(metavar="2..8", help="Bits per weight. Embeddings and the LM head stay at 8.")
    ] = None,
    granularity: Annotated[
        str | None, Option(metavar="tensor|channel|block|tile", help="Which weights share a scale.")
    ] = None,
    block_size: Annotated[
        int | None, Option("--block-size", "--group-size", metavar="N", help="Weights that share a scale.")
    ] = None,
    affine: Annotated[bool | None, Option("--affine/--symmetric", help="With or without zero points.")] = None,
    scale_dtype: Annotated[str | None, Option(metavar="f16|f32", help="How scales are stored.")] = None,
    activations: Annotated[
        str | None,
        Option(
            metavar="dynamic|static|float", help="int8 with dynamic or static scales (W8A8), or float (weight-only)."
        ),
    ] = None,
    calibration: Annotated[
        str | None, Option(metavar="minmax|percentile|mse", help="The range estimator (observer) that sets each scale.")
    ] = None,
    percentile: Annotated[float | None, Option(metavar="P", help="For --calibration percentile: 99.99.")] = None,
    rotate: Annotated[bool | None, _switch("rotate", "Hadamard rotation, which spreads outliers.")] = None,
    smooth: Annotated[bool | None, _switch("smooth", "SmoothQuant, which moves outliers into the weights.")] = None,
    gptq: Annotated[bool | None, _switch("gptq", "GPTQ, which compensates for the weights' error.")] = None,
    own_text: Annotated[
        float | None, Option(metavar="0.5", help="The share of calibration text that a language model writes itself.")
    ] = None,
) -> None:
    """Overriding the preset"""
