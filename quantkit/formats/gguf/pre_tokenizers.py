"""llama.cpp's pre-tokenizers for byte-level BPE. A GGUF file holds only a name, which selects built-in patterns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _TRIPLE = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
_PUNCTUATION = r"[\p{P}!-/:-@\[-`{-~]+"
_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_MARKED_WORDS = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}|{_SYMBOLS}[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in turn, each to the pieces that the last one left
    ignore_merges: bool = False  # a piece that is a whole token is not built up by merges

    def with_digits_apart(self) -> PreTokenizer:
        return PreTokenizer((_DIGIT, *self.patterns), self.ignore_merges)


# Names that llama.cpp runs alike. An export writes the first.
_NAMES = {
    PreTokenizer((_GPT2,)): "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4",
    PreTokenizer((_DIGIT, _GPT2)): "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
    PreTokenizer((_words(_DIGIT),)): "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open",
    PreTokenizer((_MARKED_WORDS,)): "qwen35",
    PreTokenizer((_words(_TRIPLE),)): "dbrx smaug-bpe chatglm-bpe",
    PreTokenizer((_words(_TRIPLE),), True): "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    PreTokenizer((_cased_words(_DIGIT),), True): "tekken pixtral",
    PreTokenizer((_cased_words(_TRIPLE, f"{_CONTRACTION}?"),)): "gpt-4o llama4 kanana2 talkie minimax-m2",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)): "deepseek-coder",
}
PRE_TOKENIZERS = {name: pre_tokenizer for pre_tokenizer, names in _NAMES.items() for name in names.split()}


def adds_bos_by_default(name: str) -> bool:
    """Whether llama.cpp adds BOS by default. Of the names listed here, it does for those that ignore merges."""
    return name in PRE_TOKENIZERS and PRE_TOKENIZERS[name].ignore_merges


def pre_tokenizer_of(steps: list[dict[str, Any]], ignore_merges: bool) -> PreTokenizer | None:
    """The pre-tokenizer of a tokenizer.json's steps, or None if a step does more than split."""
    patterns = [_pattern(step) for step in steps]
    if None in patterns or not any(step.get("type") == "ByteLevel" for step in steps):
        return None
    return PreTokenizer(tuple(filter(None, patterns)), ignore_merges)


def exact_name(pre_tokenizer: PreTokenizer) -> str | None:
    return _NAMES[pre_tokenizer].split()[0] if pre_tokenizer in _NAMES else None


def is_falcon3(pre_tokenizer: PreTokenizer) -> bool:
    """Punctuation, GPT-2's words, then single digits. llama.cpp's "falcon3" runs Llama 3's pattern in their place."""
    first, digits = pre_tokenizer.patterns[:2], set(pre_tokenizer.patterns[2:])
    return first == (_PUNCTUATION, _GPT2) and bool(digits - {_DIGITS}) and digits <= {_DIGIT, _DIGITS, "[0-9]"}


def _pattern(step: dict[str, Any]) -> str | None:
    """A step's split pattern: empty if it only maps bytes to characters, and None if it is unsupported."""
    kind, behavior = step.get("type"), step.get("behavior")
    if kind == "ByteLevel" and not step.get("add_prefix_space"):
        return _GPT2 if step.get("use_regex", True) else ""
    if kind == "Digits":
        return _DIGIT if step.get("individual_digits") else _DIGITS
    if kind == "Punctuation" and behavior == "Contiguous":
        return _PUNCTUATION
    keeps_matches = (behavior, bool(step.get("invert"))) in (("Isolated", False), ("Removed", True))
    if kind == "Split" and keeps_matches and (pattern := step["pattern"].get("Regex")):
        return str(pattern).replace("\r", r"\r").replace("\n", r"\n")
    return None
