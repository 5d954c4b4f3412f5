"""A recipe gives each tensor its settings. A preset, a recipe file and flags resolve into one recipe."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantkit.base.documents import read_toml
from quantkit.base.errors import InputError, brief, check_keys, suggestion
from quantkit.quant.named_schemes import LAYOUT_KEYS, NamedScheme, named_scheme
from quantkit.quant.presets import default_calibration, int8_embeddings_rule, preset_document
from quantkit.quant.recipe_file import check_document, in_lower_case, merge_settings, name_list, settings_in, to_toml
from quantkit.quant.roles import TensorInfo
from quantkit.quant.scheme import INTEGERS
from quantkit.quant.settings import SETTING_KEYS, Settings

__all__ = ["Recipe", "RecipeLike", "Rule", "Settings", "pattern_for", "resolve_recipe"]

_SIZE_KEYS = ("granularity", "block_size", "affine", "scale_dtype")
# The keys that the first release cannot read. A recorded recipe leaves them out where they have these values.
_OMITTED_DEFAULTS = {
    "number_format": INTEGERS, "algorithms": (), "own_text": 0.0,
    "sequential": False, "two_sided": False, "token_weights": False, "float_pixels": False,
    "int8_residuals": False,
}  # fmt: skip


def pattern_matches(pattern: str, tensor: TensorInfo) -> bool:
    """Whether a glob matches any consecutive dotted parts of the tensor's name. `^name` matches the whole name."""
    if pattern.startswith("^"):
        return pattern[1:] in (tensor.name, tensor.stack, *tensor.aliases)
    literal = not any(mark in pattern for mark in "*?[")
    if literal and not any(pattern.strip(".") in name for name in (tensor.name, *tensor.aliases)):
        return False  # a searched recipe names every tensor, and globs are slow
    return tensor.matches(pattern)


def pattern_for(name: str, tensors: Iterable[TensorInfo]) -> str:
    """A pattern that matches the named tensor, or the named stack of experts, and no other."""
    others = (tensor for tensor in tensors if name not in (tensor.name, tensor.stack))
    return f"^{name}" if any(pattern_matches(name, tensor) for tensor in others) else name


@dataclass(frozen=True)
class Rule:
    """Settings for the tensors that match a pattern in `match` and have one of `roles`. An empty list matches all."""

    settings: dict[str, Any]
    match: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Rule:
        return cls(
            settings_in(table), name_list("match", table.get("match", ())), name_list("role", table.get("role", ()))
        )

    def applies_to(self, tensor: TensorInfo) -> bool:
        if self.roles and tensor.role not in self.roles:
            return False
        return (
            not self.match
            or tensor.name in self.match
            or any(pattern_matches(pattern, tensor) for pattern in self.match)
        )

    def to_dict(self) -> dict[str, Any]:
        lists = {"match": list(self.match), "role": list(self.roles)}
        return {key: names for key, names in lists.items() if names} | self.settings


@dataclass(frozen=True)
class Recipe:
    """A tensor gets `defaults`, overridden by each rule that applies to it, in order. `preset` is only a label."""

    defaults: Settings = field(default_factory=Settings)
    exclude: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    preset: str = "plain"
    target: str | None = None
    fit_plain: bool = False  # enlarge the blocks of a few tensors, so that the model is no larger than under `plain`
    scheme: str | None = None  # a name of `named_schemes`. A GGUF one also chooses each tensor's type
    own_text: float = 0.0  # the share of a language model's calibration text that it writes itself

    def settings_for(self, tensor: TensorInfo) -> Settings | None:
        """The tensor's settings, or None if it stays float."""
        if any(pattern_matches(pattern, tensor) for pattern in self.exclude):
            return None
        overrides = [rule.settings for rule in self.rules if rule.applies_to(tensor)]
        changes = merge_settings({"number_format": self.defaults.number_format}, *overrides)
        settings = replace(self.defaults, **changes) if overrides else self.defaults
        return None if settings.float else settings

    def sets_format(self, tensor: TensorInfo) -> bool:
        """Whether a rule gives the tensor a number format of its own."""
        return any("bits" in rule.settings and rule.applies_to(tensor) for rule in self.rules)

    def with_rules(self, *rules: Rule) -> Recipe:
        return replace(self, rules=(*self.rules, *rules))

    def check_against(self, tensors: Collection[TensorInfo], kept: Iterable[str] = ()) -> None:
        """Refuse a pattern that matches nothing. An exclusion may also match `kept`, which always stay float."""
        all_tensors = [*tensors, *(TensorInfo(name, "other", ()) for name in kept)]
        patterns = [(pattern, True) for pattern in self.exclude]
        patterns += [(pattern, bool(rule.settings.get("float"))) for rule in self.rules for pattern in rule.match]
        for pattern, keeps_float in patterns:
            if not any(pattern_matches(pattern, tensor) for tensor in (all_tensors if keeps_float else tensors)):
                names = {name for tensor in tensors for name in (tensor.name, *tensor.aliases)}
                known = sorted({*names, *(part for name in names for part in name.split("."))})
                hint = suggestion(pattern.lower(), known) or suggestion(pattern, known)
                raise InputError(f"{brief(pattern)} matches no tensor{'' if keeps_float else ' to quantize'}.{hint}")
        if not any(self.settings_for(tensor) for tensor in tensors):
            raise InputError("Every tensor is excluded, so there is nothing to quantize.")

    def to_dict(self) -> dict[str, Any]:
        """The recipe with every setting explicit, so that `resolve_recipe` reproduces it even if a preset changes."""
        settings = {key: getattr(self.defaults, key) for key in SETTING_KEYS} | {"own_text": self.own_text}
        return {
            "preset": self.preset,
            **({"scheme": self.scheme} if self.scheme else {}),
            **({"target": self.target} if self.target else {}),
            **{key: value for key, value in settings.items() if (key, value) not in _OMITTED_DEFAULTS.items()},
            "fit_plain": self.fit_plain,
            "exclude": list(self.exclude),
            "rules": [rule.to_dict() for rule in self.rules],
        }

    def to_toml(self) -> str:
        return to_toml(self.to_dict())


RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def resolve_recipe(
    preset: str | None = None,
    recipe: RecipeLike | None = None,
    exclude: str | Iterable[str] | None = (),
    target: str | None = None,
    scheme: str | None = None,
    **flags: Any,
) -> Recipe:
    """Build a recipe. In rising precedence: the preset, the scheme, the recipe's settings, `flags`, and its rules.

    `recipe` is a TOML file, its contents as a dict, or a Recipe. `flags` are keys of `Settings`; None means not given.
    """
    check_keys("Options", flags, (*SETTING_KEYS, "own_text"))
    document, where = _document(recipe)
    named = {
        key: value
        for key, value in {"preset": preset, "target": target, "scheme": scheme, **flags}.items()
        if value is not None
    }
    patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else exclude
    named["exclude"] = name_list("--exclude", () if patterns is None else patterns)
    check_document(named, "Options")
    for key in ("preset", "target", "scheme"):
        if key in named and str(document.get(key, named[key])).lower() != named[key].lower():
            raise InputError(f"{where} has the {key} {document[key]}, and --{key} asks for {named[key]}. Drop one.")
    both = {**document, **named}
    given = merge_settings(settings_in(document), settings_in(named))
    if "scheme" in both:
        by_name = named_scheme(both["scheme"])
        given = _with_scheme(by_name, both.get("target"), given)
        both = {"preset": "accurate" if given["bits"] < 8 else "plain", **both, "target": by_name.target}
    chosen, target, scheme = both.get("preset", "plain"), both.get("target"), both.get("scheme") and by_name.name
    base = preset_document(chosen, given.get("bits", 8), target, given.get("activations") == "static")
    if all(key in document for key in SETTING_KEYS if key not in _OMITTED_DEFAULTS):  # a recorded recipe is whole
        base = {key: value for key, value in base.items() if key not in _OMITTED_DEFAULTS}
    user_rules = [Rule.from_dict(rule) for rule in document.get("rules", ())]
    return Recipe(
        Settings(**settings_in(base) | given),
        tuple(dict.fromkeys((*name_list("exclude", document.get("exclude", ())), *named["exclude"]))),
        (*_preset_rules(base, given, user_rules, scheme is None), *user_rules),
        chosen,
        target,
        document.get("fit_plain", base.get("fit_plain", False) and not any(key in given for key in _SIZE_KEYS)),
        scheme,
        float({"own_text": 0, **base, **both}["own_text"]),
    )


def _with_scheme(scheme: NamedScheme, target: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The scheme's settings, and then the given ones. One that would make it another scheme is refused."""
    if target not in (None, scheme.target):
        raise InputError(f"{scheme.name} is a scheme of {scheme.target}, not of {target}.")
    own = settings_in(scheme.settings)
    usual = Settings(**own)
    for key in (key for key in LAYOUT_KEYS if key in given and key not in scheme.adjustable):
        if given[key] != getattr(usual, key):
            raise InputError(f"{scheme.name} does not have {key} = {brief(given[key])}. Drop one of the two.")
    return own | {"calibration": default_calibration(usual.bits)} | dict(given)


def _document(recipe: RecipeLike | None) -> tuple[Mapping[str, Any], str]:
    where = "The recipe"
    if isinstance(recipe, Recipe):
        recipe = recipe.to_dict()
    elif isinstance(recipe, str | os.PathLike):
        where, recipe = str(recipe), in_lower_case(read_toml(Path(recipe)))
        if not recipe:
            raise InputError(f'{where}: sets nothing. Give it a line such as preset = "fast", or drop --recipe.')
    elif not isinstance(recipe, Mapping | None):
        raise InputError(f"A recipe is a TOML file's path, a dict or a Recipe, not {brief(recipe)}.")
    check_document(recipe or {}, where)
    return recipe or {}, where


def _preset_rules(
    base: Mapping[str, Any], given: Mapping[str, Any], user_rules: list[Rule], int8_embeddings: bool
) -> list[Rule]:
    """The preset's rules, without the settings that the user gave for all tensors."""
    rules = []
    for rule in map(Rule.from_dict, base["rules"]):
        if kept := {key: value for key, value in rule.settings.items() if key not in given}:
            rules.append(replace(rule, settings=kept))
    embeddings = Rule.from_dict(int8_embeddings_rule())
    return (
        [*rules, embeddings] if int8_embeddings and given.get("bits", 8) < 8 and embeddings not in user_rules else rules
    )
