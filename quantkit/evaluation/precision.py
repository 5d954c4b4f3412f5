"""The float side of a comparison in less than float32, for those who ask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantkit.backends import Backend, Tensor, cuda
from quantkit.base.errors import InputError, check_choice, warn
from quantkit.data import Inputs
from quantkit.evaluation.runners import Runner

PRECISIONS = ("f32", "bf16")


@dataclass(frozen=True, eq=False)
class _Narrowed:
    """It runs on a twin of the backend, so the layers that the quantized model keeps in float stay float32."""

    inner: Runner
    precision: str

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        return self.inner.outputs(cuda.at_precision(self.precision), batches, advance)

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        return self.inner.logits(cuda.at_precision(self.precision), hidden)

    def rest(self) -> None:
        self.inner.rest()


def at_precision(runner: Runner, precision: str, ops: Backend) -> Runner:
    """`runner`, with the operands of its linear layers rounded to that type."""
    check_choice("--float-precision", precision, PRECISIONS)
    if precision == "f32":
        return runner
    if ops.device != "cuda":
        raise InputError(
            f"--float-precision {precision} needs a GPU, and this run is on the {ops.name} backend. "
            "Leave it out, or pass --backend cuda."
        )
    warn(f"The float model's linear layers ran in {precision}, so every figure includes that type's own rounding.")
    return _Narrowed(runner, precision)
