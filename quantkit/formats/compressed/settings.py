"""The `quantization_config` of a compressed-tensors model. Features that `eval` cannot run are refused."""

from __future__ import annotations

import re
from dataclasses import dataclass

from quantkit.architectures import Config
from quantkit.base.errors import InputError, brief
from quantkit.quant.number_formats import FP8, MXFP4, NVFP4
from quantkit.quant.number_formats.minifloat import MiniFloat

_FP4_FORMATS: dict[object, MiniFloat] = {(4, 16, "tensor_group"): NVFP4, (4, 32, "group"): MXFP4}
_MAX_QUANTIFIERS = 6  # in a target's pattern, where each further one multiplies the time that a match can take


@dataclass(frozen=True)
class QuantizationArgs:
    """Weight or activation quantization. `span` is the rows and columns that share a scale, where None is all."""

    bits: int
    affine: bool
    dynamic: bool
    strategy: str
    span: tuple[int | None, int | None]
    float_format: MiniFloat | None = None  # None for integers

    @classmethod
    def read(cls, config: Config, strategies: tuple[str, ...]) -> QuantizationArgs:
        grouped = config.count("group_size", 0, low=-1)
        usual = "group" if grouped > 0 else "channel" if grouped else "tensor"
        strategy = config.choice("strategy", strategies, usual)
        span: tuple[int | None, ...] = (None, None) if strategy == "tensor" else (1, None)
        if strategy in ("group", "tensor_group"):
            span = 1, config.count("group_size")
        elif strategy == "block":
            span = config.counts("block_structure")
            if len(span) != 2:
                raise InputError(f"{config.where}: 'block_structure' must be two numbers.")
        bits, symmetric = config.count("num_bits", 8, high=8), config.flag("symmetric", True)
        is_float = config.choice("type", ("int", "float"), "int") == "float"
        float_format: MiniFloat | None = None
        if is_float and bits == FP8.bits:
            float_format = None if config.get("scale_dtype") == "torch.uint8" else FP8  # which would be MXFP8
        elif is_float:
            float_format = _FP4_FORMATS.get((bits, span[1], strategy))
        if (is_float and not (float_format and symmetric)) or (
            strategy == "tensor_group" and float_format is not NVFP4
        ):
            raise InputError(f"{config.where}: this is not an integer scheme, FP8, NVFP4 or MXFP4.")
        return cls(bits, not symmetric, _is_dynamic(config), strategy, (span[0], span[1]), float_format)

    def __str__(self) -> str:
        if self.float_format and self.float_format.fixed_block:
            return self.float_format.name
        size = {"group": f" {self.span[1]}", "block": f" {self.span[0]} x {self.span[1]}"}.get(self.strategy, "")
        return f"{'fp' if self.float_format else 'int'}{self.bits} {self.strategy}{size}" + " affine" * self.affine


def _is_dynamic(config: Config) -> bool:
    """NVFP4's "local" has dynamic block scales under a calibrated global scale."""
    return config.get("dynamic") == "local" or config.flag("dynamic", False)


@dataclass(frozen=True)
class ConfigGroup:
    targets: tuple[str, ...]
    weights: QuantizationArgs
    inputs: QuantizationArgs | None


def read_groups(settings: Config) -> list[ConfigGroup]:
    if settings.get("kv_cache_scheme"):
        raise InputError(
            f"{settings.where}: this model has a quantized KV cache (kv_cache_scheme), which quantkit cannot run."
        )
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    groups = settings.section("config_groups")
    if not groups.values:
        raise InputError(f"{settings.where}: lacks 'config_groups'.")
    return [_group(groups.section(name)) for name in groups.values]


def names_in(config: Config, key: str, default: list[str] | None = None) -> tuple[str, ...]:
    names = config.get(key, default)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{config.where}: {key!r} must be a list of names.")
    return tuple(names)


def _group(config: Config) -> ConfigGroup:
    targets = names_in(config, "targets")
    if config.get("output_activations") or not config.get("weights"):
        raise InputError(f"{config.where}: quantkit needs quantized weights and float output activations in a group.")
    weights = QuantizationArgs.read(config.section("weights"), ("tensor", "channel", "group", "tensor_group", "block"))
    if not config.get("input_activations"):
        return ConfigGroup(targets, weights, None)
    section = config.section("input_activations")
    inputs = QuantizationArgs.read(section, ("token", "group", "tensor_group") if _is_dynamic(section) else ("tensor",))
    if inputs.float_format is None:
        section.choice("num_bits", (8,), 8)
    return ConfigGroup(targets, weights, inputs)


def group_for(groups: list[ConfigGroup], module: str, kind: str, where: object) -> ConfigGroup:
    """The group of a quantized module of class `kind`: by its name, then by a pattern, and last by its class."""
    if len(groups) == 1:
        return groups[0]
    targets = sorted(((target, group) for group in groups for target in group.targets), key=lambda pair: pair[0])
    for fits in (module.__eq__, lambda target: _pattern_fits(target, module, where), kind.__eq__):
        for target, group in targets:
            if fits(target):
                return group
    raise InputError(f"{where}: no group of its config targets {brief(module)}, which has scales.")


def matches(target: str, module: str, kind: str, where: object) -> bool:
    return target in (module, kind) or _pattern_fits(target, module, where)


def _pattern_fits(target: str, module: str, where: object) -> bool:
    if not target.startswith("re:"):
        return False
    if len(re.findall(r"[*+{]|(?<!\()\?", target)) > _MAX_QUANTIFIERS or re.search(r"\)[*+{]", target):
        raise InputError(f"{where}: the target {brief(target)} repeats too much. Write it as several simpler ones.")
    try:
        return re.match(target[3:], module) is not None
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{where}: the target {brief(target)} is not a valid pattern ({error}).") from None
