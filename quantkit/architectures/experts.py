"""Reading a mixture of experts, whether its experts are stored one by one or fused."""

from __future__ import annotations

from dataclasses import dataclass

from quantkit import nn
from quantkit.architectures.config import Config
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.checkpoint.stacks import ExpertStack

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MAX_EXPERTS = 4096


class SparseMlp(nn.Module):
    """A router, which stays float, and its experts."""

    def __init__(self, router: nn.Module, experts: nn.Experts) -> None:
        self.router, self.experts = router, experts

    def forward(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.experts.forward(ops, x, self.router.forward(ops, x))
        return y if residual is None else ops.add(residual, y)


@dataclass(frozen=True)
class ExpertsConfig:
    num_experts: int
    num_experts_per_tok: int
    hidden_size: int
    intermediate_size: int
    hidden_act: str

    @classmethod
    def read(
        cls, config: Config, size_key: str, hidden_act: str, top_k_key: str = "num_experts_per_tok"
    ) -> ExpertsConfig:
        count = config.count(
            "num_local_experts" if config.get("num_local_experts") else "num_experts", high=_MAX_EXPERTS
        )
        sizes = config.count("hidden_size"), config.count(size_key)
        return cls(count, config.count(top_k_key, high=count), *sizes, hidden_act)

    def stacks(self, gate_up: str, down: str, transposed: bool = False, interleaved: bool = False) -> list[ExpertStack]:
        count, hidden, inner = self.num_experts, self.hidden_size, self.intermediate_size
        return [
            ExpertStack(gate_up, count, (inner, hidden), (".gate", ".up"), transposed, interleaved),
            ExpertStack(down, count, (hidden, inner), transposed=transposed),
        ]

    def read_fused(self, weights: Weights, stacks: list[ExpertStack]) -> list[list[nn.Linear]]:
        """Each expert's gate, up and down projections."""
        stacks = [weights.unstack(stack) for stack in stacks]
        return [
            [
                weights.expert(name, stack.matrix_shape, glob)
                for stack in stacks
                for name, glob in zip(stack.names(index), stack.names("*"), strict=True)
            ]
            for index in range(self.num_experts)
        ]

    def read_projections(
        self, weights: Weights, path: str, names: tuple[str, ...] = PROJECTIONS, stacks: list[ExpertStack] | None = None
    ) -> list[list[nn.Linear]]:
        """Each expert's gate, up and down projections: `path`.0.`names` and so on, or else from `stacks`."""
        first = f"{path}.0.{names[0]}.weight"
        if not weights.has(first):
            return self.read_fused(weights, stacks or self._usual_stacks(weights, path))
        stored = weights.stored_name(first).removesuffix(first.removeprefix(path))
        shapes = [(self.intermediate_size, self.hidden_size)] * 2 + [(self.hidden_size, self.intermediate_size)]
        return [
            [
                weights.expert(f"{path}.{index}.{name}.weight", shape, f"{stored}.*.{name}.weight")
                for name, shape in zip(names, shapes, strict=True)
            ]
            for index in range(self.num_experts)
        ]

    def _usual_stacks(self, weights: Weights, path: str) -> list[ExpertStack]:
        """Those of transformers 5, or their transposes, as Qwen3-VL's checkpoints have them."""
        usual, transposed = (self.stacks(f"{path}.gate_up_proj", f"{path}.down_proj", flag) for flag in (False, True))
        shapes = [weights.has(stack.name) and weights.shape(stack.name) for stack in usual]
        return (
            transposed if [stack.shape for stack in usual] != shapes == [each.shape for each in transposed] else usual
        )

    def experts(self, projections: list[list[nn.Linear]], normalize: bool = True) -> nn.Experts:
        mlps = [nn.GatedMlp(nn.Fused([gate, up], gated=True), down, self.hidden_act) for gate, up, down in projections]
        return nn.Experts(mlps, self.num_experts_per_tok, normalize)

    def read_router(self, weights: Weights, path: str, bias: bool = False) -> nn.Linear:
        return weights.linear(path, self.num_experts, self.hidden_size, bias, keep_float=True)

    def gguf_settings(self) -> dict[str, int]:
        return {
            "expert_count": self.num_experts,
            "expert_used_count": self.num_experts_per_tok,
            "expert_feed_forward_length": self.intermediate_size,
        }
