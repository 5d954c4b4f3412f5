"""Building a tokenizer.json from all of a model's tokenizer files, as transformers reads them."""

from __future__ import annotations

import json
import re
from itertools import count
from pathlib import Path
from typing import Any

from quantkit.architectures.registry import MODEL_TYPES
from quantkit.architectures.wrappers import GENERIC_TOKENIZERS
from quantkit.base import limits
from quantkit.base.documents import parse_json, read_json_object, read_text
from quantkit.base.errors import InputError, brief, check_count, warn
from quantkit.data.preprocess import sentencepiece_model

Spec = dict[str, Any]

_BERT = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_SENTENCEPIECE = {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}
_ROBERTA = _SENTENCEPIECE | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
# transformers' tokenizer classes, by the start of their names, with the special tokens that each has by default.
_DEFAULT_TOKENS = {
    "Bert": _BERT,
    "DistilBert": _BERT,
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
    "Camembert": _ROBERTA,
    "MPNet": _ROBERTA | {"unk": "[UNK]"},
    "GPT2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos", "pad", "unk"), "<|endoftext|>"),
    "Llama": _SENTENCEPIECE,
    "T5": {"unk": "<unk>", "eos": "</s>", "pad": "<pad>"},
}
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order in which new ones get their ids
_SPECIAL = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Only a file with such a number can hold an id past the limit.
_LARGE_NUMBER = re.compile(r":\s*(?:\d{8}|[\d.]+[eE])")
_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
# The pattern by which Qwen2Tokenizer splits text before its byte-level merges.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def processor_settings(folder: Path, *sections: str) -> tuple[dict[str, Any], Path]:
    """An image or audio processor's settings, and their file. A section of processor_config.json comes first."""
    path = folder / "processor_config.json"
    nested = optional_json(path)
    for section in sections:
        if isinstance(nested.get(section), dict):
            return nested[section], path
        if nested.get(section) is not None:
            raise InputError(f"{path}: {section!r} must be an object, not {brief(nested[section])}.")
    path = folder / "preprocessor_config.json"
    return optional_json(path), path


def _tokenizer_classes(folder: Path, settings: dict[str, Any]) -> tuple[str, str]:
    """The class that transformers uses, and the model type's default: "Llama" for LlamaTokenizerFast, "" for none.

    A model type that no family has takes the default of the type before its first underscore, or the class of its name.
    """
    type_name = str(optional_json(folder / "config.json").get("model_type", ""))
    model_type = MODEL_TYPES.get(type_name) or MODEL_TYPES.get(type_name.partition("_")[0])
    if model_type is None:
        default = next((name for name in _DEFAULT_TOKENS if name.lower() == type_name), "")
    else:
        default = model_type.tokenizer_class
    name = str(settings.get("tokenizer_class") or default).removesuffix("Fast").removesuffix("Tokenizer")
    generic = name in ("PreTrained", "TokenizersBackend") or (model_type and model_type.generic_tokenizer)
    return "" if generic or type_name in GENERIC_TOKENIZERS else name, default


def _special_settings(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """special_tokens_map.json overrides an older tokenizer_config.json, and a newer one supersedes it."""
    older = optional_json(folder / "special_tokens_map.json")
    newer = "added_tokens_decoder" in settings
    for name, value in older.items() if newer else ():
        if name.endswith("_token") and name in settings and _text(value) != _text(settings[name]):
            warn(
                f"{folder}: special_tokens_map.json has {brief(_text(value))} as {name}. As in transformers, "
                f"tokenizer_config.json's {brief(_text(settings[name]))} is used."
            )
    merged = older | settings if newer else settings | older
    extra = merged.get("extra_special_tokens")
    return merged | extra if isinstance(extra, dict) else merged


def _text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def special_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """The text of each named special token, by names such as "mask_token"."""
    kind, default_kind = _tokenizer_classes(folder, settings)
    defaults = _DEFAULT_TOKENS.get(kind) or _DEFAULT_TOKENS.get(default_kind, {})
    if not defaults and (folder / "vocab.txt").is_file():
        defaults = _BERT
    elif not (kind or (folder / "tokenizer.json").is_file()) and (path := sentencepiece_model.find_model(folder)):
        defaults = sentencepiece_model.named_pieces(sentencepiece_model.read_model(path))
    given = {f"{role}_token": text for role, text in defaults.items()} | _special_settings(folder, settings)
    return {name: text for name, value in given.items() if name.endswith("_token") and (text := _text(value))}


def stored_spec(path: Path, settings: dict[str, Any]) -> str:
    """tokenizer.json, with the tokens that the other files add and the settings that they override."""
    folder, text = path.parent, read_text(path, limits.TOKENIZER_BYTES)
    kind, special = _tokenizer_classes(folder, settings)[0], special_tokens(folder, settings)
    stored = _stored_tokens(text, path)
    declared = _declared_tokens(folder, settings, stored)
    ids = {token["content"]: token["id"] for token in stored}
    complete = set(special.values()) <= ids.keys() and _added_tokens(folder, settings, special, declared, ids) == stored
    word_pieces = kind in ("Bert", "DistilBert", "MPNet")
    prefix_space = kind in ("Roberta", "GPT2") and settings.get("add_prefix_space") is True
    if complete and not (word_pieces or prefix_space or kind in ("Llama", "Siglip") or _LARGE_NUMBER.search(text)):
        return text  # Parsing a large vocabulary takes as long as compiling it.
    spec = parse_json(text, path)
    parts = {name: part for name, part in spec.items() if isinstance(part, dict)} if isinstance(spec, dict) else {}
    if not isinstance((model := parts.get("model", {})).get("vocab"), dict | list):
        return text  # The tokenizers package says what is wrong with it.
    if word_pieces and parts.get("normalizer", {}).get("type") == "BertNormalizer":
        overrides = {own: settings[key] for key, own in _BERT_SETTINGS.items() if isinstance(settings.get(key), bool)}
        spec["normalizer"] |= overrides
    if kind == "Siglip" and "normalizer" in parts:  # transformers drops all punctuation, and tokenizer.json keeps these
        dropped = {"type": "Replace", "pattern": {"Regex": "[/<>]"}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [dropped, spec["normalizer"]]}
    elif prefix_space and parts.get("pre_tokenizer", {}).get("type") == "ByteLevel":
        spec["pre_tokenizer"]["add_prefix_space"] = True
    elif kind == "Llama" and model.get("byte_fallback"):
        spec |= sentencepiece_model.llama_stages(settings)
    return json.dumps(spec | {"added_tokens": _added_tokens(folder, settings, special, declared, _ids(model, path))})


def _stored_tokens(text: str, path: Path) -> list[Spec]:
    """tokenizer.json's added tokens, without parsing the rest of it."""
    try:
        tokens = json.JSONDecoder().raw_decode(text, found.end())[0] if (found := _ADDED_TOKENS.search(text)) else []
    except (ValueError, RecursionError):
        tokens = [parse_json(text, path)]  # which names the fault
    if not all(isinstance(token, dict) and _text(token) for token in tokens):
        raise InputError(f"{path}: 'added_tokens' must be a list of objects, each with a content and an id.")
    return tokens


def _ids(model: Spec, path: Path) -> dict[str, Any]:
    if isinstance(model["vocab"], dict):
        return _check_ids(model["vocab"], path)
    return {str(entry[0]): index for index, entry in enumerate(model["vocab"]) if isinstance(entry, list) and entry}


def _check_ids(vocabulary: dict[str, Any], path: Path) -> dict[str, Any]:
    """The tokenizers package makes tables as long as the largest id, and ends the process where it cannot."""
    for token, index in vocabulary.items():
        if isinstance(index, int | float) and index >= limits.CONFIG_DIMENSION:
            raise InputError(f"{path}: the id of {brief(token)} is past the limit of {limits.CONFIG_DIMENSION - 1:,}.")
    return vocabulary


def spec_from_vocabulary(folder: Path, settings: dict[str, Any], special: dict[str, str]) -> Spec:
    """The tokenizer.json that a model with only the older files would have had."""
    kind, declared = _tokenizer_classes(folder, settings)[0], _declared_tokens(folder, settings, [])
    whole: dict[str, bool] = {}
    if (folder / "vocab.txt").is_file():
        spec = _word_piece(folder, settings, special)
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        spec = _byte_level(folder, settings)
    elif path := sentencepiece_model.find_model(folder):
        renamed = {token["id"]: text for text, token in declared.items()}
        spec, whole = sentencepiece_model.convert(path, kind, settings, renamed)
        if not kind:  # Matched in the raw text, so that the text after each gets a space of its own.
            declared = {text: token | {"normalized": False} for text, token in declared.items()}
    else:
        raise InputError(
            f"{folder}: no tokenizer.json, SentencePiece model, vocab.txt, or vocab.json with merges.txt. "
            "Copy the model's tokenizer files there, or borrow them with --config."
        )
    vocabulary = _ids(spec["model"], folder)
    declared = {text: _SPECIAL | {"special": flag} for text, flag in whole.items() if text in vocabulary} | declared
    added = _added_tokens(folder, settings, special, declared, vocabulary)
    ids = vocabulary | {token["content"]: token["id"] for token in added}
    post_processor = _post_processor(settings, kind, {role: text for role, text in special.items() if text in ids}, ids)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": added,
        "post_processor": post_processor,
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


def _byte_level(folder: Path, settings: dict[str, Any]) -> Spec:
    lines = read_text(folder / "merges.txt", limits.JSON_BYTES).split("\n")
    qwen = "Qwen2" in _tokenizer_classes(folder, settings)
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


def _flags(token: object) -> Spec:
    given = token if isinstance(token, dict) else {}
    return {name: given.get(name, default) for name, default in _SPECIAL.items()}


def _listed_special_tokens(given: dict[str, Any]) -> list[Any]:
    """The special tokens that have no role."""
    lists = (given.get(key) for key in ("extra_special_tokens", "additional_special_tokens"))
    return [token for tokens in lists if isinstance(tokens, list) for token in tokens]


def _declared_tokens(folder: Path, settings: dict[str, Any], stored: list[Spec]) -> dict[str, Spec]:
    """The tokens that a file gives an id, by text and in the order of the ids. `stored` are tokenizer.json's."""
    given, older = _special_settings(folder, settings), folder / "added_tokens.json"
    named = [value for name, value in given.items() if name.endswith("_token")]
    special = set(map(_text, named + _listed_special_tokens(given)))
    tokens = [
        (older, {"id": index, "content": text, "normalized": text not in special, "special": text in special})
        for text, index in optional_json(older).items()
    ]
    tokens += [(folder / "tokenizer.json", token) for token in stored]
    path, newer = folder / "tokenizer_config.json", settings.get("added_tokens_decoder") or {}
    if not isinstance(newer, dict) or not all(isinstance(token, dict) and _text(token) for token in newer.values()):
        raise InputError(f"{path}: 'added_tokens_decoder' must give each id an object with a content.")
    for index, token in newer.items():
        defaults = {"special": False, "normalized": not token.get("special")}
        tokens.append((path, defaults | token | {"id": int(index) if index.isdecimal() and len(index) < 10 else index}))
    declared = {}
    for file, token in tokens:
        index = check_count(f"{file}: the id of {brief(token['content'])}", token.get("id"), 0, limits.CONFIG_DIMENSION)
        declared[token["content"]] = _flags(token) | {"id": index}
    return dict(sorted(declared.items(), key=lambda item: item[1]["id"]))


def _added_tokens(
    folder: Path, settings: dict[str, Any], special: dict[str, str], declared: dict[str, Spec], vocabulary: Spec
) -> list[Spec]:
    """The tokens that are matched whole. One that the vocabulary lacks takes the next id, as in transformers."""
    given, tokens = _special_settings(folder, settings), dict(declared)
    for name in dict.fromkeys([*(f"{role}_token" for role in _ROLES), *special]):
        # A class's default is a guess where the class is not known, so it adds nothing to the vocabulary.
        if (text := special.get(name)) and (name in given or text in vocabulary or text in tokens):
            # RobertaTokenizer's mask token includes the space before it.
            flags = (
                _flags(given[name]) if isinstance(given.get(name), dict) else _SPECIAL | {"lstrip": text == "<mask>"}
            )
            tokens[text] = tokens.get(text, flags) | {"special": True}
    for token in _listed_special_tokens(given):
        if text := _text(token):
            tokens.setdefault(text, _flags(token))
    new_ids = count(len(vocabulary))
    return [
        token | {"content": text, "id": vocabulary[text] if text in vocabulary else next(new_ids)}
        for text, token in tokens.items()
    ]


def _post_processor(settings: dict[str, Any], kind: str, special: dict[str, str], ids: Spec) -> Spec | None:
    def special_token(role: str, type_id: int = 0) -> Spec:
        return {"SpecialToken": {"id": special[f"{role}_token"], "type_id": type_id}}

    def text(name: str, type_id: int = 0) -> Spec:
        return {"Sequence": {"id": name, "type_id": type_id}}

    def added(role: str, type_id: int = 0) -> list[Spec]:
        return (
            [special_token(role, type_id)] if settings.get(f"add_{role}_token") and f"{role}_token" in special else []
        )

    if kind == "T5" and "eos_token" in special:
        single, second = [text("A"), special_token("eos")], [text("B"), special_token("eos")]
    elif kind != "Llama" and "cls_token" in special and "sep_token" in special:
        single = [special_token("cls"), text("A"), special_token("sep")]
        doubled = special["sep_token"] == "</s>"
        second = (
            [special_token("sep"), text("B"), special_token("sep")]
            if doubled
            else [text("B", 1), special_token("sep", 1)]
        )
    elif (before := added("bos")) + (after := added("eos")):
        single, second = [*before, text("A"), *after], [*added("bos", 1), text("B", 1), *added("eos", 1)]
    else:
        return None
    table = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in special.values()}
    return {"type": "TemplateProcessing", "single": single, "pair": single + second, "special_tokens": table}
