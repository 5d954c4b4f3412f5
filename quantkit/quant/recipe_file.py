"""Validating and writing a recipe's TOML form."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from quantkit.base import limits
from quantkit.base.errors import InputError, brief, check_choice, check_keys
from quantkit.quant.named_schemes import named_scheme
from quantkit.quant.presets import PRESETS, TARGETS
from quantkit.quant.roles import ROLES
from quantkit.quant.scheme import INTEGERS, Scheme
from quantkit.quant.settings import ALGORITHM_KEYS, SETTING_KEYS, Settings

_TOP_KEYS = ("preset", "scheme", "target", "fit_plain", "own_text", "exclude", "rules", *SETTING_KEYS)
_RULE_KEYS = ("match", "role", *SETTING_KEYS)


def name_list(what: str, value: object) -> tuple[str, ...]:
    """Validate a name or a list of names, and return them as a tuple."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) and item for item in items):
        raise InputError(f'{what} must be a name or a list of names, such as ["lm_head"], not {brief(value)}.')
    return tuple(items)


def settings_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a TOML table, with those that they imply.

    `block_size` implies block granularity, `number_format` implies its `bits`, and `algorithms` turns off those that it
    does not list.
    """
    found = {key: table[key] for key in SETTING_KEYS if key in table}
    implied: dict[str, Any] = {"granularity": "block"} if "block_size" in found else {}
    if "number_format" in found:
        scheme = Scheme(bits=found.get("bits", Scheme.bits), number_format=found["number_format"])
        if found.get("bits", scheme.bits) != scheme.bits:
            raise InputError(f"{scheme.format.name} has {scheme.bits} bits, not {found['bits']}.")
        if scheme.format.fixed_block not in (None, found.get("block_size")) and found.get("block_size", 32) != 32:
            raise InputError(f"{scheme.format.name} has blocks of {scheme.block_size}, not {found['block_size']}.")
        implied |= {} if found["number_format"] == INTEGERS else {"bits": scheme.bits}
        found["number_format"] = scheme.number_format
    if "algorithms" in found:
        names = name_list("algorithms", found["algorithms"])
        found["algorithms"] = tuple(name for name in names if name not in (*ALGORITHM_KEYS, "static"))
        implied |= {key: name in names for name, key in ALGORITHM_KEYS.items()}
        implied |= {"activations": "static"} if "static" in names else {}
        listed = (key for key in (*ALGORITHM_KEYS.values(), "activations") if implied.get(key))
        if clash := next((key for key in listed if found.get(key, implied[key]) != implied[key]), None):
            raise InputError(f"{clash} = {brief(found[clash])} contradicts the list of algorithms.")
    return implied | found


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge settings, later ones overriding earlier ones. `bits` with no `number_format` means integers."""
    result: dict[str, Any] = {}
    for settings in layers:
        if "bits" in settings and "number_format" in result:
            result["number_format"] = INTEGERS
        result |= settings
    return result


def in_lower_case(table: Mapping[str, Any]) -> dict[str, Any]:
    """Lower-case the values of choices such as "Accurate" or "F16". Tensor names keep their case."""

    def lowered(value: Any) -> Any:
        if isinstance(value, list):
            return [lowered(item) for item in value]
        return (
            in_lower_case(value) if isinstance(value, Mapping) else value.lower() if isinstance(value, str) else value
        )

    return {key: value if key in ("match", "exclude") else lowered(value) for key, value in table.items()}


def check_document(document: Mapping[str, Any], where: str) -> None:
    check_keys(where, map(str, document), _TOP_KEYS)
    try:
        check_choice("preset", document.get("preset", "plain"), PRESETS)
        if "scheme" in document:
            named_scheme(document["scheme"])
        if "target" in document:
            check_choice("target", document["target"], TARGETS)
        check_choice("fit_plain", document.get("fit_plain", False), (False, True))
        if type(share := document.get("own_text", 0)) not in (int, float) or not 0 <= share < 1:
            raise InputError(f"own_text must be a share from 0 to under 1, not {brief(share)}.")
        Settings(**settings_in(document))
        patterns = len(name_list("exclude", document.get("exclude", ())))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    rules = document.get("rules", [])
    if not isinstance(rules, list | tuple) or not all(isinstance(rule, Mapping) for rule in rules):
        raise InputError(f"{where}: 'rules' must be a list of tables. Start each rule with a line [[rules]].")
    patterns += sum(_check_rule(rule, f"{where}, rule {number}") for number, rule in enumerate(rules, 1))
    if patterns > limits.RECIPE_PATTERNS:
        raise InputError(f"{where}: more than the limit of {limits.RECIPE_PATTERNS:,} patterns and roles.")


def _check_rule(rule: Mapping[str, Any], where: str) -> int:
    """Validate a rule, and return its number of patterns and roles."""
    if misplaced := next((key for key in rule if key in _TOP_KEYS and key not in _RULE_KEYS), None):
        raise InputError(f"{where}: {misplaced!r} is a key of the whole recipe. Move it above the first [[rules]].")
    check_keys(where, map(str, rule), _RULE_KEYS)
    try:
        patterns, roles = name_list("match", rule.get("match", ())), name_list("role", rule.get("role", ()))
        for role in roles:
            check_choice("role", role, ROLES)
        Settings(**settings_in(rule))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    if not (patterns or roles):
        raise InputError(f'{where}: selects no tensors. Give it a match, such as match = "down_proj", or a role.')
    if not settings_in(rule):
        raise InputError(f"{where}: sets nothing. Give it a setting, such as bits = 8 or float = true.")
    return len(patterns) + len(roles)


def to_toml(document: Mapping[str, Any]) -> str:
    tables = [_lines({key: value for key, value in document.items() if key != "rules"})]
    tables += ["[[rules]]\n" + _lines(rule) for rule in document.get("rules", ())]
    return "\n".join(tables)


def _lines(table: Mapping[str, Any]) -> str:
    return "".join(f"{key} = {_value(value)}\n" for key, value in table.items())


def _value(value: Any) -> str:
    # JSON's strings, numbers and lists are TOML's too, except that TOML wants DEL escaped.
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, list) and len(text) > 100:
        return "[\n" + "".join(f"    {_value(item)},\n" for item in value) + "]"
    return text
