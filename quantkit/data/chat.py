"""Conversations, put through the model's chat template. The template is the model's code, so it runs in a sandbox."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from quantkit.base import limits
from quantkit.base.documents import read_text
from quantkit.base.errors import InputError, brief
from quantkit.data.tokenizer import Tokenizer
from quantkit.data.vocabularies import optional_json

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def parse_messages(value: object, where: str) -> list[Message]:
    """A list of role and content, or of ShareGPT's from and value."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"{where}: a conversation must be a list of objects with a role and a content.")
    messages = []
    for item in value:
        role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if content is None and "tool_calls" in item:
            content = ""
        if not isinstance(role, str) or not isinstance(content, str):
            raise InputError(f"{where}: each message needs a role and a text as its content, not {brief(item)}.")
        role = role.strip().lower()
        messages.append(item | {"role": _ROLES.get(role, role), "content": content})
    return messages


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        from quantkit.data import sandbox  # Jinja is slow to import.

        self._tokenizer = tokenizer
        source = _source(tokenizer)
        try:
            self._render = partial(sandbox.render, sandbox.compile_template(source))
        except Exception as error:
            raise InputError(f"{tokenizer.folder}: the chat template is not valid ({brief(str(error))}).") from error

    def render(self, messages: list[Message], where: str, *, reply: bool = False, tools: object = None) -> str:
        """With `reply`, the text ends where the assistant's next message would begin."""
        variables = {"messages": messages, "add_generation_prompt": reply, "tools": tools}
        try:
            return self._render(self._tokenizer.special | variables)
        except Exception as error:
            raise InputError(f"{where}: the model's chat template failed ({brief(str(error), 160)}).") from error

    def encode(self, messages: list[Message], where: str, tools: object, window: int) -> tuple[list[int], np.ndarray]:
        """The conversation's tokens, at most one past `window`, and which of them the assistant wrote."""
        text = self.render(messages, where, tools=tools)
        ids, scored, end = self._tokenizer.head(text, window + 1), np.zeros(window + 1, bool), 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            start, end = self._span(text, messages[: index + 1], end, where, tools)
            first, last = (_shared(self._tokenizer.head(text[:at], window + 1), ids) for at in (start, end))
            scored[first:last] = True
            if last >= window:
                break
        return ids, scored[: len(ids)]

    def _span(self, text: str, messages: list[Message], after: int, where: str, tools: object) -> tuple[int, int]:
        """Where the last message, the assistant's, lies in `text`: from its first character through its end mark."""
        before = self.render(messages[:-1], where, reply=True, tools=tools)
        through = self.render(messages, where, tools=tools).rstrip()
        start = _shared(before, text)
        if text.startswith(through) and start >= len(before.rstrip()):
            return start, len(through)
        # Some templates write a turn differently once others follow it, as when they drop its reasoning.
        content = messages[-1]["content"].rpartition("</think>")[2].strip()
        start = text.find(content, max(start, after))
        if start < 0:
            raise InputError(f"{where}: the chat template rewrites the assistant's text, so it cannot be scored apart.")
        ending = through.rpartition(content)[2] if content else ""
        end = start + len(content)
        return start, end + len(ending) * text.startswith(ending, end)


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common start."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _source(tokenizer: Tokenizer) -> str:
    file = tokenizer.folder / "chat_template.jinja"
    if file.is_file():
        return read_text(file, limits.TOML_BYTES)
    source = tokenizer.settings.get("chat_template")
    source = source or optional_json(tokenizer.folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        named = (item for item in source if isinstance(item, dict) and item.get("name") == "default")
        source = next(named, {}).get("template")
    if not isinstance(source, str):
        raise InputError(f"{tokenizer.folder}: the model has no chat template. Give it plain text instead.")
    return source
