"""A tokenizer's description: from its tokenizer.json, or as a model with only the older files would have had it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from quantkit.base import limits
from quantkit.base.documents import parse_json, read_json_object, read_text
from quantkit.base.errors import InputError, brief

Spec = dict[str, Any]

_BERT = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_ROBERTA = {"unk": "<unk>", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_GPT2 = {"bos": "<|endoftext|>", "eos": "<|endoftext|>"}
_DEFAULT_TOKENS = {
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": _ROBERTA | {"unk": "[UNK]"},
    "gpt2": _GPT2,
}
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Parsing is slow, and only a file with such a number can hold an id past the limit.
_LARGE_NUMBER = re.compile(r":\s*(?:\d{8}|[\d.]+[eE])")
# Qwen splits text by a pattern of its own before its byte-level merges.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def special_tokens(folder: Path, settings: dict[str, Any], family: str) -> dict[str, str]:
    """The text of each named special token, by names such as "mask_token"."""
    defaults = _DEFAULT_TOKENS.get(family, _BERT if "bert" in family or (folder / "vocab.txt").is_file() else {})
    tokens = {f"{role}_token": text for role, text in defaults.items()}
    for name, value in (optional_json(folder / "special_tokens_map.json") | settings).items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def stored_spec(path: Path, settings: dict[str, Any]) -> str:
    """tokenizer.json, with those keys of tokenizer_config.json that transformers lets override it."""
    text, overridden = read_text(path, limits.TOKENIZER_BYTES), _overridden(settings)
    if not (overridden or _LARGE_NUMBER.search(text)):
        return text
    spec = parse_json(text, path)
    parts = {name: part for name, part in spec.items() if isinstance(part, dict)} if isinstance(spec, dict) else {}
    if isinstance(vocabulary := parts.get("model", {}).get("vocab"), dict):
        _check_ids(vocabulary, path)
    if overridden:
        stage, stage_type, keys = overridden
        if parts.get(stage, {}).get("type") == stage_type:
            parts[stage].update(
                {own: settings[key] for key, own in keys.items() if isinstance(settings.get(key), bool)}
            )
    return json.dumps(spec)


def _overridden(settings: dict[str, Any]) -> tuple[str, str, dict[str, str]] | None:
    """The stage, its type, and its own name for each setting."""
    kind = str(settings.get("tokenizer_class"))
    if kind.startswith(("Bert", "DistilBert", "MPNet")):
        return "normalizer", "BertNormalizer", _BERT_SETTINGS
    if kind.startswith(("Roberta", "GPT2")) and settings.get("add_prefix_space"):
        return "pre_tokenizer", "ByteLevel", {"add_prefix_space": "add_prefix_space"}
    return None


def _check_ids(vocabulary: dict[str, Any], path: Path) -> dict[str, Any]:
    """The tokenizers package makes tables as long as the largest id, and ends the process where it cannot."""
    for token, index in vocabulary.items():
        if isinstance(index, int | float) and index >= limits.CONFIG_DIMENSION:
            raise InputError(f"{path}: the id of {brief(token)} is past the limit of {limits.CONFIG_DIMENSION - 1:,}.")
    return vocabulary


def spec_from_vocabulary(folder: Path, settings: dict[str, Any], family: str, special: dict[str, str]) -> Spec:
    if (folder / "vocab.txt").is_file():
        spec = _word_piece(folder, settings, special)
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        spec = _byte_level(folder, settings, family)
    else:
        sentencepiece = any((folder / name).is_file() for name in ("tokenizer.model", "sentencepiece.bpe.model"))
        raise InputError(
            f"{folder}: no tokenizer.json, vocab.txt, or vocab.json with merges.txt. "
            + (
                "Its SentencePiece model cannot be read: save the tokenizer again with transformers."
                if sentencepiece
                else "Copy the model's tokenizer files there, or borrow them with --config."
            )
        )
    added = _added_tokens(folder, settings, special, spec["model"]["vocab"])
    ids = spec["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    frame = _post_processor(settings, family, {role: text for role, text in special.items() if text in ids}, ids)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": added,
        "post_processor": frame,
    } | spec


def _word_piece(folder: Path, settings: dict[str, Any], special: dict[str, str]) -> Spec:
    words = read_text(folder / "vocab.txt", limits.JSON_BYTES).removesuffix("\n").split("\n")
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": special.get("unk_token", "[UNK]"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: index for index, word in enumerate(words)},
        },
    }


def _byte_level(folder: Path, settings: dict[str, Any], family: str) -> Spec:
    lines = read_text(folder / "merges.txt", limits.JSON_BYTES).split("\n")
    qwen = family.startswith("qwen")
    level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(settings.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": not qwen,
    }
    split = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    return {
        "normalizer": {"type": "NFC"} if qwen else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, level]} if qwen else level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": _check_ids(read_json_object(folder / "vocab.json"), folder / "vocab.json"),
            "merges": [line for line in lines if line and not line.startswith("#version")],
        },
    }


def _added_tokens(folder: Path, settings: dict[str, Any], special: dict[str, str], vocabulary: Spec) -> list[Spec]:
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokens = {
        text: plain | {"id": index, "content": text, "normalized": True, "special": False}
        for text, index in optional_json(folder / "added_tokens.json").items()
    }
    for text in special.values():
        index = tokens[text]["id"] if text in tokens else vocabulary.get(text)
        if index is not None:
            # RoBERTa's mask stands for a word together with the space before it.
            tokens[text] = plain | {"id": index, "content": text, "lstrip": text == "<mask>"}
    declared = settings.get("added_tokens_decoder")
    for index, token in declared.items() if isinstance(declared, dict) else ():
        if isinstance(token, dict) and isinstance(token.get("content"), str) and index.isdecimal() and len(index) < 10:
            flags = {name: token.get(name, default) for name, default in plain.items()}
            tokens[token["content"]] = flags | {"id": int(index), "content": token["content"]}
    return sorted(tokens.values(), key=lambda token: token["id"] if isinstance(token["id"], int) else 0)


def _post_processor(settings: dict[str, Any], family: str, special: dict[str, str], ids: Spec) -> Spec | None:
    def mark(role: str, type_id: int = 0) -> Spec:
        return {"SpecialToken": {"id": special[f"{role}_token"], "type_id": type_id}}

    def text(name: str, type_id: int = 0) -> Spec:
        return {"Sequence": {"id": name, "type_id": type_id}}

    if "cls_token" in special and "sep_token" in special:
        single = [mark("cls"), text("A"), mark("sep")]
        doubled = _DEFAULT_TOKENS.get(family, {}).get("sep") == "</s>"
        second = [mark("sep"), text("B"), mark("sep")] if doubled else [text("B", 1), mark("sep", 1)]
    elif settings.get("add_bos_token") and "bos_token" in special:
        single, second = [mark("bos"), text("A")], [mark("bos", 1), text("B", 1)]
    else:
        return None
    table = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in special.values()}
    return {"type": "TemplateProcessing", "single": single, "pair": single + second, "special_tokens": table}
