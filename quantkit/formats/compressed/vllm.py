"""Schemes that vLLM loads, but runs slowly or not on every GPU. This follows the source of vLLM 0.33."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from quantkit.quant.number_formats import MXFP4
from quantkit.quant.roles import TensorInfo

if TYPE_CHECKING:
    from quantkit.formats.constraints import Choice

_MACHETE_GROUPS = (128, 64)
_MARLIN_GROUPS = (128, 64, 32)


def kernel_notes(tensors: Mapping[str, TensorInfo], choices: Mapping[str, Choice]) -> Iterator[str]:
    """Notes on vLLM's kernels for a model whose quantized tensors have these schemes and input plans."""
    linear = {name: choice for name, choice in choices.items() if tensors[name].role == "linear"}
    if any(scheme.format is MXFP4 for scheme, _ in linear.values()):
        yield "On Blackwell GPUs with FlashInfer, vLLM rounds the inputs to MXFP4 too, which `eval` does not include."
    linear = {name: choice for name, choice in linear.items() if choice[0].format.is_integer}
    groups = {name: scheme.block_size for name, (scheme, _) in linear.items() if scheme.granularity == "block"}
    for size in sorted(set(groups.values()) - set(_MACHETE_GROUPS)):
        widths = [tensors[name].shape[tensors[name].input_axis] for name in groups if groups[name] == size]
        better = next((group for group in _MACHETE_GROUPS if not any(width % group for width in widths)), None)
        yield (
            f"For groups of {size}, vLLM has no Machete kernel, which is its first choice on Hopper GPUs"
            + (", so it uses Marlin. " if size in _MARLIN_GROUPS else ", and no Marlin kernel. ")
            + (f"A block size of {better} has both." if better else "Per-channel scales have both.")
        )
    if any(plan.activations != "float" for _, plan in linear.values()):
        yield (
            "On Blackwell GPUs, vLLM loads an int8 W8A8 model and then fails to run it. "
            "Use a weight-only model there, or --scheme FP8."
        )
