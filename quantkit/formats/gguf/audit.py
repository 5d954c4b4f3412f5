"""Whether llama.cpp would run a GGUF file as its float model runs, apart from the weights.

Each key is read as llama.cpp reads it, with llama.cpp's default where it is missing. A file that would then compute
or tokenize differently is refused, since no figure of ours would describe it.
"""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.base import limits
from quantkit.base.errors import InputError, brief, warn
from quantkit.data.preprocess.vocabularies import optional_json
from quantkit.formats.gguf.container import Container
from quantkit.formats.gguf.generation import STOP_KEYS, STOPS_BY_TEXT, stop_tokens, template_keys
from quantkit.formats.gguf.layout import GgufLayout
from quantkit.formats.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, adds_bos_by_default
from quantkit.formats.gguf.sentencepiece import SPACE, TokenType, read_sentencepiece
from quantkit.formats.gguf.vocabulary import NEVER_MERGED, Vocabulary, pre_tokenizer_name, vocabulary_of

_TOKENIZER = "tokenizer.ggml."
_PER_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")
# The types that llama.cpp takes for each key that it reads, without the prefix of the architecture or the tokenizer.
_SETTING_TYPES = {
    **dict.fromkeys(_PER_LAYER, ("u32", "[u32]", "[i32]")),
    **dict.fromkeys(
        ("block_count", "context_length", "embedding_length", "vocab_size", "expert_count", "expert_used_count",
         "attention.key_length", "attention.value_length", "rope.dimension_count",
         "rope.scaling.original_context_length"), ("u32",)),
    **dict.fromkeys(
        ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.scale_linear",
         "rope.scaling.factor", "rope.scaling.attn_factor"), ("f32",)),
    "attention.causal": ("bool",), "rope.scaling.finetuned": ("bool",), "rope.scaling.type": ("str",),
}  # fmt: skip
_TYPES: dict[type, tuple[str, ...]] = {
    bool: ("bool",),
    int: ("u32",),
    float: ("f32",),
    str: ("str",),
    list: ("[i32]", "[u32]", "[bool]"),
}
_WINDOW_TYPES = {"attention.sliding_window": ("u32",), "attention.sliding_window_pattern": ("[bool]", "u32")}
_TOKENIZER_TYPES = {
    "model": ("str",), "pre": ("str",), "metaspace.prepend_scheme": ("str",),
    "tokens": ("[str]",), "merges": ("[str]",), "scores": ("[f32]", "[i32]"), "token_type": ("[i32]",),
    **dict.fromkeys(("add_bos_token", "add_eos_token", "add_space_prefix"), ("bool",)),
    **dict.fromkeys(("normalizer.lowercase", "normalizer.strip_accents"), ("bool",)),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "eot_token_id", "eom_token_id"), ("u32",)),
    **dict.fromkeys(("seperator_token_id", "unknown_token_id"), ("u32",)),
}  # fmt: skip
# Keys that change no token and no logit in llama.cpp, for the architectures and tokenizers that quantkit reads.
# `rotation.read_rotations` checks those of a Hadamard rotation.
_IGNORED_KEYS = re.compile(
    r"general\.(?!tensor_extra\.).*|(split|quantize|quantkit|training|prism\.hadamard)\..*"
    r"|tokenizer\.(chat_template.*|huggingface\.json)"
    r"|tokenizer\.ggml\.(\w+_token_id|add_(sep|unk)_token|token_type_count|clean_spaces|remove_extra_whitespaces"
    r"|normalizer\.\w+)"
    r"|\w+\.(tensor_data_layout|classifier\.output_labels|attention\.sliding_window|rope\.scaling\.yarn_\w+)"
)
# The tensors' names and shapes show these, or they act on images alone.
_IMPLIED_BY_TENSORS = {"expert_feed_forward_length", "full_attention_interval", "rope.dimension_sections"}
_MATCHED_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)  # found in a text before it is split


class Audit:
    def __init__(self, path: Path, container: Container, layout: GgufLayout) -> None:
        self.path, self.container, self.layout = path, container, layout
        self.folder, self.traits = layout.loaded.folder, layout.loaded.network.traits
        self.float_name = layout.loaded.checkpoint.location.name
        self._setting_types = {key: _TYPES[type(value)] for key, value in layout.settings.items()} | _SETTING_TYPES
        if layout.mapping.window_period:
            self._setting_types |= _WINDOW_TYPES

    def mismatch(self, fault: str) -> InputError:
        return InputError(
            f"{self.path}: llama.cpp would not run it as {self.float_name}, as {fault}. "
            "Convert it again, or name its float model with --against."
        )

    def check_settings(self) -> None:
        architecture = self.layout.architecture
        if str(found := self.container.metadata.get("general.architecture")) != architecture:
            raise self.mismatch(f"its architecture is {brief(found)}, not {architecture!r}")
        self._check_key_names()
        stated = self._section(f"{architecture}.", self._setting_types)
        epsilons = (key for key in self.layout.settings if key.endswith("epsilon"))
        for key in ("context_length", "embedding_length", "block_count", *_PER_LAYER[:2], *epsilons):
            if key not in stated:
                raise self._unloadable(f"it has no {architecture}.{key}")
        period = self.layout.mapping.window_period
        theirs, ours = _with_defaults(stated, period), _with_defaults(self.layout.settings, period)
        # With RoPE, the context length changes no logit. Without it, that is the position embedding's size.
        unchecked = {"vocab_size", "context_length"} if self.layout.attention.rotary else {"vocab_size"}
        unchecked |= _IMPLIED_BY_TENSORS
        for key in (key for key in ours if key not in unchecked and not _same(theirs.get(key), ours[key])):
            verb = "is" if stated.get(key) == theirs.get(key) else "comes to"
            said = f"its {key} {verb}" if key in stated else f"it has no {key}, which llama.cpp takes to be"
            raise self.mismatch(f"{said} {brief(theirs.get(key))}, not {ours[key]!r}")

    def check_tokenizer(self) -> None:
        stated = self._section(_TOKENIZER, _TOKENIZER_TYPES)
        if "model" not in stated or "tokens" not in stated:
            raise self._unloadable(f"it has no {_TOKENIZER}{'tokens' if 'model' in stated else 'model'}")
        ours = vocabulary_of(self.folder, self.traits, self.layout.mapping.tokenizer_model)
        if stated["model"] != ours.model:
            raise self.mismatch(f"its {_TOKENIZER}model is {brief(stated['model'])}, not {ours.model!r}")
        self._check_tokens(stated, ours)
        if ours.normalizer:
            return self._check_word_pieces(stated, ours)
        if ours.pre_tokenizer is None:
            (self._check_merges if ours.merges else self._check_scores)(stated, ours)
            self._check_flag("add_space_prefix", stated, True, ours.add_space_prefix)
        else:
            self._check_merges(stated, ours)
            self._check_pre_tokenizer(stated, ours.pre_tokenizer, ours)
        self._check_bos_and_eos(stated, ours)
        return self._warn_of_generation(ours)

    def _check_word_pieces(self, stated: dict[str, Any], ours: Vocabulary) -> None:
        lowercase = stated.get("normalizer.lowercase", True)
        self._check_flag("normalizer.lowercase", stated, True, ours.normalizer["lowercase"])
        self._check_flag("normalizer.strip_accents", stated, lowercase, ours.normalizer["strip_accents"])
        for role, default in (("bos", 101), ("seperator", 102), ("unknown", 100)):
            if (theirs := stated.get(f"{role}_token_id", default)) != (own := ours.special_ids.get(role)):
                raise self.mismatch(f"its {_TOKENIZER}{role}_token_id comes to {theirs}, not {own}")

    def _unloadable(self, fault: str) -> InputError:
        return InputError(f"{self.path}: llama.cpp cannot load it, as {fault}. Convert it again.")

    def _check_key_names(self) -> None:
        """A fork or a later release of llama.cpp may act on a key that is unknown here."""
        architecture = self.layout.architecture
        known = {f"{architecture}.{key}" for key in self._setting_types} | {
            _TOKENIZER + key for key in _TOKENIZER_TYPES
        }
        unknown = [key for key in self.container.metadata if key not in known and not _IGNORED_KEYS.fullmatch(key)]
        for key in unknown:
            # Publishers sign their files with texts under a prefix of their own.
            if self.container.types[key] != "str" or key.split(".")[0] in (architecture, "tokenizer", "prism"):
                raise InputError(
                    f"{self.path}: the key {brief(key)} may change what llama.cpp computes, and quantkit cannot "
                    "follow it. Measure this file with llama-perplexity."
                )
        if unknown:
            warn(
                f"{self.path}: these keys are taken to be notes that change nothing: {brief(', '.join(unknown), 200)}."
            )

    def _section(self, prefix: str, types: dict[str, tuple[str, ...]]) -> dict[str, Any]:
        keys = [key for key in types if prefix + key in self.container.metadata]
        for key in keys:
            if (found := self.container.types[prefix + key]) not in types[key]:
                raise self._unloadable(f"{prefix}{key} is of type {found}, not {types[key][0]}")
        values = {key: self.container.metadata[prefix + key] for key in keys}
        return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in values.items()}

    def _per_token(self, stated: dict[str, Any], key: str, default: float) -> list[Any]:
        count = len(stated["tokens"])
        if len(values := stated.get(key, [default] * count)) < count:
            raise self._unloadable(f"{_TOKENIZER}{key} has {len(values):,} entries for {count:,} tokens")
        return list(values[:count])

    def _check_tokens(self, stated: dict[str, Any], ours: Vocabulary) -> None:
        texts, kinds = stated["tokens"], self._per_token(stated, "token_type", TokenType.NORMAL)
        if len(texts) != len(ours.tokens):
            raise self.mismatch(f"its tokenizer has {len(texts):,} tokens, not {len(ours.tokens):,}")
        for (index, token), text, kind in zip(ours.tokens.items(), texts, kinds, strict=True):
            # llama.cpp's converter spells an added token's spaces as spaces, and has its own names for padding rows.
            respelled = token.kind == TokenType.USER_DEFINED and text == token.text.replace(SPACE, " ")
            if text != token.text and not respelled and not token.kind == kind == TokenType.UNUSED:
                raise self.mismatch(f"its token {index} is {brief(text)}, not {brief(token.text)}")
        if len(set(texts)) < len(texts):
            raise self._unloadable("its tokenizer repeats a token")
        merged = {merge.replace(" ", "") for merge in ours.merges}
        split = []
        for token, kind in zip(ours.tokens.values(), kinds, strict=True):
            is_plain_text = len(token.text) == 1 or token.text in merged or (not merged and token.score > NEVER_MERGED)
            if kind in _MATCHED_WHOLE and token.kind == TokenType.NORMAL and is_plain_text:
                raise self.mismatch(f"its token_type makes {brief(token.text)} a special token")
            if kind not in _MATCHED_WHOLE and token.kind in _MATCHED_WHOLE and token.text not in STOPS_BY_TEXT:
                if token.kind == TokenType.CONTROL:
                    raise self.mismatch(f"its token_type makes the special token {brief(token.text)} plain text")
                split.append(token.text)
        if split:
            warn(f"{self.path}: llama.cpp would split added tokens such as {brief(split[0])}, which eval keeps whole.")

    def _check_merges(self, stated: dict[str, Any], ours: Vocabulary) -> None:
        merges = stated.get("merges", [])
        for rank, (theirs, own) in enumerate(zip(merges, ours.merges, strict=False)):
            if theirs != own:
                raise self.mismatch(f"its tokenizer's merge {rank} is {brief(theirs)}, not {brief(own)}")
        if len(merges) != len(ours.merges):
            raise self.mismatch(f"its tokenizer has {len(merges):,} merges, not {len(ours.merges):,}")

    def _check_scores(self, stated: dict[str, Any], ours: Vocabulary) -> None:
        """Scores rank the merges, so only their order matters."""
        scores = self._per_token(stated, "scores", 0.0)
        # A tokenizer.model may tie all runs of spaces for last place, which a tokenizer.json cannot do.
        ids = [
            index
            for index, token in ours.tokens.items()
            if token.kind == TokenType.NORMAL and len(token.text) > 1 and token.score > NEVER_MERGED
            if token.text.strip(SPACE) or scores[index] > NEVER_MERGED
        ]
        if _ranks([scores[index] for index in ids]) == _ranks([ours.tokens[index].score for index in ids]):
            return
        if (file := self.folder / "tokenizer.model").is_file():
            pieces = read_sentencepiece(file)[0]
            if all(index < len(pieces) and pieces[index].score == scores[index] for index in ids):
                return
        raise self.mismatch(f"its {_TOKENIZER}scores put the merges in another order, or in none")

    def _check_pre_tokenizer(self, stated: dict[str, Any], ours: PreTokenizer, vocabulary: Vocabulary) -> None:
        if (scheme := stated.get("metaspace.prepend_scheme", "never")) != "never":
            raise self.mismatch(f"its {_TOKENIZER}metaspace.prepend_scheme is {brief(scheme)}")
        name, own_name = stated.get("pre") or "default", pre_tokenizer_name(ours)
        theirs = PRE_TOKENIZERS.get(name)
        if theirs == ours or name == own_name:
            return
        if theirs == PreTokenizer(ours.patterns, ignore_merges=True):
            warn(f"{self.path}: llama.cpp may tokenize a few words differently, as {brief(name)} sets ignore_merges.")
        elif theirs == ours.with_digits_apart() and not any(
            token.kind == TokenType.NORMAL and re.search(r"\d.|.\d", token.text) for token in vocabulary.tokens.values()
        ):  # llama.cpp's converter takes Granite's for such a one
            warn(f"{self.path}: llama.cpp tokenizes a run of spaces before a digit differently, as {brief(name)} says.")
        elif theirs is None and own_name is None and name != "default":
            warn(f"{self.path}: quantkit cannot check that the pre-tokenizer {brief(name)} is {self.float_name}'s.")
        else:
            said = f"its {_TOKENIZER}pre is {brief(name)}" if "pre" in stated else f"it has no {_TOKENIZER}pre"
            raise self.mismatch(f"{said}, where the float model splits text as {own_name or 'no known one'} does")

    def _check_flag(self, key: str, stated: dict[str, Any], default: bool, ours: bool) -> None:
        if (theirs := stated.get(key, default)) != ours:
            said = f"its {_TOKENIZER}{key} is" if key in stated else f"it has no {_TOKENIZER}{key}, which defaults to"
            raise self.mismatch(f"{said} {theirs}, not {ours}")

    def _check_bos_and_eos(self, stated: dict[str, Any], ours: Vocabulary) -> None:
        pieces, settings = ours.pre_tokenizer is None, optional_json(self.folder / "tokenizer_config.json")
        for role, added, added_by_default, default_id in (
            ("bos", ours.add_bos, pieces or adds_bos_by_default(stated.get("pre", "")), 1 if pieces else 11),
            ("eos", ours.add_eos, False, 2 if pieces else 11),
        ):
            key = f"add_{role}_token"
            if stated.get(key, added) != added and stated[key] is settings.get(key):
                warn(
                    f"{self.path}: its {key} is {stated[key]}, as in tokenizer_config.json. The tokenizer itself does "
                    "otherwise, and eval follows that."
                )
                continue
            self._check_flag(key, stated, added_by_default, added)
            theirs, own = stated.get(f"{role}_token_id", default_id), ours.special_ids.get(role, default_id)
            if added and theirs != own:
                raise self.mismatch(f"its {_TOKENIZER}{role}_token_id comes to {theirs}, not {own}")

    def _warn_of_generation(self, ours: Vocabulary) -> None:
        """Stop tokens and chat templates change what llama.cpp generates, but no figure of eval's."""
        metadata = self.container.metadata
        stops = [metadata.get(key) for key in STOP_KEYS]
        texts = [ours.tokens[index].text for index in stop_tokens(ours, self.traits) if index not in stops]
        if missed := [brief(text) for text in texts if text not in STOPS_BY_TEXT]:
            warn(f"{self.path}: its keys leave out these stop tokens of {self.float_name}: {', '.join(missed)}.")
        for key, template in template_keys(self.folder).items():
            if isinstance(template, str) and str(metadata.get(key)).splitlines() != template.splitlines():
                fault = "differs from" if key in metadata else "is missing, unlike"
                warn(f"{self.path}: its {key} {fault} {self.float_name}'s, which eval uses for conversations.")


def _with_defaults(stated: dict[str, Any], window_period: int | None) -> dict[str, Any]:
    """The settings that llama.cpp would run with. A value that is listed alike for every layer is given once."""
    layers = min(stated["block_count"], limits.CONFIG_LAYERS)
    lists = {key: values for key in _PER_LAYER if isinstance(values := stated.get(key), list)}
    stated = stated | {key: values[0] for key, values in lists.items() if values == values[:1] * layers != []}
    heads = stated["attention.head_count"]
    head_dim = stated["embedding_length"] // heads if type(heads) is int and heads else None
    defaults = {
        "attention.head_count_kv": heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.causal": True,
        "attention.recurrent_layers": _all_but_every(stated.get("full_attention_interval", 1), layers),
        "attention.shared_kv_layers": 0,
        "final_logit_softcapping": 0.0,
        "rope.freq_base_swa": 10000.0,
        "expert_count": 0,
        "expert_used_count": 0,
        "rope.dimension_count": stated.get("attention.key_length", head_dim),
        "rope.freq_base": 10000.0,
        "rope.scaling.attn_factor": 1.0,
    }
    settings = stated | {key: value for key, value in defaults.items() if key not in stated}
    if window_period:
        settings.setdefault("attention.sliding_window", 0)
        if not isinstance(pattern := stated.get("attention.sliding_window_pattern", window_period), list):
            settings["attention.sliding_window_pattern"] = _all_but_every(pattern, layers)
    kind = stated.get("rope.scaling.type", "linear")
    factor = stated.get("rope.scaling.factor", stated.get("rope.scale_linear")) or 1.0
    if kind == "none":
        kind, factor = "linear", 1.0
    if kind == "yarn" and not stated.get("rope.scaling.original_context_length"):
        settings["rope.scaling.original_context_length"] = stated["context_length"]
    return settings | {"rope.scaling.factor": factor, "rope.scaling.type": kind}


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [not period or (index + 1) % period != 0 for index in range(layers)]


def _same(theirs: object, ours: object) -> bool:
    if isinstance(theirs, float) and isinstance(ours, float):
        return math.isclose(theirs, ours, rel_tol=1e-5)
    return theirs == ours


def _ranks(scores: list[float]) -> list[int]:
    return list(np.unique(scores, return_inverse=True)[1].tolist())
