"""A SentencePiece model, converted for the tokenizers package as transformers converts it.

The result depends on the tokenizer's class, since some classes renumber the pieces or split text by their own rules.
"""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Any

from quantkit.base import limits
from quantkit.base.documents import LFS_POINTER
from quantkit.base.errors import InputError, brief, check_count

Spec = dict[str, Any]

_NAMES = ("tokenizer.model", "sentencepiece.bpe.model", "spiece.model")
_SPACE = "\u2581"


def find_model(folder: Path) -> Path | None:
    return next((folder / name for name in _NAMES if (folder / name).is_file()), None)


def read_model(path: Path) -> Any:
    """Parse the file into a ModelProto."""
    from google.protobuf.message import DecodeError
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    with path.open("rb") as file:
        raw = file.read(limits.JSON_BYTES)
    if raw.startswith(LFS_POINTER):
        raise InputError(f"{path}: a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    try:
        SentencePieceProcessor().load_from_serialized_proto(raw)
        model = sentencepiece_model_pb2.ModelProto.FromString(raw)  # type: ignore[attr-defined]
    except (RuntimeError, ValueError, DecodeError):
        model = None
    # A file that is cut between two fields still parses. The normalizer is the last field that every model has.
    if model is None or not model.HasField("normalizer_spec") or not all(type(p.piece) is str for p in model.pieces):
        raise InputError(f"{path}: not a whole SentencePiece model. Copy it again, or add the model's tokenizer.json.")
    return model


def named_pieces(model: Any) -> dict[str, str]:
    """The special tokens that the model was trained with, by role."""
    trainer = model.trainer_spec
    roles = [role for role in ("bos", "eos", "unk") if getattr(trainer, f"{role}_id") >= 0]
    return {role: getattr(trainer, f"{role}_piece") for role in roles}


def convert(path: Path, tokenizer_class: str, settings: Spec, renamed: dict[int, str]) -> tuple[Spec, dict[str, bool]]:
    """The tokenizer's stages, and the pieces that are matched whole, each with whether it is special.

    `renamed` holds the texts that the tokenizer's other files give to ids, as a fine-tune does to spare pieces.
    """
    model = read_model(path)
    pieces, trainer = model.pieces, model.trainer_spec
    algorithms = {"": (trainer.BPE, trainer.UNIGRAM), "Llama": (trainer.BPE,)}
    algorithms |= dict.fromkeys(("XLMRoberta", "Camembert", "T5"), (trainer.UNIGRAM,))
    if trainer.model_type not in algorithms.get(tokenizer_class, ()):
        name = settings.get("tokenizer_class") or f"{tokenizer_class}Tokenizer"
        raise InputError(
            f"{path}: quantkit cannot read a {trainer.ModelType.Name(trainer.model_type)} model as a "
            f"{brief(name)}. Save the tokenizer again with transformers, for a tokenizer.json."
        )
    whole = {piece.piece: True for piece in pieces if piece.type == piece.CONTROL}
    if not tokenizer_class:
        return _generic_stages(model, settings, renamed), whole
    if tokenizer_class == "Llama":
        ids = {piece.piece: index for index, piece in enumerate(pieces)}
        merges = sorted(bpe_merges(ids), key=lambda pair: (ids["".join(pair)], len(pair[0])))
        bpe = {"type": "BPE", "vocab": ids, "merges": merges, "fuse_unk": True, "byte_fallback": True}
        whole |= {piece.piece: False for piece in pieces if piece.type == piece.USER_DEFINED}
        return {"model": bpe, **llama_stages(settings)}, whole
    if tokenizer_class == "T5":
        whole |= dict.fromkeys(_sentinel_tokens(settings), True)
    return _unigram_stages(model, tokenizer_class, settings), whole


def llama_stages(settings: Spec) -> Spec:
    """LlamaTokenizer's handling of spaces, whatever its SentencePiece model or tokenizer.json says."""
    prefix = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if prefix else "never"
    return {"normalizer": None, "pre_tokenizer": _metaspace(scheme, split=False), "decoder": _decoder(prefix)}


def _generic_stages(model: Any, settings: Spec, renamed: dict[int, str]) -> Spec:
    """The stages of a tokenizer with no class, which follow the SentencePiece model's own settings."""
    pieces, trainer, normalizer = model.pieces, model.trainer_spec, model.normalizer_spec
    texts = [piece.piece for piece in pieces]
    if trainer.model_type == trainer.BPE:
        taken = {text for index, text in enumerate(texts) if index not in renamed}
        texts = [
            text if renamed.get(index, text) in taken else renamed.get(index, text) for index, text in enumerate(texts)
        ]
    user_defined = [text for text, piece in zip(texts, pieces, strict=True) if piece.type == piece.USER_DEFINED]
    if trainer.model_type == trainer.BPE:
        ranks = {texts[at]: (-piece.score, at) for at, piece in enumerate(pieces) if piece.type == piece.NORMAL}
        core = {
            "type": "BPE",
            "vocab": {text: index for index, text in enumerate(texts)},
            "merges": sorted(bpe_merges(ranks), key=lambda pair: (ranks["".join(pair)], pair)),
            "unk_token": trainer.unk_piece,
            "fuse_unk": True,
            "ignore_merges": bool(user_defined),
        }
    else:
        core = {"type": "Unigram", "vocab": [[piece.piece, piece.score] for piece in pieces], "unk_id": trainer.unk_id}
    legacy, normalizers, splits = settings.get("legacy", True), _character_map(model), []
    if normalizer.remove_extra_whitespaces:
        normalizers += [_replace({"Regex": r"\A +| +\z"}, ""), _replace({"Regex": " {2,}"}, " ")]
    if normalizer.escape_whitespaces:
        normalizers.append(_replace({"String": " "}, _SPACE))
    if normalizer.add_dummy_prefix:
        splits.append(_metaspace("always" if legacy else "first", split=False))
        if legacy:  # Metaspace adds no prefix to a text that starts with a space, and SentencePiece does.
            normalizers.append(_replace({"Regex": rf"\A{_SPACE}"}, _SPACE * 2))
    if user_defined:
        pattern = "|".join(map(re.escape, sorted(user_defined, key=len, reverse=True)))
        splits.append({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False})
    return {
        "model": core | {"byte_fallback": trainer.byte_fallback},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits} if splits else None,
        "decoder": _decoder(normalizer.add_dummy_prefix),
    }


def _unigram_stages(model: Any, tokenizer_class: str, settings: Spec) -> Spec:
    """The stages of the Unigram tokenizer classes, which add tokens before and after the model's pieces."""
    pieces = [[piece.piece, piece.score] for piece in model.pieces]
    if tokenizer_class == "XLMRoberta":
        scores, unknown = [*_unscored("<s>", "<pad>", "</s>", "<unk>"), *pieces[3:], *_unscored("<mask>")], 3
    elif tokenizer_class == "Camembert":
        first = [*_unscored("<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>"), ["<unk>NOTUSED", -100.0]]
        scores, unknown = [*first, *pieces[1:], *_unscored("<mask>")], 3
    else:
        scores, unknown = pieces + _unscored(*reversed(_sentinel_tokens(settings))), 2
    prefix = tokenizer_class == "T5" or settings.get("add_prefix_space", True)
    spaces = _metaspace("always" if prefix else "never", split=True)
    return {
        "model": {"type": "Unigram", "vocab": scores, "unk_id": unknown, "byte_fallback": False},
        "normalizer": next(iter(_character_map(model)), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "decoder": spaces,
    }


def _sentinel_tokens(settings: Spec) -> list[str]:
    """The tokens with which T5 marks a span."""
    count = check_count("tokenizer_config.json: extra_ids", settings.get("extra_ids", 100), 0, 100_000)
    return [f"<extra_id_{index}>" for index in range(count)]


def bpe_merges(pieces: dict[str, Any]) -> list[list[str]]:
    """The BPE merges: SentencePiece joins any two pieces that spell a third."""
    splits = ([text[:cut], text[cut:]] for text in pieces for cut in range(1, len(text)))
    return [pair for pair in splits if pair[0] in pieces and pair[1] in pieces]


def _unscored(*texts: str) -> list[list[Any]]:
    return [[text, 0.0] for text in texts]


def _character_map(model: Any) -> list[Spec]:
    table = model.normalizer_spec.precompiled_charsmap
    return [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}] if table else []


def _replace(pattern: dict[str, str], content: str) -> Spec:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _metaspace(prepend_scheme: str, split: bool) -> Spec:
    return {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": prepend_scheme, "split": split}


def _decoder(prefix: bool) -> Spec:
    steps = [_replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {"type": "Sequence", "decoders": [*steps, strip] if prefix else steps}
