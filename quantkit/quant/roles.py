"""What a tensor does in its model, and the globs that pick tensors out."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from quantkit.quant.scheme import Shape

ROLES = (
    "linear",
    "conv",
    "embedding",
    "head",  # the product with a vocabulary; where it is tied, this is the table too
    "other",  # a matrix that no known layer runs, so it has no activations
)


@dataclass(frozen=True)
class TensorInfo:
    """A tensor that may be quantized."""

    name: str
    role: str
    shape: Shape
    input_axis: int = 1
    groups: int = 1  # of a convolution
    aliases: tuple[str, ...] = ()  # the names of what is tied to it

    def matches(self, pattern: str) -> bool:
        """Whether the glob fits a name, or any run of its dotted parts: `down_proj`, `layers.0`, `*.mlp.*`."""
        globs = (f"*.{pattern.strip('.')}.*", f".{pattern}.")
        return any(
            name == pattern or fnmatchcase(f".{name}.", glob) for name in (self.name, *self.aliases) for glob in globs
        )
