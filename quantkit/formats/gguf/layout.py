"""A network in llama.cpp's terms: tensor names, permutations and hyperparameters, for writing and reading."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from quantkit import nn
from quantkit.architectures import Architecture, Config
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.heads import TaskHead
from quantkit.architectures.model_type import GgufMapping, GgufOrder, require_for_gguf
from quantkit.architectures.rotary import Rope
from quantkit.architectures.weights import unwrapped
from quantkit.architectures.wrappers import language_model_config
from quantkit.backends.specs import AttentionSpec
from quantkit.base.errors import InputError, brief

ROPE_FACTORS = "rope_freqs.weight"
_YARN_RAMP = (32, 1)  # llama.cpp's, which a file cannot change
_EXPERT_NAMES = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_POOLING_TYPES: dict[tuple[str, ...], int] = {("mean",): 1, ("first",): 2, ("last",): 3}
_NEVER_ROTATED = 1e30  # the factor of a frequency of zero


class ExpertPlace(NamedTuple):
    name: str  # of the tensor that holds this projection of all the layer's experts
    expert: int
    experts: int


@dataclass(frozen=True, eq=False)
class GgufLayout:
    loaded: LoadedModel
    mapping: GgufMapping
    attention: AttentionSpec
    settings: dict[str, Any]  # by key, without the architecture's prefix
    constants: dict[str, np.ndarray]  # float tensors that no layer names, such as the factors of RoPE
    orders: dict[str, GgufOrder]

    @property
    def architecture(self) -> str:
        return self.mapping.architecture

    @property
    def window(self) -> int | None:
        """The float model's shortest sliding window, if llama.cpp ignores this architecture's."""
        return _ignored_window(self.loaded.network, self.mapping)

    @cached_property
    def expert_places(self) -> dict[str, ExpertPlace]:
        """By the path of each expert's projection."""
        places = {}
        for index, block in enumerate(self.loaded.network.blocks):
            for mlps in (module.mlps for module in block.modules() if isinstance(module, nn.Experts)):
                for expert, mlp in enumerate(mlps):
                    for layer, name in zip((*mlp.gate_up.layers, mlp.down), _EXPERT_NAMES, strict=True):
                        places[layer.path] = ExpertPlace(f"blk.{index}.{name}", expert, len(mlps))
        return places

    def name_of(self, path: str, module: nn.Module | None = None) -> str:
        """A layer's GGUF name, without ".weight" or ".bias", from the stored name of its weight."""
        head = self.loaded.network.head
        if head is not None and path == head.path:  # a tied embedding shares the head's tensor
            return "output" if module is head else "token_embd"
        if path in self.expert_places:
            return self.expert_places[path].name
        parts, names = unwrapped(path).split(".")[:-1], self.mapping.tensor_names
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        name = next((names[ending] for ending in endings if ending in names), None)
        if name is None:
            raise InputError(f"llama.cpp's {self.architecture} architecture has no tensor for {brief(path)}.")
        block = next(filter(str.isdecimal, parts), None)
        return name if block is None else f"blk.{block}.{name}"

    def order(self, name: str) -> GgufOrder:
        return self.orders.get(name.rpartition(".")[2], GgufOrder())


def reordered(rows: np.ndarray, order: GgufOrder) -> np.ndarray:
    """Whole runs of `order.rows`, as values or as encoded bytes, permuted by `order`."""
    if order.rows is not None:
        rows = rows.reshape(-1, len(order.rows), *rows.shape[1:])[:, order.rows].reshape(rows.shape)
    if order.column_runs is not None:
        rows = rows.reshape(len(rows), len(order.column_runs), -1)[:, order.column_runs].reshape(rows.shape)
    return rows


def layout_of(loaded: LoadedModel) -> GgufLayout:
    """The layout of a model whose type has a GGUF mapping. One that llama.cpp would run differently is refused."""
    config = Config(loaded.checkpoint.config or {}, loaded.folder, str(loaded.folder / "config.json"))
    config, network = language_model_config(config), loaded.network
    mapping = loaded.model_type.gguf if loaded.model_type else None
    assert mapping is not None
    specs = [module.spec for module in network.modules() if isinstance(module, nn.Attention)]
    require_for_gguf(config, bool(specs), "no attention layer")
    spec = max(specs, key=lambda each: (each.rotary is not None, each.window is None))  # the first with full attention
    rope_config, positions = mapping.rope_config(config), network.traits.max_tokens
    if spec.rotary and Rope(rope_config, None).kind in ("linear", "longrope"):  # the config counts the scaled positions
        positions = rope_config.count("max_position_embeddings", positions)
    context = min(length for length in (positions, _ignored_window(network, mapping)) if length)
    scale = mapping.attention_scale(config) if mapping.attention_scale else spec.head_dim**-0.5
    require_for_gguf(config, all(math.isclose(each.scale, scale) for each in specs), "another attention scale")
    is_tied = network.head is None or bool(loaded.tensors[network.head.path].aliases)
    require_for_gguf(config, is_tied or not mapping.tied_head, "a head that is not tied to the embedding")
    settings = {"block_count": len(network.blocks), "context_length": context, "attention.head_count": spec.heads}
    settings |= mapping.hyperparameters(config) | _pooling_settings(config, network)
    rope, factors = _rope_settings(rope_config, mapping, spec)
    constants = ({} if factors is None else {ROPE_FACTORS: factors}) | mapping.constants(config, network)
    interleaved = GgufOrder(np.arange(spec.head_dim).reshape(2, -1).T.ravel()) if mapping.permuted else GgufOrder()
    orders = dict.fromkeys(mapping.permuted, interleaved) | mapping.orders(config)
    return GgufLayout(loaded, mapping, spec, settings | rope, constants, orders)


def _ignored_window(network: Architecture, mapping: GgufMapping) -> int | None:
    layers = (module for module in network.modules() if isinstance(module, nn.Attention) and not mapping.window_period)
    return min((layer.spec.window for layer in layers if layer.spec.window), default=None)


def _pooling_settings(config: Config, network: Architecture) -> dict[str, Any]:
    """llama.cpp pools an embedder's tokens. Whether it then normalizes is up to its caller."""
    if not network.traits.is_embedder:
        return {}
    head = next(module for module in network.modules() if isinstance(module, TaskHead))
    require_for_gguf(config, head.poolings in _POOLING_TYPES, f"the pooling {' and '.join(head.poolings)}")
    is_plain = all(isinstance(layer, nn.L2Norm) for _, layer in head.layers.children())
    require_for_gguf(config, is_plain, "layers after its pooling")
    return {"pooling_type": _POOLING_TYPES[head.poolings]}


def _rope_settings(
    config: Config, mapping: GgufMapping, spec: AttentionSpec
) -> tuple[dict[str, Any], np.ndarray | None]:
    """The RoPE keys, and frequency factors for a scaling that the keys cannot express."""
    if spec.rotary is None:
        return {}, None
    rope = Rope(config, config.count("max_position_embeddings", 0, low=0) or None)
    settings: dict[str, Any] = {"rope.freq_base": rope.theta}
    if rope.kind == "default":
        return settings, None
    gain, factors, (*ramp, truncate) = spec.rotary.gain, None, rope.ramp
    is_plain_yarn = (
        rope.kind == "yarn" and (*ramp, truncate) == (*_YARN_RAMP, mapping.truncates_yarn) and rope.factor >= 1
    )
    if rope.kind == "linear" or is_plain_yarn:
        settings |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": rope.factor}
        if rope.kind == "yarn":
            settings["rope.scaling.original_context_length"] = rope.original_length
            gain /= 1 + 0.1 * math.log(rope.factor)  # which llama.cpp applies by itself
    elif rope.kind == "longrope":
        require_for_gguf(config, mapping.longrope, "LongRoPE")
        settings["rope.scaling.original_context_length"] = rope.original_length
    else:
        require_for_gguf(config, mapping.rope_factors, f"this {rope.kind} rotary scaling")
        plain = rope.theta ** -(np.arange(0, spec.head_dim, 2) / spec.head_dim)
        with np.errstate(divide="ignore"):
            factors = np.minimum(plain / spec.rotary.frequencies, _NEVER_ROTATED).astype(np.float32)
    return settings | ({} if math.isclose(gain, 1) else {"rope.scaling.attn_factor": gain}), factors
