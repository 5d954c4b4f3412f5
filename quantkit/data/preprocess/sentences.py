"""Tokenizes texts and pairs of texts for encoder models."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import xxhash

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError, brief, check_count
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.data.preprocess.vocabularies import optional_json
from quantkit.data.preprocess.windows import DEFAULT_WINDOW, choose_window, token_array
from quantkit.data.samples import Inputs, Label, Sample
from quantkit.data.stream import ReadLog

_MASKED_FRACTION = 0.15  # as BERT was trained
_DISPLAY_CHARACTERS = 2000


class SentenceEncoder:
    def __init__(self, folder: Path, traits: Traits, options: DataOptions, prompt: str | None = None) -> None:
        """`prompt` goes before each text, in place of an embedder's default one."""
        self.tokenizer, self._traits = load_tokenizer(folder), traits
        pipeline = optional_json(folder / "sentence_bert_config.json") if traits.is_embedder else {}
        self._lower = bool(pipeline.get("do_lower_case"))
        self._keeps_end = self.tokenizer.settings.get("truncation_side") == "left"
        self.prompt = _default_prompt(folder) if traits.is_embedder and prompt is None else prompt or ""
        limit = pipeline.get("max_seq_length")
        if limit is not None:
            limit = check_count(f"{folder / 'sentence_bert_config.json'}: max_seq_length", limit, low=2)
        elif not isinstance(limit := self.tokenizer.settings.get("model_max_length"), int) or not 2 < limit < 2**31:
            limit = traits.max_tokens or DEFAULT_WINDOW  # transformers stores 10^30 for no limit
        self.window = choose_window(traits, options, limit)

    def sample(self, text: str, pair: str | None, label: Label, log: ReadLog) -> Sample | None:
        """The sample for one row. Returns None, and logs a skip, if its text has no tokens."""
        texts = [text.strip()] if pair is None else [text.strip(), pair.strip()]
        groups = [[text] for text in texts] if self._traits.is_embedder else [texts]
        inputs, is_text, cut = zip(*(self.encode(*group) for group in groups), strict=True)
        if not all(marks.any() for marks in is_text):
            log.skipped["rows with no tokens"] += 1
            return None
        log.truncated += any(cut)
        log.update_hash(*(each["input_ids"] for each in inputs))
        scored = None
        if self._traits.is_masked_lm:
            scored = self._mask(inputs[0]["input_ids"], is_text[0])
        elif self._traits.task == "question-answering":
            scored = context_mask(is_text[0])
            if not scored.any():
                log.skipped["rows with no context"] += 1
                return None
        elif self._traits.predicts_each_token:
            scored = is_text[0]
        display = "\n".join(text[:_DISPLAY_CHARACTERS] for text in texts)
        return Sample(inputs[0], inputs[1] if len(inputs) > 1 else None, scored, label, display)

    def encode(self, *texts: str) -> tuple[Inputs, np.ndarray, bool]:
        """The inputs for one text or a joined pair, which of their tokens are text, and whether any were cut off."""
        room = self.tokenizer.max_text_tokens(self.window, pair=len(texts) == 2)
        if room < len(texts):
            raise InputError(f"--window {self.window} leaves no room for text beside the tokenizer's special tokens.")
        prompted = (self.prompt + text for text in texts)
        part = self.tokenizer.last_tokens if self._keeps_end else self.tokenizer.first_tokens
        tokens = [part(text.lower() if self._lower else text, 16 * room) for text in prompted]
        lengths = _longest_first([len(each) for each in tokens], room)
        kept = (each[len(each) - n :] if self._keeps_end else each[:n] for each, n in zip(tokens, lengths, strict=True))
        return *self.joined(*kept), sum(map(len, tokens)) > room

    def joined(self, *texts: list[int]) -> tuple[Inputs, np.ndarray]:
        """The inputs for one text's tokens or two's, and which of them are text."""
        ids, types, is_text = self.tokenizer.with_special_tokens(*texts)
        inputs = {"input_ids": token_array(ids, self._traits, self.tokenizer)}
        if "token_type_ids" in self._traits.inputs:
            inputs["token_type_ids"] = np.array(types, np.int64)
        return inputs, np.array(is_text, bool)

    def _mask(self, ids: np.ndarray, is_text: np.ndarray) -> np.ndarray:
        """Mask tokens in place. The text seeds the choice, so a row's mask does not depend on its position."""
        mask = self.tokenizer.special_id("mask")
        if mask is None:
            raise InputError(f"{self.tokenizer.folder}: the tokenizer has no mask token. Check tokenizer_config.json.")
        positions = np.flatnonzero(is_text)
        order = np.random.PCG64(xxhash.xxh3_64_intdigest(ids.tobytes())).random_raw(len(positions)).argsort()
        scored = np.zeros(len(ids), bool)
        scored[positions[order[: max(1, round(_MASKED_FRACTION * len(positions)))]]] = True
        ids[scored] = token_array([mask], self._traits, self.tokenizer)
        return scored


def context_mask(is_text: np.ndarray) -> np.ndarray:
    """Which tokens of a joined question and context are the context's."""
    starts = is_text & ~np.append(False, is_text[:-1])
    return np.asarray(is_text & (starts.cumsum() > 1))


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The lengths after transformers' longest_first truncation."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _default_prompt(folder: Path) -> str:
    path = folder / "config_sentence_transformers.json"
    settings = optional_json(path)
    name, prompts = settings.get("default_prompt_name"), settings.get("prompts")
    if name is None:
        return ""
    prompt = prompts.get(name) if isinstance(prompts, dict) and isinstance(name, str) else None
    if not isinstance(prompt, str):
        raise InputError(f"{path}: default_prompt_name {brief(name)} is not among its prompts.")
    return prompt
