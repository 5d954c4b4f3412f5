"""A Hadamard rotation of the inputs, in GGUF's `prism.hadamard` keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from quantkit.base.errors import InputError, brief
from quantkit.quant import InputPlan, Rotate
from quantkit.quant.inputs import ROTATION_SIZES

PREFIX = "prism.hadamard."
# Those that llama.cpp accepts the keys for, without Qwen3.5, whose delta net has its columns in another order.
ARCHITECTURES = ("llama", "qwen3", "qwen3moe")
WARNING = (
    "This file has Hadamard-rotated weights. It needs a llama.cpp that reads the prism.hadamard keys, as that of "
    "llama-cpp-python 0.3.38 does. Older builds, and programs made from them, ignore those keys and give garbage."
)
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_FIXED = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension", "sign_mode": "identity"}


def rotation_keys(plans: Mapping[str, InputPlan]) -> dict[str, Any]:
    """The keys for a file whose tensors have these plans, by their GGUF names. All rotations are of one size."""
    sizes = {name: step.size for name, plan in plans.items() for step in plan.transforms if isinstance(step, Rotate)}
    if not sizes:
        return {}
    keys = {"version": 1, "block_size": max(sizes.values()), **_FIXED}
    keys["weight_names"] = [name for name in sizes if name != _EMBEDDING]
    if _EMBEDDING in sizes:
        keys["inverse_weight_names"] = [_EMBEDDING]
        keys |= {} if _HEAD in plans else {"version": 2, "tied_output": True}
    return {PREFIX + key: value for key, value in keys.items()}


def read_rotations(metadata: Mapping[str, Any], tensor_names: list[str], where: object) -> dict[str, Rotate]:
    """Each rotated tensor's rotation. Keys other than those that `rotation_keys` would write for them are refused."""
    if not (stated := {key: value for key, value in metadata.items() if key.startswith(PREFIX)}):
        return {}
    lists = (stated.get(PREFIX + key) for key in ("weight_names", "inverse_weight_names"))
    names, size = [name for each in lists if isinstance(each, list) for name in each], stated.get(f"{PREFIX}block_size")
    rotations = dict.fromkeys(names, Rotate(size)) if type(size) is int and size in ROTATION_SIZES else {}
    plans = {name: InputPlan(transforms=(rotation,)) for name, rotation in rotations.items() if name in tensor_names}
    expected = rotation_keys(plans | {name: InputPlan() for name in tensor_names if name not in plans})
    runs = metadata.get("general.architecture") in ARCHITECTURES
    for key in (*stated, *expected):
        if not runs or repr(stated.get(key)) != repr(expected.get(key)):
            raise InputError(
                f"{where}: quantkit cannot follow this file's {brief(key)}, which may change what llama.cpp computes. "
                "Measure it with llama-perplexity."
            )
    return rotations
