"""A tensor's role in its model, and matching tensor names against globs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from quantkit.quant.arrays import Shape

ROLES = (
    "linear",
    "conv",
    "embedding",
    "head",  # the LM head; with tied weights it is the input embedding too
    "other",  # a matrix that no known layer runs, so it has no activations
)
# torch's usual name, the matrices of its recurrent layers, and experts that are stacked in one tensor.
_WEIGHT_NAME = re.compile(r"(weight|weight_(ih|hh|hr)(_l\d+)?(_reverse)?|experts\.(mlp\.)?(\w+_proj|[wv]\d))$")
_ROUTER_NAME = re.compile(r"(?P<block>(.*\.)?)(?P<layer>router|gate|shared_expert_gate)(\.\w+)?\.weight")


def is_weight_name(name: str) -> bool:
    """Whether the name looks like a matmul's or a convolution's weight, for models of no known architecture."""
    return _WEIGHT_NAME.search(name) is not None


def routers(names: Collection[str]) -> set[str]:
    """The names of mixture-of-experts router weights. A `gate` counts only if it has experts beside it."""
    with_experts = {name.partition("experts.")[0] for name in names if "experts." in name}
    found = filter(None, map(_ROUTER_NAME.fullmatch, names))
    return {match[0] for match in found if match["layer"] == "router" or match["block"] in with_experts}


@dataclass(frozen=True)
class TensorInfo:
    """A tensor that may be quantized."""

    name: str
    role: str
    shape: Shape
    input_axis: int = 1
    groups: int = 1  # of a convolution
    aliases: tuple[str, ...] = ()  # the names of the weights that are tied to it
    after_relu: bool = False  # whether an imported graph shows that a linear layer's input is never negative
    stack: str | None = None  # for an expert's matrix, a glob for that projection in all of its layer's experts

    @property
    def has_inputs(self) -> bool:
        """Whether it multiplies activations, which calibration can observe."""
        return self.role in ("linear", "conv", "head")

    @property
    def is_dense(self) -> bool:
        """Whether each output depends on every input channel, unlike in a grouped convolution."""
        return self.has_inputs and self.groups == 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.shape[1] == 1

    def matches(self, pattern: str) -> bool:
        """Whether the glob matches a name, or consecutive dotted parts of it: `down_proj`, `layers.0`, `*.mlp.*`."""
        globs = (f"*.{pattern.strip('.')}.*", f".{pattern}.")
        return any(
            name == pattern or fnmatchcase(f".{name}.", glob) for name in (self.name, *self.aliases) for glob in globs
        )


def by_stack(tensors: Iterable[TensorInfo]) -> dict[str, tuple[str, ...]]:
    """The tensors' names, with those of experts together under their `stack`. Any other stands under its own name."""
    found: dict[str, list[str]] = {}
    for tensor in tensors:
        found.setdefault(tensor.stack or tensor.name, []).append(tensor.name)
    return {name: tuple(members) for name, members in found.items()}
