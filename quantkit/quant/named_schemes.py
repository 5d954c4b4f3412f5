"""The schemes that people ask for by name, such as Q4_K_M and W4A16. Each implies its target."""

from __future__ import annotations

from typing import Any, NamedTuple

from quantkit.base.errors import InputError, brief, suggestion
from quantkit.quant.ggml_layout import GGML_TYPES


class NamedScheme(NamedTuple):
    name: str
    target: str
    settings: dict[str, Any]  # recipe keys. A GGUF scheme's are those of its main type, and `gguf.mixes` has the rest
    adjustable: tuple[str, ...] = ()  # the keys of `LAYOUT_KEYS` that may be given with it


LAYOUT_KEYS = ("bits", "number_format", "granularity", "block_size", "affine", "scale_dtype", "activations")

_GGUF_NAMES = (*GGML_TYPES, "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S")
_ALIASES = {
    "Q5_K": "Q5_K_M",
    "Q4_K": "Q4_K_M",
    "Q3_K": "Q3_K_M",
    "FP8_DYNAMIC": "FP8",
}  # as the runtimes' own tools have
_PER_CHANNEL = {"granularity": "channel", "scale_dtype": "f32"}
_GROUPS = ("granularity", "block_size", "affine")
_FOR_VLLM: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "W8A8": ({"bits": 8, **_PER_CHANNEL, "activations": "dynamic"}, ("activations",)),
    "W8A16": ({"bits": 8, **_PER_CHANNEL, "activations": "float"}, _GROUPS),
    "W4A16": ({"bits": 4, "block_size": 128, "activations": "float"}, _GROUPS),
    "FP8": ({"number_format": "fp8", **_PER_CHANNEL, "activations": "dynamic"}, ("activations",)),
    "FP8_BLOCK": (
        {
            "number_format": "fp8",
            "granularity": "tile",
            "block_size": 128,
            "scale_dtype": "f32",
            "activations": "dynamic",
        },
        (),
    ),
    "NVFP4": ({"number_format": "nvfp4", "activations": "float"}, ()),
    "MXFP4": ({"number_format": "mxfp4", "activations": "float"}, ()),
}


def main_type(gguf_scheme: str) -> str:
    """The type that most of a GGUF scheme's tensors have in llama.cpp's own file."""
    return gguf_scheme if gguf_scheme in GGML_TYPES else gguf_scheme[:-2]


SCHEMES = {
    name: NamedScheme(name, "gguf", {"number_format": GGML_TYPES[main_type(name)].format_name})
    for name in _GGUF_NAMES
    if name not in _ALIASES
} | {name: NamedScheme(name, "compressed-tensors", *rest) for name, rest in _FOR_VLLM.items()}


def named_scheme(name: object) -> NamedScheme:
    """The scheme of this name, in any letter case."""
    key = str(name).upper().replace("-", "_")
    if (found := SCHEMES.get(_ALIASES.get(key, key))) is None:
        raise InputError(
            f"There is no scheme {brief(name)}.{suggestion(key, SCHEMES)} Choose from {', '.join(SCHEMES)}."
        )
    return found
