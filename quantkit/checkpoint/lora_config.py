"""peft's adapter_config.json. Each option is followed, has no bearing on the merged weights, or is refused by name."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.base.documents import read_json_object
from quantkit.base.errors import InputError, brief, check_count

ADAPTER_CONFIG = "adapter_config.json"
MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload(), and give the result."

_FOLLOWED = (
    "peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern",
    "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights", "ensure_weight_tying",
)  # fmt: skip
# These say which tensors were saved, or how the base's are laid out, and the tensors themselves show both.
_SHOWN_BY_TENSORS = (
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    "lora_bias", "fan_in_fan_out",
)  # fmt: skip
_FOR_TRAINING = (
    "lora_dropout", "inference_mode", "peft_version", "runtime_config", "eva_config", "megatron_core",
    "qalora_group_size",
)  # fmt: skip
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA, OLoRA, LoftQ and the like change it
_CLASS_ENDINGS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}


@dataclass(frozen=True)
class LoraConfig:
    file: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> LoraConfig:
        values = read_json_object(file)
        if (kind := values.get("peft_type", "LORA")) != "LORA":
            raise InputError(f"{file}: its peft_type is {brief(kind)}, and only LORA is merged. {MERGE_WITH_PEFT}")
        known = (*_FOLLOWED, *_SHOWN_BY_TENSORS, *_FOR_TRAINING)
        if refused := next((key for key, value in values.items() if value and key not in known), None):
            raise InputError(f"{file}: sets {brief(refused)}, which quantkit does not follow. {MERGE_WITH_PEFT}")
        if (start := values.get("init_lora_weights", True)) not in _LEAVE_THE_BASE:
            raise InputError(
                f"{file}: its init_lora_weights is {brief(start)}, which may change the base model's weights. "
                f"{MERGE_WITH_PEFT}"
            )
        return cls(file, values)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.values.get(key), bool | None):
            raise InputError(f"{self.file}: {key} must be true or false, not {brief(value)}.")
        return bool(value)

    def text(self, key: str) -> str | None:
        if not isinstance(value := self.values.get(key), str | None):
            raise InputError(f"{self.file}: {key} must be a string, not {brief(value)}.")
        return value or None

    def rank(self, module: str) -> int:
        return check_count(f"{self.file}: r", self._of_module("rank_pattern", "r", module))

    def scaling(self, module: str) -> float:
        alpha, rank = self._of_module("alpha_pattern", "lora_alpha", module), self.rank(module)
        if isinstance(alpha, bool) or not (isinstance(alpha, int | float) and abs(alpha) < 1e30):
            raise InputError(f"{self.file}: lora_alpha must be a number, not {brief(alpha)}.")
        return float(alpha / (math.sqrt(rank) if self.flag("use_rslora") else rank))

    def model_class(self, base_class: str) -> str:
        """The transformers class that the adapter was trained on, given the one that the base was saved from."""
        mapping = self.values.get("auto_mapping")
        named = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        if (ending := _CLASS_ENDINGS.get(self.text("task_type") or "")) is None:
            return named if isinstance(named, str) else base_class
        return re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", base_class) + ending

    def _of_module(self, patterns_key: str, key: str, module: str) -> Any:
        """The value of the first pattern that matches the end of the module's name, or else that of `key`."""
        patterns = self.values.get(patterns_key) or {}
        try:
            found = [value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (AttributeError, re.error):
            raise InputError(f"{self.file}: {patterns_key} must map regular expressions to numbers.") from None
        return found[0] if found else self.values.get(key, 8)
