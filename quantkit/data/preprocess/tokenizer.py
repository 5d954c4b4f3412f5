"""A model's tokenizer, over either generation of the tokenizers package."""

from __future__ import annotations

import bisect
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from quantkit.base.errors import InputError
from quantkit.data.preprocess.sentencepiece_model import find_model
from quantkit.data.preprocess.vocabularies import (
    optional_json,
    spec_from_vocabulary,
    special_tokens,
    stored_spec,
)

_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "merges.txt")
_CHUNK = 1 << 14  # characters tokenized at a time, when streaming
_LONGEST_CHUNK = 1 << 19
_CONTEXT = 256  # characters either side of a cut that are looked at: far more than any token has
_WORD_END = re.compile(r"(?<=\S)(?= \w)|(?<=\S\n)(?=\w)")
_SURROGATE = re.compile("[\ud800-\udfff]")
_WORD_CHARACTERS = 24


def has_tokenizer(folder: Path) -> bool:
    return bool(find_model(folder)) or any((folder / name).is_file() for name in _VOCABULARY_FILES)


def load_tokenizer(folder: Path) -> Tokenizer:
    """From tokenizer.json, with its truncation and padding off; or from a SentencePiece model or vocabulary files."""
    return Tokenizer(Path(folder))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = optional_json(folder / "tokenizer_config.json")
        self.special = special_tokens(folder, self.settings)
        if (folder / "tokenizer.json").is_file():
            spec = stored_spec(folder / "tokenizer.json", self.settings)
        else:
            spec = json.dumps(spec_from_vocabulary(folder, self.settings, self.special))
        with self._as_input_error():
            self._tokenizer = _compile(spec)

    def __reduce__(self) -> tuple[type[Tokenizer], tuple[Path]]:
        return Tokenizer, (self.folder,)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        with self._as_input_error():
            return list(self._tokenizer.encode(_SURROGATE.sub("\ufffd", text), add_special_tokens=special_tokens).ids)

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        """The text of these ids. Those past the tokenizer's last, which pad a model's embedding, have none."""
        with self._as_input_error():
            known = [int(token) for token in ids if self._tokenizer.id_to_token(int(token)) is not None]
            return str(self._tokenizer.decode(known, skip_special_tokens=not special_tokens))

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Each token's own text, with the space before it. A character in several tokens goes to the last of them."""
        texts, done = [], 0
        for index in range(len(ids)):
            start = max(0, done - 4)  # A character has at most four bytes.
            before, through = self.decode(ids[start:done], True), self.decode(ids[start : index + 1], True)
            if through.endswith("\ufffd") and index - done < 3 and index + 1 < len(ids):
                texts.append("")
                continue
            texts.append(
                through[len(before) :] if through.startswith(before) else self.decode(ids[done : index + 1], True)
            )
            done = index + 1
        return texts

    def word_lengths(self, words: Sequence[str]) -> list[int]:
        """How many tokens each word has, in the text that joins them with spaces."""
        return [
            len(self._encode_after("a", f" {word}") if at else self.encode(word, False))
            for at, word in enumerate(words)
        ]

    def text_of_span(self, text: str, start: int, stop: int) -> str:
        """The characters behind some of a text's tokens. Decoding would lose their case and spacing."""
        ids = self.encode(text, False)

        def end_of(count: int) -> int:
            def is_past(at: int) -> bool:
                return self.encode(text[:at], False)[:count] == ids[:count]

            # Half a word may be split unlike the whole, so a shorter start of the text may have these tokens too.
            found = bisect.bisect_left(range(len(text)), True, key=is_past)
            word = len(text[:found]) - len((text[:found].split() or [""])[-1][-_WORD_CHARACTERS:])
            end = next(filter(is_past, range(word, found)), found)
            # An unknown word has its token from its first unknown character on, and an accent may have none.
            while text[end : end + 1].strip() and self.encode(text[: end + 1], False) == ids[:count]:
                end += 1
            return end

        return text[end_of(start) : end_of(stop)].strip()

    def special_id(self, role: str) -> int | None:
        """The id of a token such as "mask" or "eos"."""
        text = self.special.get(f"{role}_token")
        with self._as_input_error():
            return None if text is None else self._tokenizer.token_to_id(text)

    @property
    def prefix(self) -> list[int]:
        """The special tokens before a text: a BOS, a [CLS] or none."""
        return self._single_template[0][0]

    def max_text_tokens(self, length: int, pair: bool = False) -> int:
        """How many tokens of text fit in `length` beside the special ones."""
        return length - sum(len(ids) for ids, _ in (self._pair_template if pair else self._single_template))

    def with_special_tokens(self, *texts: list[int]) -> tuple[list[int], list[int], list[bool]]:
        """Put special tokens around one text or two: the ids, their type ids, and which of them are text."""
        template = self._pair_template if len(texts) == 2 else self._single_template
        ids: list[int] = []
        types: list[int] = []
        is_text: list[bool] = []
        for (special, special_types), text in zip(template, [*texts, []], strict=True):
            ids += special + text
            types += special_types[: len(special)] + special_types[len(special) :] * len(text)
            is_text += [False] * len(special) + [True] * len(text)
        return ids, types, is_text

    def stream(self, chunks: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of the whole text, with no special ones, in bounded memory.

        Text is cut only where the tokens before the cut do not depend on what follows, and each chunk is encoded
        behind the end of the last, since some tokenizers treat the start of a text differently.
        """
        context, pending, size = "", "", _CHUNK
        for chunk in chunks:
            for start in range(0, len(chunk), _CHUNK):
                pending += chunk[start : start + _CHUNK]
                if len(pending) < size:
                    continue
                cut = self._safe_cut(pending)
                if cut is None and size < _LONGEST_CHUNK:
                    size *= 2
                    continue
                yield self._encode_after(context, pending[:cut])
                context, pending = (pending[cut - _CONTEXT : cut], pending[cut:]) if cut else ("", "")
                size = _CHUNK
        yield self._encode_after(context, pending)

    def first_tokens(self, text: str, count: int) -> list[int]:
        """The first `count` tokens, with no special ones, at a cost that does not grow with a long text."""
        return list(islice(chain.from_iterable(self.stream([text])), count))

    def last_tokens(self, text: str, count: int) -> list[int]:
        return list(deque(chain.from_iterable(self.stream([text])), count))

    def _encode_after(self, context: str, text: str) -> list[int]:
        return self.encode(context + text, False)[len(self.encode(context, False)) if context else 0 :]

    def _safe_cut(self, text: str) -> int | None:
        last = len(text) - _CONTEXT
        word_ends = [match.start() for match in _WORD_END.finditer(text, last - 8 * _CONTEXT, last)]
        for cut in chain(islice(reversed(word_ends), 8), range(last, last - 32, -1)):
            before = self.encode(text[cut - _CONTEXT : cut], False)
            if before and self.encode(text[cut - _CONTEXT : cut + _CONTEXT], False)[: len(before)] == before:
                return cut
        return None

    @cached_property
    def _single_template(self) -> list[tuple[list[int], list[int]]]:
        return self._find_template("a")

    @cached_property
    def _pair_template(self) -> list[tuple[list[int], list[int]]]:
        return self._find_template("a", "b")

    def _find_template(self, *texts: str) -> list[tuple[list[int], list[int]]]:
        """The runs of special tokens around the texts, each with its type ids and then that of the text after it."""
        with self._as_input_error():
            compiled = hasattr(self._tokenizer, "decode_tokens")
            encoding = self._tokenizer.encode(texts) if compiled and len(texts) == 2 else self._tokenizer.encode(*texts)
        ids, types, runs = list(encoding.ids), list(encoding.type_ids), []
        for text in texts:
            tokens = self.encode(text, False)
            at = next((at for at in range(len(ids)) if tokens and ids[at : at + len(tokens)] == tokens), None)
            if at is None:
                raise InputError(f"{self.folder}: the tokenizer gives no token for {text!r}. Check its files.")
            runs.append((ids[:at], types[: at + 1]))
            ids, types = ids[at + len(tokens) :], types[at + len(tokens) :]
        return [*runs, (ids, types)]

    @contextmanager
    def _as_input_error(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit, MemoryError, ImportError):
            raise
        except BaseException as error:  # The package raises a bare Exception, and a Rust panic is not even that.
            cause = " ".join(str(error).split())[:160]
            raise InputError(f"{self.folder}: the tokenizer's files cannot be used ({cause}).") from error


def _compile(spec: str) -> Any:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_str(spec)
    if hasattr(tokenizer, "compile"):  # From version 1; transformers may hold an environment at an earlier one.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
