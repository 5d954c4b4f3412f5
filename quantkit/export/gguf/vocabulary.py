"""A tokenizer as GGUF metadata. One that llama.cpp would run differently is refused, never approximated."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from quantkit.architectures import Traits
from quantkit.base import limits
from quantkit.base.documents import parse_json, read_text
from quantkit.base.errors import InputError, brief, check_count, warn
from quantkit.data.tokenizer import load_tokenizer
from quantkit.data.vocabularies import optional_json, spec_from_vocabulary, special_tokens
from quantkit.export.gguf.sentencepiece import Kind, Token, read_sentencepiece

Spec = dict[str, Any]

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}*{_SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}+{_SMALL}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way of splitting text, and of taking words that are whole tokens without merging.
_SPLITS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_CONTRACTIONS + r"\p{N}" + _REST, "bytes"), False): "qwen2",
    ((_CONTRACTIONS + r"\p{N}{1,3}" + _REST, "bytes"), True): "llama-bpe",
    ((_CONTRACTIONS + r"\p{N}{1,3}" + _REST, "bytes"), False): "dbrx",
    ((_TEKKEN, "bytes"), True): "tekken",
}


def vocabulary_of(folder: Path, traits: Traits) -> dict[str, Any]:
    settings, config = optional_json(folder / "tokenizer_config.json"), optional_json(folder / "config.json")
    family = str(config.get("model_type"))
    special = special_tokens(folder, settings, family)
    if (folder / "tokenizer.model").is_file() and not (folder / "tokenizer.json").is_file():
        tokens, keys = _from_sentencepiece(folder, settings)
    else:
        tokens, keys = _from_spec(folder, _spec(folder, settings, family, special), special.get("unk_token"))
    size = traits.vocabulary or 0
    if max(tokens) >= size:
        raise InputError(f"{folder}: the tokenizer has id {max(tokens):,}, past the model's {size:,} tokens.")
    rows = [tokens.get(index) or Token(f"[PAD{index}]", kind=Kind.UNUSED) for index in range(size)]
    if len({row.text for row in rows}) < size or not all(row.text for row in rows):
        raise InputError(f"{folder}: the tokenizer has an empty or repeated token, which llama.cpp cannot load.")
    keys |= {"tokens": [row.text for row in rows], "token_type": [int(row.kind) for row in rows]}
    if keys["model"] == "llama":
        keys["scores"] = [row.score for row in rows]
    keys = _special_ids(rows, special, config, traits) | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def chat_templates(folder: Path) -> dict[str, Any]:
    """The default template, and those with names of their own, such as "tool_use"."""
    if (file := folder / "chat_template.jinja").is_file():
        return {"tokenizer.chat_template": read_text(file, limits.TOML_BYTES)}
    documents = (optional_json(folder / name) for name in ("tokenizer_config.json", "chat_template.json"))
    found: Any = next(filter(None, (document.get("chat_template") for document in documents)), [])
    listed = found if isinstance(found, list) else [{"name": "default", "template": found}]
    named = {
        re.sub(r"[^A-Za-z0-9]", "_", str(item.get("name"))): item["template"].encode(errors="replace").decode()
        for item in listed
        if isinstance(item, dict) and isinstance(item.get("template"), str)
    }
    keys = {"tokenizer.chat_template" + f".{name}" * (name != "default"): text for name, text in named.items()}
    return keys | {"tokenizer.chat_templates": [name for name in named if name != "default"]}


def _special_ids(rows: list[Token], special: dict[str, str], config: Spec, traits: Traits) -> dict[str, int]:
    ids = {row.text: index for index, row in enumerate(rows)}
    found = {
        name: ids.get(special.get(f"{role}_token", ""), config.get(f"{role}_token_id")) for role, name in _ROLES.items()
    }
    ends = [
        end for end in dict.fromkeys([ids.get(special.get("eos_token", "")), *traits.eos_tokens]) if end is not None
    ]
    found |= dict(zip(("eos", "eot", "eom"), ends, strict=False))
    return {f"{name}_token_id": index for name, index in found.items() if type(index) is int and 0 <= index < len(rows)}


def _spec(folder: Path, settings: Spec, family: str, special: dict[str, str]) -> Spec:
    if (file := folder / "tokenizer.json").is_file():
        return parse_json(read_text(file, limits.TOKENIZER_BYTES), file)
    return spec_from_vocabulary(folder, settings, family, special)


def _unsupported(folder: Path, what: str) -> InputError:
    return InputError(f"{folder}: llama.cpp would tokenize differently, as the tokenizer {what}.")


def _steps(stage: Spec | None) -> list[Spec]:
    if stage and stage.get("type") == "Sequence":
        return [step for part in stage.get("pretokenizers") or stage.get("normalizers") or [] for step in _steps(part)]
    return [stage] if stage else []


def _from_spec(folder: Path, spec: Spec, unknown: str | None) -> tuple[dict[int, Token], Spec]:
    framed, _, is_text = load_tokenizer(folder).frame([0])  # which also refuses a malformed file
    before, after = framed[: is_text.index(True)], framed[is_text.index(True) + 1 :]
    model = spec["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _unsupported(folder, f"is of type {brief(model.get('type'))}, not byte-level or SentencePiece BPE")
    if len(before) > 1 or len(after) > 1:
        raise _unsupported(folder, "puts several special tokens on one side of a text")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    pieces = bool(model.get("byte_fallback")) and "<0x00>" in model["vocab"]
    # SentencePiece takes the merge whose result scores best, so a score is the negated rank of the first that makes it.
    scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))} if pieces else {}
    tokens = {
        index: Token(text, scores.get(text, -1e9), Kind.BYTE if pieces and _BYTE.fullmatch(text) else Kind.NORMAL)
        for text, index in model["vocab"].items()
    }
    _add_tokens(tokens, spec.get("added_tokens") or [], (model.get("unk_token") or unknown) if pieces else None)
    if pieces and (pair := _unlisted_merge(model["vocab"], merges)):
        warn(f"llama.cpp may tokenize some words differently: it can merge {brief(pair)}, and this tokenizer cannot.")
    keys = _piece_keys(folder, spec) if pieces else _byte_level_keys(folder, spec, merges)
    keys |= {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    return tokens, keys | {f"{role}_token_id": ids[0] for role, ids in (("bos", before), ("eos", after)) if ids}


def _unlisted_merge(vocabulary: dict[str, int], merges: list[list[str]]) -> tuple[str, str] | None:
    """SentencePiece joins any two neighbours that spell a token, and a tokenizer converted from it lists them all."""
    listed = {(left, right) for left, right in merges}
    splits = ((text[:cut], text[cut:]) for text in dict.fromkeys(map("".join, merges)) for cut in range(1, len(text)))
    return next((pair for pair in splits if pair not in listed and all(part in vocabulary for part in pair)), None)


def _add_tokens(tokens: dict[int, Token], added: list[Spec], unknown: object) -> None:
    for token in added:
        text, index = token["content"], token["id"]
        if index not in tokens or tokens[index].kind not in (Kind.BYTE, Kind.UNKNOWN):
            kind = Kind.UNKNOWN if text == unknown else Kind.CONTROL if token.get("special") else Kind.USER_DEFINED
            tokens[index] = Token(text, 0.0, kind)


def _split_name(step: Spec) -> str | None:
    if step.get("type") == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    if step.get("type") == "Digits" and step.get("individual_digits"):
        return "digits"
    keeps = (step.get("behavior"), bool(step.get("invert"))) in (("Isolated", False), ("Removed", True))
    return step["pattern"].get("Regex") if step.get("type") == "Split" and keeps else None


def _byte_level_keys(folder: Path, spec: Spec, merges: list[list[str]]) -> Spec:
    splits = tuple(map(_split_name, _steps(spec.get("pre_tokenizer"))))
    name = _SPLITS.get((splits, bool(spec["model"].get("ignore_merges"))))  # type: ignore[arg-type]
    if name is None or not merges:
        raise _unsupported(folder, f"splits or merges text unlike {', '.join(_SPLITS.values())}")
    if changing := [step.get("type") for step in _steps(spec.get("normalizer")) if step.get("type") != "NFC"]:
        raise _unsupported(folder, f"has the normalizer {brief(changing[0])}")
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in merges]}


def _piece_keys(folder: Path, spec: Spec) -> Spec:
    prefix = False
    for step in (*_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))):
        if step.get("type") == "Metaspace" and step.get("replacement") == _SPACE:
            prefix |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        elif step.get("prepend") == _SPACE:
            prefix = True
        elif (step.get("pattern"), step.get("content")) != ({"String": " "}, _SPACE):
            raise _unsupported(folder, f"has the step {brief(step.get('type'))}")
    return {"model": "llama", "pre": "default", "add_space_prefix": prefix}


def _from_sentencepiece(folder: Path, settings: Spec) -> tuple[dict[int, Token], Spec]:
    pieces, prefix = read_sentencepiece(folder / "tokenizer.model")
    tokens = dict(enumerate(pieces))
    added = [{"content": text, "id": index} for text, index in optional_json(folder / "added_tokens.json").items()]
    declared = settings.get("added_tokens_decoder")
    for index, token in declared.items() if isinstance(declared, dict) else ():
        if isinstance(token, dict) and isinstance(token.get("content"), str) and index.isdecimal() and len(index) < 10:
            added.append(token | {"id": int(index)})
    for token in added:
        check_count(f"{folder}: the id of {brief(token['content'])}", token["id"], low=0)
    _add_tokens(tokens, added, None)
    flags = {"add_space_prefix": ("add_prefix_space", prefix), "add_bos_token": ("add_bos_token", True)}
    keys = {
        key: default if settings.get(name) is None else bool(settings[name]) for key, (name, default) in flags.items()
    }
    return tokens, {"model": "llama", "pre": "default", **keys}
