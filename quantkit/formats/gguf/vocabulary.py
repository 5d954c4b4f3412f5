"""A model's tokenizer in llama.cpp's terms. One that llama.cpp cannot run is refused; small differences warn."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantkit.architectures import Traits
from quantkit.base.documents import parse_json
from quantkit.base.errors import InputError, brief, check_count, warn
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.data.preprocess.vocabularies import optional_json, spec_from_vocabulary, special_tokens, stored_spec
from quantkit.formats.gguf.pre_tokenizers import PreTokenizer, exact_name, is_falcon3, pre_tokenizer_of
from quantkit.formats.gguf.sentencepiece import SPACE, Token, TokenType, read_sentencepiece

Spec = dict[str, Any]

NEVER_MERGED = -1e9  # the score of a piece that no merge makes
_WORD_PIECE = "bert"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Spaces become SPACE; and a text that starts with a space still gets its prefix, as it does in llama.cpp.
_SPACE_REPLACEMENTS = (({"String": " "}, SPACE), ({"Regex": rf"\A{SPACE}"}, SPACE * 2))


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokens: dict[int, Token]  # by id
    add_bos: bool
    add_eos: bool
    special_ids: dict[str, int] = field(default_factory=dict)  # by GGUF's name for the role, such as "padding"
    pre_tokenizer: PreTokenizer | None = None  # None for SentencePiece
    merges: list[str] = field(default_factory=list)
    add_space_prefix: bool = False
    normalizer: dict[str, bool] = field(default_factory=dict)  # WordPiece's settings; empty for any other
    own_model: str | None = None

    @property
    def model(self) -> str:
        return self.own_model or ("llama" if self.pre_tokenizer is None else "gpt2")


def vocabulary_of(folder: Path, traits: Traits, model: str | None = None) -> Vocabulary:
    """The model's vocabulary, padded to one token for each row of the embedding. `model` is as in `GgufMapping`."""
    settings, config = optional_json(folder / "tokenizer_config.json"), optional_json(folder / "config.json")
    special = special_tokens(folder, settings)
    if (file := folder / "tokenizer.json").is_file():
        found = _from_spec(folder, parse_json(stored_spec(file, settings), file), special.get("unk_token"), model)
    elif (folder / "tokenizer.model").is_file():
        found = _from_sentencepiece(folder, settings)
    else:
        found = _from_spec(folder, spec_from_vocabulary(folder, settings, special), special.get("unk_token"), model)
    _add_declared_tokens(found.tokens, folder, settings, special)
    size = traits.vocabulary or 0
    if max(found.tokens) >= size:
        raise InputError(f"{folder}: the tokenizer has id {max(found.tokens):,}, past the model's {size:,} tokens.")
    tokens = {index: found.tokens.get(index) or Token(f"[PAD{index}]", kind=TokenType.UNUSED) for index in range(size)}
    ids = {token.text: index for index, token in tokens.items()}
    if len(ids) < size or "" in ids:
        raise InputError(f"{folder}: the tokenizer has an empty or repeated token, which llama.cpp cannot load.")
    defaults = config | optional_json(folder / "generation_config.json")
    named = {
        name: ids.get(special.get(f"{role}_token", ""), defaults.get(f"{role}_token_id"))
        for role, name in _ROLES.items()
    }
    valid = {name: index for name, index in named.items() if type(index) is int and index in tokens}
    return replace(found, tokens=tokens, special_ids=valid | found.special_ids)


def vocabulary_keys(vocabulary: Vocabulary, folder: Path) -> dict[str, Any]:
    tokens = vocabulary.tokens.values()
    keys: dict[str, Any] = {"model": vocabulary.model, "tokens": [token.text for token in tokens]}
    keys |= {"token_type": [int(token.kind) for token in tokens]}
    keys |= {"add_bos_token": vocabulary.add_bos, "add_eos_token": vocabulary.add_eos}
    keys |= {f"{role}_token_id": index for role, index in vocabulary.special_ids.items()}
    if vocabulary.normalizer:
        keys |= {"add_sep_token": True} | {f"normalizer.{name}": value for name, value in vocabulary.normalizer.items()}
    elif vocabulary.pre_tokenizer is None:
        keys |= {"pre": "default", "add_space_prefix": vocabulary.add_space_prefix}
        keys |= {"merges": vocabulary.merges} if vocabulary.merges else {"scores": [token.score for token in tokens]}
    elif name := pre_tokenizer_name(vocabulary.pre_tokenizer):
        keys |= {"pre": name, "merges": vocabulary.merges}
    else:
        raise _unsupported(folder, "splits or merges text unlike any of llama.cpp's that quantkit knows")
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def pre_tokenizer_name(pre_tokenizer: PreTokenizer) -> str | None:
    if is_falcon3(pre_tokenizer):
        warn("llama.cpp splits Falcon3's text by Llama 3's pattern, so tokens can differ at punctuation and line ends.")
        return "falcon3"
    return exact_name(pre_tokenizer)


def _unsupported(folder: Path, what: str) -> InputError:
    return InputError(f"{folder}: llama.cpp would tokenize differently, as the tokenizer {what}.")


def _steps(stage: Spec | None) -> list[Spec]:
    if stage and stage.get("type") == "Sequence":
        return [step for part in stage.get("pretokenizers") or stage.get("normalizers") or [] for step in _steps(part)]
    return [stage] if stage else []


def _from_spec(folder: Path, spec: Spec, unknown: str | None, own_model: str | None) -> Vocabulary:
    template, _, is_text = load_tokenizer(folder).with_special_tokens([0])  # which also refuses a malformed file
    before, after = template[: is_text.index(True)], template[is_text.index(True) + 1 :]
    model = spec["model"]
    if own_model == _WORD_PIECE:
        return _word_pieces(folder, spec, before, after)
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _unsupported(folder, f"is of type {brief(model.get('type'))}, not byte-level or SentencePiece BPE")
    if len(before) > 1 or len(after) > 1:
        raise _unsupported(folder, "puts several special tokens on one side of a text")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    special_ids = {role: ids[0] for role, ids in (("bos", before), ("eos", after)) if ids}
    if model.get("byte_fallback") and "<0x00>" in model["vocab"]:
        tokens, prefix = _pieces(folder, spec, merges)
        if own_model is None and (pair := _unlisted_merge(model["vocab"], merges)):
            warn(
                f"llama.cpp may tokenize some words differently: it can merge {brief(pair)}, and this tokenizer cannot."
            )
        _add_tokens(tokens, spec.get("added_tokens") or [], model.get("unk_token") or unknown)
        found = Vocabulary(tokens, bool(before), bool(after), special_ids, add_space_prefix=prefix)
        # The architecture's own model runs the merges as they are listed, but puts no space first.
        return (
            replace(found, merges=list(map(" ".join, merges)), own_model=own_model)
            if own_model and not prefix
            else found
        )
    pre_tokenizer = pre_tokenizer_of(_steps(spec.get("pre_tokenizer")), bool(model.get("ignore_merges")))
    if pre_tokenizer is None or not merges:
        raise _unsupported(folder, "splits or merges text unlike byte-level BPE")
    if changing := [step.get("type") for step in _steps(spec.get("normalizer")) if step.get("type") != "NFC"]:
        raise _unsupported(folder, f"has the normalizer {brief(changing[0])}")
    tokens = {index: Token(text) for text, index in model["vocab"].items()}
    _add_tokens(tokens, spec.get("added_tokens") or [])
    return Vocabulary(
        tokens, bool(before), bool(after), special_ids, pre_tokenizer, [" ".join(pair) for pair in merges]
    )


def _word_pieces(folder: Path, spec: Spec, before: list[int], after: list[int]) -> Vocabulary:
    """llama.cpp marks the piece that starts a word with SPACE, where BERT marks the others with ##."""
    model, normalizer = spec["model"], spec.get("normalizer") or {}
    kinds = (
        model.get("continuing_subword_prefix"),
        normalizer.get("type"),
        (spec.get("pre_tokenizer") or {}).get("type"),
    )
    if kinds != ("##", "BertNormalizer", "BertPreTokenizer") or not len(before) == len(after) == 1:
        raise _unsupported(folder, "is not BERT's WordPiece")
    if not normalizer.get("handle_chinese_chars", True):
        raise _unsupported(folder, "does not split Chinese characters")
    tokens = {
        index: Token(text if text[0] + text[-1] == "[]" else text[2:] if text[:2] == "##" != text else SPACE + text)
        for text, index in model["vocab"].items()
        if text
    }
    _add_tokens(tokens, spec.get("added_tokens") or [])
    lowercase, strip_accents = bool(normalizer.get("lowercase", True)), normalizer.get("strip_accents")
    settings = {"lowercase": lowercase, "strip_accents": lowercase if strip_accents is None else bool(strip_accents)}
    special_ids = {"bos": before[0], "seperator": after[0]}  # as GGUF spells it
    return Vocabulary(tokens, True, False, special_ids, normalizer=settings, own_model=_WORD_PIECE)


def _pieces(folder: Path, spec: Spec, merges: list[list[str]]) -> tuple[dict[int, Token], bool]:
    """The tokens of a tokenizer.json that was converted from SentencePiece, and whether a text gets a space first."""
    ids = spec["model"]["vocab"]
    # SentencePiece takes the merge whose result scores best, so a score is the negated rank of the first that makes it.
    scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
    tokens = {
        index: Token(
            text, scores.get(text, NEVER_MERGED), TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL
        )
        for text, index in ids.items()
    }
    prefix, first_only, isolated = False, False, []
    replaces_spaces = any(step.get("pattern") == {"String": " "} for step in _steps(spec.get("normalizer")))
    for step in (*_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))):
        if step.get("type") == "Metaspace" and step.get("replacement") == SPACE:
            prefix |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            first_only = step.get("prepend_scheme") == "first"
        elif step.get("prepend") == SPACE:
            prefix = True
        elif (literals := _isolated_literals(step)) and all(text in ids for text in literals):
            isolated += literals
        elif step.get("type") == "Split" and step["pattern"] == {"String": " "} and replaces_spaces:
            continue  # Gemma's, which finds no space left to split at
        elif (step.get("pattern"), step.get("content")) not in _SPACE_REPLACEMENTS:
            raise _unsupported(folder, f"has the step {brief(step.get('type'))}")
    tokens |= {ids[text]: Token(text, 0.0, TokenType.USER_DEFINED) for text in isolated}
    if prefix:
        added = {token["content"] for token in spec.get("added_tokens") or []}
        _warn_of_space_prefix(first_only, [text for text in isolated if text not in added])
    return tokens, prefix


def _isolated_literals(step: Spec) -> list[str]:
    """The alternatives of a Split's pattern, unescaped. transformers lists user-defined pieces in this way."""
    if (step.get("type"), step.get("behavior")) != ("Split", "Isolated") or step.get("invert"):
        return []
    alternatives = re.findall(r"(?s)(?:\\.|[^\\|])+", step["pattern"].get("Regex", ""))
    return [re.sub(r"(?s)\\(.)", r"\1", alternative) for alternative in alternatives]


def _warn_of_space_prefix(first_only: bool, user_defined: list[str]) -> None:
    if first_only:
        warn(
            "llama.cpp gives other tokens after a special token, as in a chat: it puts a space there, and this "
            "tokenizer does so only at the start of a text (Metaspace with prepend_scheme 'first')."
        )
    elif user_defined:
        warn(
            f"llama.cpp gives other tokens after a user-defined piece such as {brief(user_defined[0])}: "
            "it puts a space there, and this tokenizer does not."
        )


def _unlisted_merge(vocabulary: dict[str, int], merges: list[list[str]]) -> tuple[str, str] | None:
    """SentencePiece joins any two neighbours that spell a token, and a tokenizer converted from it lists them all."""
    listed = {(left, right) for left, right in merges}
    splits = ((text[:cut], text[cut:]) for text in dict.fromkeys(map("".join, merges)) for cut in range(1, len(text)))
    return next((pair for pair in splits if pair not in listed and all(part in vocabulary for part in pair)), None)


def _from_sentencepiece(folder: Path, settings: Spec) -> Vocabulary:
    pieces, prefix = read_sentencepiece(folder / "tokenizer.model")
    defaults = {"add_bos_token": True, "add_eos_token": False, "add_prefix_space": prefix, "legacy": True}
    add_bos, add_eos, prefix, legacy = (
        default if settings.get(name) is None else bool(settings[name]) for name, default in defaults.items()
    )
    if prefix:
        _warn_of_space_prefix(not legacy, [piece.text for piece in pieces if piece.kind == TokenType.USER_DEFINED])
    return Vocabulary(dict(enumerate(pieces)), add_bos, add_eos, add_space_prefix=prefix)


def _add_tokens(tokens: dict[int, Token], added: list[Spec], unknown: object = None) -> None:
    for token in added:
        text, index = token["content"], token["id"]
        if index not in tokens or tokens[index].kind not in (TokenType.BYTE, TokenType.UNKNOWN):
            kind = (
                TokenType.UNKNOWN
                if text == unknown
                else TokenType.CONTROL
                if token.get("special")
                else TokenType.USER_DEFINED
            )
            tokens[index] = Token(text, 0.0, kind)


def _add_declared_tokens(tokens: dict[int, Token], folder: Path, settings: Spec, special: dict[str, str]) -> None:
    """Add the tokens that the tokenizer's other files list, and mark those that they call special."""
    listed = optional_json(folder / "added_tokens.json")
    for text, index in listed.items():
        check_count(f"{folder}: the id of {brief(text)}", index, low=0)
    added = [{"content": text, "id": index} for text, index in listed.items() if index not in tokens]
    declared = settings.get("added_tokens_decoder")
    for index, token in declared.items() if isinstance(declared, dict) else ():
        if isinstance(token, dict) and isinstance(token.get("content"), str) and index.isdecimal() and len(index) < 10:
            added.append(token | {"id": int(index)})
    _add_tokens(tokens, added)
    texts, documents = set(special.values()), optional_json(folder / "special_tokens_map.json") | settings
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = documents.get(key)
        for item in extra.values() if isinstance(extra, dict) else extra if isinstance(extra, list) else ():
            texts.add(str(item.get("content") if isinstance(item, dict) else item))
    marked = [index for index, token in tokens.items() if token.text in texts and token.kind == TokenType.NORMAL]
    _add_tokens(tokens, [{"content": tokens[index].text, "id": index, "special": True} for index in marked])
