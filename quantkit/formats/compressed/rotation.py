"""A Hadamard rotation of the inputs, in the `transform_config` of compressed-tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.architectures import Config
from quantkit.base.errors import InputError
from quantkit.formats.compressed.settings import matches, names_in
from quantkit.quant import Rotate
from quantkit.quant.inputs import ROTATION_SIZES

WARNING = (
    "This model has Hadamard-rotated weights. vLLM 0.33 runs them on CUDA, in 16 bits and with no tensor parallelism. "
    "transformers 5.27 ignores the transform_config, and gives garbage."
)
_GROUP = "v"
MATRIX_SUFFIX = f"{_GROUP}_input.weight"
_IN_WEIGHTS = ("weight_input", "weight_output")  # the locations that were applied before the model was saved


def sign_matrix(rotation: Rotate) -> np.ndarray:
    """The Hadamard matrix, with entries of 1 and -1."""
    return np.sign(rotation.on_inputs(np.eye(rotation.size, dtype=np.float32)))


def transform_config(rotation: Rotate, ignored: list[str]) -> dict[str, Any]:
    shared = {"targets": ["Linear"], "ignore": ignored}
    apply = [shared | {"location": "input"}, shared | {"location": "weight_input", "inverse": True}]
    return {"config_groups": {_GROUP: {"type": "hadamard", "head_dim": rotation.size, "apply": apply}}}


@dataclass(frozen=True)
class InputRotation:
    """A rotation that the runtime applies to the inputs of some layers."""

    group: str
    rotation: Rotate
    targets: tuple[str, ...]
    ignore: tuple[str, ...]

    def applies_to(self, module: str, where: object) -> bool:
        chosen, ignored = (
            any(matches(each, module, "Linear", where) for each in part) for part in (self.targets, self.ignore)
        )
        return chosen and not ignored


def read_rotations(settings: Config) -> list[InputRotation]:
    """The transforms that are left to the runtime. Any but a plain Hadamard rotation of inputs is refused."""
    groups, found = settings.section("transform_config").section("config_groups"), []
    for name in groups.values:
        group = groups.section(name)
        if not isinstance(steps := group.get("apply"), list) or not all(isinstance(step, dict) for step in steps):
            raise InputError(f"{group.where}: 'apply' must be a list of objects.")
        for step in (Config(step, where=group.where) for step in steps if step.get("location") not in _IN_WEIGHTS):
            is_plain = group.get("type") == "hadamard" and not (group.get("randomize") or group.get("requires_grad"))
            if not is_plain or step.get("location") != "input" or group.get("head_dim") not in ROTATION_SIZES:
                raise InputError(
                    f"{group.where}: of the transforms, quantkit runs only Hadamard rotations of inputs that are not "
                    f"randomized, with a head_dim of up to {ROTATION_SIZES[-1]}."
                )
            rotation = Rotate(group.count("head_dim"))
            found.append(InputRotation(name, rotation, names_in(step, "targets"), names_in(step, "ignore", [])))
    return found
