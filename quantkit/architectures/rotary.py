"""RoPE frequencies, with linear, Llama 3, YaRN and LongRoPE scaling."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quantkit.architectures.config import Config
from quantkit.backends.specs import Rotary
from quantkit.base.errors import InputError


@dataclass(frozen=True)
class Rope:
    """A config's RoPE settings. Old configs have `rope_scaling`, new ones `rope_parameters`."""

    config: Config
    positions: int | None  # its max_position_embeddings

    @property
    def section(self) -> Config:
        return self.config.section("rope_scaling" if self.config.get("rope_scaling") else "rope_parameters")

    @property
    def kind(self) -> str:
        kinds = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional", "mrope")
        kind = self.section.choice("rope_type", kinds, self.section.get("type", "default"))
        # Dynamic scaling only acts past the trained length, and multimodal RoPE only on images.
        return "default" if kind in ("dynamic", "mrope") else kind

    @property
    def theta(self) -> float:
        default = self.config.section("rope_parameters").get("rope_theta", self.config.get("rope_theta", 10000.0))
        return self.section.number("rope_theta", default, positive=True)

    @property
    def original_length(self) -> int:
        """The context length before scaling."""
        key = "original_max_position_embeddings"
        return self.section.count(key, self.config.get(key, self.positions))

    @property
    def factor(self) -> float:
        default = (
            self.positions / self.original_length if self.kind in ("yarn", "longrope") and self.positions else None
        )
        return self.section.number("factor", default, positive=True)

    @property
    def fraction(self) -> float:
        """The share of each head that is rotated."""
        return self.section.number("partial_rotary_factor", self.config.get("partial_rotary_factor", 1))

    def longrope_factors(self, key: str, count: int) -> np.ndarray:
        """What LongRoPE divides each frequency by: `short_factor` within the original length, `long_factor` past it."""
        values, where = self.section.get(key), self.section.where
        if not isinstance(values, list) or len(values) != count:
            raise InputError(f"{where}: {key!r} must list {count} numbers, one for each rotary frequency.")
        return np.array([Config({key: value}, where=where).number(key, positive=True) for value in values], np.float32)

    @property
    def ramp(self) -> tuple[float, float, bool]:
        """YaRN's beta_fast, beta_slow and truncate."""
        section = self.section
        return (
            section.number("beta_fast", 32) or 32,
            section.number("beta_slow", 1) or 1,
            section.flag("truncate", True),
        )


def of_layer_type(config: Config, layer_type: str, theta: float, scaled: bool = False) -> Config:
    """The config with one layer type's RoPE. An older `rope_scaling` holds for full attention, or if `scaled`."""
    own = dict(config.section("rope_parameters").section(layer_type).values)
    if scaled or layer_type == "full_attention":
        own |= config.section("rope_scaling").values
    return config.with_values(rope_scaling=None, rope_parameters=own, rope_theta=theta)


def rotary(config: Config, head_dim: int, positions: int, partial: bool = False) -> tuple[Rotary, int]:
    """The RoPE frequencies, and the context length after scaling. `partial` allows part of a head to be rotated."""
    rope = Rope(config, positions)
    section, kind, theta = rope.section, rope.kind, rope.theta
    if partial and kind != "proportional":
        head_dim = int(head_dim * rope.fraction)
    if not (0 < rope.fraction <= 1 if partial else rope.fraction == 1) or head_dim % 2 or not head_dim or theta <= 1:
        heads = "an even part of each head" if partial else "whole heads of an even size"
        raise InputError(f"{section.where}: this family needs {heads} rotated, and a theta above 1.")
    # The exponents and powers are rounded to float32, as the models were trained with them.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "default":
        return Rotary(frequencies), positions
    if kind == "proportional":
        frequencies[int(rope.fraction * head_dim // 2) :] = 0
        return Rotary(frequencies / np.float32(section.number("factor", 1, positive=True))), positions
    if (
        kind == "longrope"
    ):  # past the original length, every position changes its frequencies, so the context ends there
        gain = math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(max(rope.original_length, 2)))
        frequencies /= rope.longrope_factors("short_factor", len(frequencies))
        return Rotary(frequencies, section.number("attention_factor", gain)), min(positions, rope.original_length)
    interpolated, gain = np.ones(len(frequencies)), 1.0
    if kind == "llama3":
        interpolated = _llama3_ramp(section, frequencies * rope.original_length / (2 * math.pi))
    else:
        positions = max(positions, int(min(rope.original_length * rope.factor, 2**24)))
    if kind == "yarn":
        interpolated, gain = _yarn_ramp(rope, head_dim), _yarn_attention_factor(section, rope.factor)
    frequencies = (frequencies * (1 - interpolated + interpolated / rope.factor)).astype(np.float32)
    return Rotary(frequencies, gain), positions


def _llama3_ramp(rope: Config, rotations: np.ndarray) -> np.ndarray:
    """Each frequency's interpolation weight: 1 with few rotations over the original length, and 0 with many."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return 1 - np.clip((rotations - low) / max(high - low, 1e-9), 0, 1)


def _yarn_ramp(rope: Rope, head_dim: int) -> np.ndarray:
    def correction_dim(rotations: float) -> float:
        return head_dim * math.log(rope.original_length / (2 * math.pi * rotations)) / (2 * math.log(rope.theta))

    fast, slow, truncate = rope.ramp
    first, last = correction_dim(fast), correction_dim(slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_attention_factor(rope: Config, factor: float) -> float:
    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    return rope.number("attention_factor", mscale(above) / mscale(below) if above and below else mscale(1))
