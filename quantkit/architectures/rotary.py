"""Rotary frequencies, with the kinds of scaling that stretch them to longer texts."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quantkit.architectures.config import Config
from quantkit.backends.specs import Rotary
from quantkit.base.errors import InputError


@dataclass(frozen=True)
class Rope:
    """What a config says of its rotation. Old configs have `rope_scaling`, new ones `rope_parameters`."""

    config: Config
    positions: int | None  # its max_position_embeddings

    @property
    def section(self) -> Config:
        return self.config.section("rope_scaling" if self.config.get("rope_scaling") else "rope_parameters")

    @property
    def kind(self) -> str:
        kinds = ("default", "linear", "dynamic", "llama3", "yarn")
        kind = self.section.choice("rope_type", kinds, self.section.get("type", "default"))
        return "default" if kind == "dynamic" else kind  # which begins past the trained positions, where we do not go

    @property
    def theta(self) -> float:
        usual = self.config.section("rope_parameters").get("rope_theta", self.config.get("rope_theta", 10000.0))
        return self.section.number("rope_theta", usual, positive=True)

    @property
    def trained(self) -> int:
        """The positions before they were stretched."""
        key = "original_max_position_embeddings"
        return self.section.count(key, self.config.get(key, self.positions))

    @property
    def factor(self) -> float:
        usual = self.positions / self.trained if self.kind == "yarn" and self.positions else None
        return self.section.number("factor", usual, positive=True)

    @property
    def ramp(self) -> tuple[float, float, bool]:
        """YaRN's: the turns at which stretching begins and is whole, and whether it does so at whole pairs."""
        own = self.section
        return own.number("beta_fast", 32) or 32, own.number("beta_slow", 1) or 1, own.flag("truncate", True)


def rotary(config: Config, head_dim: int, positions: int) -> tuple[Rotary, int]:
    """The rotation, and how many positions it serves."""
    rope = Rope(config, positions)
    own, kind, theta = rope.section, rope.kind, rope.theta
    if own.number("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1 or head_dim % 2 or theta <= 1:
        raise InputError(f"{own.where}: this family needs whole heads of an even size rotated, and a theta above 1.")
    # The exponents and powers are rounded to float32, as the models were trained with them.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "default":
        return Rotary(frequencies), positions
    stretched, gain = np.ones(len(frequencies)), 1.0
    if kind == "llama3":
        stretched = _llama3_shares(own, frequencies * rope.trained / (2 * math.pi))
    else:
        positions = max(positions, int(min(rope.trained * rope.factor, 2**24)))
    if kind == "yarn":
        stretched, gain = _yarn_shares(rope, head_dim), _yarn_gain(own, rope.factor)
    frequencies = (frequencies * (1 - stretched + stretched / rope.factor)).astype(np.float32)
    return Rotary(frequencies, gain), positions


def _llama3_shares(rope: Config, turns: np.ndarray) -> np.ndarray:
    """How far each frequency is stretched: wholly if it turns seldom over the trained length, not at all if often."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return 1 - np.clip((turns - low) / max(high - low, 1e-9), 0, 1)


def _yarn_shares(rope: Rope, head_dim: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(rope.trained / (2 * math.pi * times)) / (2 * math.log(rope.theta))

    fast, slow, whole_pairs = rope.ramp
    first, last = pair_that_turns(fast), pair_that_turns(slow)
    if whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_gain(rope: Config, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    return rope.number("attention_factor", magnitude(above) / magnitude(below) if above and below else magnitude(1))
