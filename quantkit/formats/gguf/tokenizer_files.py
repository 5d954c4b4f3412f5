"""A GGUF file's tokenizer, as the files that transformers would save for it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.base.errors import InputError, brief
from quantkit.data.preprocess.sentencepiece_model import bpe_merges, llama_stages
from quantkit.formats.gguf.pre_tokenizers import PRE_TOKENIZERS, adds_bos_by_default
from quantkit.formats.gguf.sentencepiece import SPACE, TokenType
from quantkit.formats.gguf.vocabulary import NEVER_MERGED

_PREFIX = "tokenizer.ggml."
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_MATCHED_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


def tokenizer_files(path: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of tokenizer.json and tokenizer_config.json, by name."""
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if not isinstance(texts := keys.get("tokens"), list):
        raise InputError(f"{path}: has no {_PREFIX}tokens, so llama.cpp cannot load it. Convert it again.")
    kinds, scores = (
        _per_token(keys.get(key), len(texts), default) for key, default in (("token_type", 1), ("scores", 0))
    )
    vocabulary = {text: index for index, text in enumerate(texts) if kinds[index] != TokenType.UNUSED}
    model, pre = str(keys.get("model")), str(keys.get("pre"))
    if model == "gpt2" and pre in PRE_TOKENIZERS and isinstance(keys.get("merges"), list):
        spec, adds_bos = _byte_level(vocabulary, keys["merges"], pre), adds_bos_by_default(pre)
    elif model == "llama":
        pieces = {text: at for text, at in vocabulary.items() if kinds[at] == TokenType.NORMAL}
        merges = sorted(bpe_merges(pieces), key=lambda pair: (-scores[pieces["".join(pair)]], pair))
        merges = [
            pair for pair in merges if scores[pieces["".join(pair)]] > NEVER_MERGED or not "".join(pair).strip(SPACE)
        ]
        spec, adds_bos = _sentencepiece(vocabulary, merges, bool(keys.get("add_space_prefix", True))), True
    else:
        raise InputError(
            f"{path}: quantkit cannot rebuild its tokenizer ({brief(model)}, {brief(pre)}). "
            "Name its safetensors model with --against."
        )
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec["added_tokens"] = [
        {"id": index, "content": text, "special": kinds[index] != TokenType.USER_DEFINED, **plain}
        for text, index in vocabulary.items()
        if kinds[index] in _MATCHED_WHOLE
    ]
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown"}
    ids = {
        role: at
        for role, name in roles.items()
        if type(at := keys.get(f"{name}_token_id")) is int and 0 <= at < len(texts)
    }
    added = {"bos": keys.get("add_bos_token", adds_bos), "eos": keys.get("add_eos_token", False)}
    spec["post_processor"] = _template(
        {role: (texts[ids[role]], ids[role]) for role in added if role in ids and added[role] is True}
    )
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings |= {f"{role}_token": texts[index] for role, index in ids.items() if kinds[index] in _MATCHED_WHOLE}
    if isinstance(template := metadata.get("tokenizer.chat_template"), str):
        settings["chat_template"] = template
    return {"tokenizer.json": {"version": "1.0", **spec}, "tokenizer_config.json": settings}


def _per_token(values: object, count: int, default: int) -> list[float]:
    """The audit refuses a list that is too short."""
    return [*(values.tolist() if isinstance(values, np.ndarray) else ()), *[default] * count][:count]


def _byte_level(vocabulary: dict[str, int], merges: list[str], name: str) -> dict[str, Any]:
    pre_tokenizer = PRE_TOKENIZERS[name]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    return {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": pre_tokenizer.ignore_merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
    }


def _sentencepiece(vocabulary: dict[str, int], merges: list[list[str]], space_prefix: bool) -> dict[str, Any]:
    """llama.cpp puts its space before a text even if that starts with one, as the Prepend normalizer does."""
    steps = [{"type": "Prepend", "prepend": SPACE}] * space_prefix
    return {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "fuse_unk": True, "byte_fallback": True},
        "normalizer": {
            "type": "Sequence",
            "normalizers": [*steps, {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}],
        },
        "decoder": llama_stages({"add_prefix_space": space_prefix})["decoder"],
    }


def _template(added: dict[str, tuple[str, int]]) -> dict[str, Any]:
    """The post-processor that puts the "bos" token before a text, and the "eos" token after it."""
    before, after = ([{"SpecialToken": {"id": role, "type_id": 0}}] * (role in added) for role in ("bos", "eos"))
    first, second = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
    tokens = {role: {"id": role, "ids": [index], "tokens": [text]} for role, (text, index) in added.items()}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": tokens}
