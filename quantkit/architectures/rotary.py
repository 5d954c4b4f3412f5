"""Rotary frequencies, with the kinds of scaling that stretch them to longer texts."""

from __future__ import annotations

import math

import numpy as np

from quantkit.architectures.config import Config
from quantkit.backends.specs import Rotary
from quantkit.base.errors import InputError


def rotary(config: Config, head_dim: int, positions: int) -> tuple[Rotary, int]:
    """The rotation, and how many positions it serves. Old configs have `rope_scaling`, new ones `rope_parameters`."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    # "dynamic" scaling begins past the trained positions, where quantkit does not go.
    kind = rope.choice("rope_type", ("default", "linear", "dynamic", "llama3", "yarn"), rope.get("type", "default"))
    usual_theta = config.section("rope_parameters").get("rope_theta", config.get("rope_theta", 10000.0))
    theta = rope.number("rope_theta", usual_theta, positive=True)
    if rope.number("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1 or head_dim % 2 or theta <= 1:
        raise InputError(f"{rope.where}: this family needs whole heads of an even size rotated, and a theta above 1.")
    # The exponents and powers are rounded to float32, as the models were trained with them.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind in ("default", "dynamic"):
        return Rotary(frequencies), positions
    trained = rope.count("original_max_position_embeddings", config.get("original_max_position_embeddings", positions))
    factor = rope.number("factor", positions / trained if kind == "yarn" else None, positive=True)
    stretched, gain = np.ones(len(frequencies)), 1.0
    if kind == "llama3":
        stretched = _llama3_shares(rope, frequencies * trained / (2 * math.pi))
    elif kind == "yarn":
        stretched, gain = _yarn_shares(rope, head_dim, theta, trained), _yarn_gain(rope, factor)
    frequencies = (frequencies * (1 - stretched + stretched / factor)).astype(np.float32)
    return Rotary(frequencies, gain), positions if kind == "llama3" else max(
        positions, int(min(trained * factor, 2**24))
    )


def _llama3_shares(rope: Config, turns: np.ndarray) -> np.ndarray:
    """How far each frequency is stretched: wholly if it turns seldom over the trained length, not at all if often."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return 1 - np.clip((turns - low) / max(high - low, 1e-9), 0, 1)


def _yarn_shares(rope: Config, head_dim: int, theta: float, trained: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(trained / (2 * math.pi * times)) / (2 * math.log(theta))

    first, last = pair_that_turns(rope.number("beta_fast", 32) or 32), pair_that_turns(rope.number("beta_slow", 1) or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_gain(rope: Config, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    return rope.number("attention_factor", magnitude(above) / magnitude(below) if above and below else magnitude(1))
